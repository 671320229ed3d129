"""The few CUDA driver calls that the agent makes. None of them creates a context.

The driver is loaded at the first call, by when the job's framework has initialised it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from ctypes import CDLL
from typing import Iterator

_CAPTURE_MODE_RELAXED = 2
_ERROR_STREAM_CAPTURE_IMPLICIT = 906


@functools.lru_cache(maxsize=None)
def _library() -> CDLL:
    return CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    status = getattr(_library(), name)(*arguments)
    if status != 0:
        raise OSError(f"{name} failed with CUDA error {status}")


@functools.lru_cache(maxsize=None)
def device_uuids() -> list[bytes]:
    """The UUID of each CUDA ordinal, as the job's own CUDA_VISIBLE_DEVICES made them."""
    count = ctypes.c_int()
    _call("cuDeviceGetCount", ctypes.byref(count))
    # Only the second version tells a MIG instance from its card.
    query = "cuDeviceGetUuid_v2" if hasattr(_library(), "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    uuids = []
    for ordinal in range(count.value):
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        _call("cuDeviceGet", ctypes.byref(device), ordinal)
        _call(query, uuid, device)
        uuids.append(uuid.raw)
    return uuids


def total_memory(ordinal: int) -> int:
    device, total = ctypes.c_int(), ctypes.c_size_t()
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    _call("cuDeviceTotalMem_v2", ctypes.byref(total), device)
    return total.value


def relax_capture_mode() -> None:
    """Keep this thread's calls from invalidating a graph capture on another thread."""
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))


def blocking_stream_is_capturing() -> bool:
    """Whether any library is capturing on a stream that the default stream would wait for."""
    status = _library().cuStreamIsCapturing(None, ctypes.byref(ctypes.c_int()))
    return bool(status == _ERROR_STREAM_CAPTURE_IMPLICIT)


def has_context(ordinal: int) -> bool:
    """This waits while the job is making a context."""
    active = ctypes.c_int()
    _call("cuDevicePrimaryCtxGetState", ordinal, ctypes.byref(ctypes.c_uint()), ctypes.byref(active))
    return bool(active.value)


@contextlib.contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Put this thread on a device where the job holds memory, and then back exactly as it was.

    A framework's own switch would create a context on the way back to a device that has none.
    """
    previous, context = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(previous))
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal)
    try:
        _call("cuCtxSetCurrent", context)
        yield
    finally:
        _call("cuCtxSetCurrent", previous)
        _call("cuDevicePrimaryCtxRelease_v2", ordinal)


def synchronize() -> None:
    """Wait for all the work on this thread's device."""
    _call("cuCtxSynchronize")
