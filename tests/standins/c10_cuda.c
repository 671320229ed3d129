/* A stand-in libc10_cuda.so: the exported pointer, the class name and the counters of PyTorch 2.11's
 * native allocator, with nothing behind them. tests/wheels has the real libraries. */
#include <stdint.h>
#include <stdlib.h>

typedef struct { int64_t current, peak, in, out; } Counter;
typedef struct { char mutex[40]; Counter groups[9][3]; int64_t tail[14]; } Device;
enum { ALLOCATED = 4, RESERVED, ACTIVE };

static const void *type_info[] = {0, "N3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocatorE"};
static const void *vtable[] = {type_info, 0};
static struct { const void *vtable; char other[0x5830]; Device **begin, **end, **limit; } native = {&vtable[1]};
void *_ZN3c104cuda20CUDACachingAllocator9allocatorE = &native;

void c10_init(int count) {
    native.begin = calloc(count, sizeof *native.begin);
    native.end = native.limit = native.begin + count;
    while (count--) (native.begin[count] = calloc(1, sizeof(Device)))->tail[13] = -1;
}

void c10_rename(const char *name) { type_info[1] = name; }

/* As if one large block were live, and one had been freed. */
void c10_set(int device, int64_t live, int64_t cached) {
    for (int pool = 0; pool <= 2; pool += 2) {
        Counter (*groups)[3] = native.begin[device]->groups;
        groups[0][pool] = groups[2][pool] = (Counter){!!live, 2, 1 + !!live, 1};
        groups[1][pool] = (Counter){1, 1, 1, 0};
        groups[ALLOCATED][pool] = groups[ACTIVE][pool] = (Counter){live, live + cached, live + cached, cached};
        groups[RESERVED][pool] = (Counter){live + cached, live + cached, live + cached, 0};
    }
}
