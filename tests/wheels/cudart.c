/* A stand-in libcudart, with as much as PyTorch's allocators call.
 *
 * It forwards to the stand-in libcuda.so.1, so that contexts and used memory show in the stand-in
 * NVML. The two interfaces give the same numbers to the errors that matter here.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

int cuInit(unsigned flags);
int cuDriverGetVersion(int *version);
int cuDeviceGetCount(int *count);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(void **address, size_t bytes);
int cuMemFree_v2(void *address);
int cuMemGetInfo_v2(size_t *available, size_t *total);

enum { OK = 0, NOT_SUPPORTED = 801 };
/* In cudaDeviceProp, the offset of totalGlobalMem, and a size that every release's exceeds. */
enum { TOTAL_MEMORY_AT = 288, PROPERTY_BYTES = 640 };

static __thread int current, last_error;

static int remember(int error) { return error ? last_error = error : OK; }

/* As from CUDA 12, selecting a device or using it makes its context. Contexts are never released. */
static int enter(int device) {
    void *context;
    return cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, device) ?: cuCtxSetCurrent(context);
}

/* Errors */

const char *cudaGetErrorName(int error) { return "cudaError"; }
const char *cudaGetErrorString(int error) { return "stand-in runtime error"; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = OK;
    return error;
}

/* The driver. PyTorch looks up every function that it might use, and insists on finding each. */

static int unsupported(void) { return NOT_SUPPORTED; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: unsupported;
    if (status) *status = OK;
    return OK;
}

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *status) {
    return cudaGetDriverEntryPointByVersion(name, function, 0, flags, status);
}

/* Devices */

int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaGetDeviceCount(int *count) { return remember(cuInit(0) ?: cuDeviceGetCount(count)); }
int cudaGetDevice(int *device) { *device = current; return OK; }
int cudaDeviceSynchronize(void) { return remember(enter(current)); }

int cudaSetDevice(int device) {
    int error = enter(device);
    if (!error) current = device;
    return remember(error);
}

int cudaGetDeviceProperties(char *properties, int device) {
    uint64_t total = 80ull << 30;
    memset(properties, 0, PROPERTY_BYTES);
    memcpy(properties + TOTAL_MEMORY_AT, &total, sizeof total);
    return OK;
}

int cudaGetDeviceProperties_v2(char *properties, int device) { return cudaGetDeviceProperties(properties, device); }

/* Streams: nothing is ever queued or captured. */

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -1; return OK; }
int cudaStreamCreateWithPriority(void **stream, unsigned flags, int priority) { *stream = NULL; return OK; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return OK; }
int cudaStreamSynchronize(void *stream) { return OK; }
int cudaThreadExchangeStreamCaptureMode(int *mode) { return OK; }

/* Memory */

int cudaMalloc(void **address, size_t bytes) { return remember(enter(current) ?: cuMemAlloc_v2(address, bytes)); }
int cudaFree(void *address) { return remember(enter(current) ?: address ? cuMemFree_v2(address) : OK); }
int cudaMemGetInfo(size_t *available, size_t *total) { return remember(enter(current) ?: cuMemGetInfo_v2(available, total)); }

/* The pool behind the cudaMallocAsync backend, which here keeps nothing. */

int cudaDeviceGetDefaultMemPool(void **pool, int device) { *pool = NULL; return OK; }
int cudaMemPoolSetAttribute(void *pool, int attribute, void *value) { return OK; }
int cudaMallocAsync(void **address, size_t bytes, void *stream) { return cudaMalloc(address, bytes); }
int cudaFreeAsync(void *address, void *stream) { return cudaFree(address); }
