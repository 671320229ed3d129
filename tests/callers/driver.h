/* As much of the CUDA driver as the callers need to capture a graph. */
#ifdef __cplusplus
extern "C" {
#endif
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamDestroy_v2(void *stream);
uint64_t standinHoldStream(void *stream);
void standinOpen(uint64_t gate);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **graph);
#ifdef __cplusplus
}
#endif

static void *new_stream(void) {
    void *context, *stream;
    if (cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) || cuStreamCreate(&stream, 1)) exit(1);
    return stream;
}
