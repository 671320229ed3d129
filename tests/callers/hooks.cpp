// Calls the PyTorch hooks with PyTorch's C++ types, and exits 1 at the first thing that is wrong.
#include <vramscope.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <stdexcept>

#include "driver.h"

#define CHECK(truth) ((truth) || (std::fprintf(stderr, "line %d\n", __LINE__), std::exit(1), 0))

using Stream = struct CUstream_st *;
using PoolId = std::pair<unsigned long long, unsigned long long>;
constexpr size_t MIB = 1 << 20;

extern "C" {
void *vramscope_torch_alloc(size_t, int, Stream);
void vramscope_torch_free(void *, size_t, int, Stream);
void vramscope_torch_empty_cache();
void *vramscope_torch_base_allocation(void *, size_t *);
void vramscope_torch_begin_pool(int, PoolId, std::function<bool(Stream)>);
void vramscope_torch_end_pool(int, PoolId);
void vramscope_torch_release_pool(int, PoolId);
}

static uint64_t left_after_emptying() {
    vramscope_stats stats;
    vramscope_torch_empty_cache();
    CHECK(vramscope_get_stats(0, &stats) == VRAMSCOPE_OK);
    return stats.live + stats.cached;
}

static void use(size_t bytes, Stream stream = nullptr) {
    auto buffer = static_cast<char *>(vramscope_torch_alloc(bytes, 0, stream));
    size_t size = 0;
    auto base = static_cast<char *>(vramscope_torch_base_allocation(buffer, &size));
    CHECK(base && base <= buffer && buffer + bytes <= base + size);
    vramscope_torch_free(buffer, bytes, 0, stream);
}

static void throws(std::function<void()> call, const char *words) {
    try {
        call();
    } catch (const std::runtime_error &error) {
        CHECK(std::strstr(error.what(), words));
        return;
    }
    CHECK(!"nothing was thrown");
}

int main() {
    static char stranger;
    for (int round = 0; round < 3; round++) {
        throws([] { vramscope_torch_alloc(size_t(1) << 40, 0, nullptr); }, "CUDA out of memory. Tried to allocate 1024.00 GiB");
        throws([] { vramscope_torch_alloc(1, -1, nullptr); }, "vramscope");
        throws([] { vramscope_torch_base_allocation(&stranger, nullptr); }, "");
        throws([] { vramscope_torch_begin_pool(-1, {1, 2}, nullptr); }, "");
        use(64 * MIB);
    }
    CHECK(left_after_emptying() == 0);

    void *stream = new_stream(), *graph;
    vramscope_torch_begin_pool(0, {1, 2}, [](Stream) { return true; });
    CHECK(!cuStreamBeginCapture_v2(stream, 0));
    use(64 * MIB, static_cast<Stream>(stream));
    CHECK(left_after_emptying() >= 64 * MIB);
    CHECK(!cuStreamEndCapture(stream, &graph));
    vramscope_torch_end_pool(0, {1, 2});
    // Both halves of a pool's number count.
    for (PoolId other : {PoolId{1, 0}, PoolId{0, 2}}) vramscope_torch_release_pool(0, other);
    CHECK(left_after_emptying() >= 64 * MIB);
    vramscope_torch_release_pool(0, {1, 2});
    CHECK(left_after_emptying() == 0);
}
