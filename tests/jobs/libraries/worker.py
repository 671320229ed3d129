"""What the workers of every library here do: take a GPU through the driver itself, and say so.

The libraries are their CPU builds, so this is what makes a worker a GPU process, on the stand-in
driver or a real one.
"""

import ctypes
import os
import time

SIZE = 8 << 20


def take_gpu():
    cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(SIZE)) == 0


def report(kind="worker"):
    """Leaves a file such as `worker-4120`, since the libraries take over standard output."""
    open(f"{kind}-{os.getpid()}", "w").close()


def task(_=None):
    """Returns once two workers have a GPU, so that a pool must start both."""
    take_gpu()
    report()
    while sum(name.startswith("worker-") for name in os.listdir()) < 2:
        time.sleep(0.01)


def idle():
    while True:
        time.sleep(3600)
