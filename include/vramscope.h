/* The C interface of vramscope's caching allocator for CUDA. Link with -lvramscope.
 *
 * A process has one allocator, which starts at its first allocation and reports to the monitor.
 * Any thread may call any function. `device` is a CUDA ordinal, whose primary context is used.
 * `stream` is a CUstream or cudaStream_t, or null for the default stream. A stream's cache outlives its
 * buffers, so destroy only a stream that you have passed to vramscope_external_stream.
 */
#ifndef VRAMSCOPE_H
#define VRAMSCOPE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define VRAMSCOPE_ABI_VERSION 1

/* What every function below returns, but for the first two. */
enum {
    VRAMSCOPE_OK = 0,
    VRAMSCOPE_OUT_OF_MEMORY = 1, /* Even after the cache was returned. Later calls may succeed. */
    VRAMSCOPE_INVALID = 2,       /* A bad argument, such as a negative device. */
    VRAMSCOPE_NO_DRIVER = 3,     /* libcuda.so.1 was not found. */
    VRAMSCOPE_CAPTURING = 4,     /* Try again when the graph capture has ended. */
    VRAMSCOPE_FORKED = 5,        /* The allocator belongs to this process's parent. */
    VRAMSCOPE_FAILED = 6         /* The driver or the system failed, or the allocator has a bug. */
};

/* Sizes are bytes, and a buffer counts as its size rounded up to 512. */
typedef struct {
    uint64_t live;       /* Held by buffers. */
    uint64_t cached;     /* Taken from the driver and held by no buffer. */
    uint64_t releasable; /* The part of `cached` that vramscope_empty_cache would return. */
    uint64_t peak_live;
    uint64_t peak_held; /* The highest that live + cached has been. */
    uint64_t allocations;
    uint64_t retries; /* Allocations that tried again after returning the cache. */
    uint64_t ooms;
} vramscope_stats;

/* The VRAMSCOPE_ABI_VERSION that the library was built with. */
int vramscope_abi_version(void);

/* This thread's latest failure in words, valid until its next one. Never null. */
const char *vramscope_last_error(void);

/* Memory that is ready for work on `stream`. `*buffer` is null after a failure, and for 0 bytes. */
int vramscope_alloc(void **buffer, size_t bytes, int device, void *stream);

/* Caches the buffer. Work on its own stream may still be in flight.
 * Null is ignored, as is any other address that is not a live buffer of that device. */
int vramscope_free(void *buffer, int device);

/* Says that `stream` uses the buffer too, so that once freed it is not reused before that work ends. */
int vramscope_record_stream(void *buffer, void *stream);

/* Says that `stream` may be destroyed later. Call it before the stream first allocates, or it gives VRAMSCOPE_INVALID.
 * The stream gets plain segments in place of pages. Free first any buffer that was recorded on it. */
int vramscope_external_stream(void *stream);

/* The start and rounded size of the live buffer around `address`, or VRAMSCOPE_INVALID. */
int vramscope_base_allocation(void *address, void **buffer, size_t *bytes);

/* Returns every device's releasable memory to the driver. `returned` may be null. */
int vramscope_empty_cache(uint64_t *returned);

/* All zero for a device on which nothing has been allocated. */
int vramscope_get_stats(int device, vramscope_stats *stats);

/* Lowers both peaks to the present figures. */
int vramscope_reset_peaks(int device);

/* Graph pools. Between begin and end, allocations on capturing streams come from the pool with this number.
 * A graph may point at that memory, so nothing else gets it until each begin has had its release.
 */
int vramscope_begin_pool(int device, uint64_t pool);
int vramscope_end_pool(int device, uint64_t pool);
int vramscope_release_pool(int device, uint64_t pool);

#ifdef __cplusplus
}
#endif

#endif
