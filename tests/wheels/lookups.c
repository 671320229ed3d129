/* What PyTorch looks up in the driver and in NVML before it words an out-of-memory error.
 *
 * It insists on finding every one. The job's libcuda.so.1 is the usual stand-in with this added,
 * and its libnvidia-ml.so.1 is this alone.
 */

enum { OK = 0, NOT_SUPPORTED = 801 };

int nvmlInit_v2(void) { return OK; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) { *device = 0; return OK; }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *processes) { *count = 0; return OK; }

/* Weak, so as to give way if the stand-in gains the function. */
#define NEVER_CALLED(name) __attribute__((weak)) int name(void) { return NOT_SUPPORTED; }

NEVER_CALLED(cuMemAddressFree)
NEVER_CALLED(cuMemAddressReserve)
NEVER_CALLED(cuMemCreate)
NEVER_CALLED(cuMemExportToShareableHandle)
NEVER_CALLED(cuMemGetAllocationGranularity)
NEVER_CALLED(cuMemImportFromShareableHandle)
NEVER_CALLED(cuMemMap)
NEVER_CALLED(cuMemRelease)
NEVER_CALLED(cuMemSetAccess)
NEVER_CALLED(cuMemUnmap)
NEVER_CALLED(cuMemsetD32Async)
NEVER_CALLED(cuMulticastAddDevice)
NEVER_CALLED(cuMulticastBindMem)
NEVER_CALLED(cuMulticastCreate)
NEVER_CALLED(cuStreamWriteValue32)
NEVER_CALLED(nvmlDeviceGetGpuFabricInfoV)
NEVER_CALLED(nvmlDeviceGetNvLinkRemoteDeviceType)
NEVER_CALLED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
NEVER_CALLED(nvmlSystemGetCudaDriverVersion_v2)
