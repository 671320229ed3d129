"""Initialises its backends on first use. The CUDA one takes its whole pool at once."""

import ctypes
import os
import types

_POOL = 1 << 30
_backends = {}


class _Device:
    local_hardware_id = 0

    def __init__(self):
        self.in_use = 0
        driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        assert driver.cuInit(0) == 0
        assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        driver.cuCtxSetCurrent(context)
        assert driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(_POOL)) == 0

    def memory_stats(self):
        return {"bytes_in_use": self.in_use, "pool_bytes": _POOL, "bytes_limit": _POOL}


def _init_backend(platform):
    devices = [_Device()] if platform == "cuda" else []
    return types.SimpleNamespace(local_devices=lambda: devices)


def backends():
    if not _backends:
        for platform in os.environ.get("JAX_PLATFORMS", "cpu,cuda").split(","):
            _backends[platform] = _init_backend(platform)
    return _backends
