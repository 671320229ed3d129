// What `record_snapshots.py` needs besides the stand-in runtime. It is preloaded.
#include <cstddef>
#include <cstdint>
#include <functional>

extern "C" {

// The argument of `beginAllocateToPool` that sends the allocations of every stream to the pool.
void *every_stream() { return new std::function<bool(void *)>([](void *) { return true; }); }

// Expandable segments map pages of 20 MiB, which the stand-in driver refuses. Nothing touches the memory, so these
// only hand out addresses.
int cuMemAddressReserve(std::uint64_t *address, std::size_t bytes) {
    static std::uint64_t next = 1ull << 44;
    *address = next;
    next += bytes;
    return 0;
}
int cuMemCreate(std::uint64_t *handle) { *handle = 1; return 0; }
int cuMemMap() { return 0; }
int cuMemSetAccess() { return 0; }
int cuMemUnmap() { return 0; }
int cuMemRelease() { return 0; }
int cuMemAddressFree() { return 0; }
}
