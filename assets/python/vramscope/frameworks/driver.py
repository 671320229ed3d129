"""The few CUDA driver calls that the agent makes. None of them creates a context.

The driver is loaded at the first call, by when the job's framework has initialised it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from ctypes import CDLL
from itertools import chain, starmap
from typing import Any, Iterator

from .._runtime import capi
from .._runtime.atomic import lazily
from .._runtime.stdlib import thread

_SIG_BLOCK = 0
_ATTRIBUTE_INTEGRATED = 18
_CAPTURE_MODE_RELAXED = 2
_ERROR_STREAM_CAPTURE_IMPLICIT = 906

# The ordinals whose memory is the system's, as on a GB10 or a Jetson. A GH200 has its own. `device_uuids` fills
# this in, so that a scan can read it without calling the driver.
unified: set[int] = set()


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
        is_integrated = ctypes.c_int()
        _library().cuDeviceGetAttribute(ctypes.byref(is_integrated), _ATTRIBUTE_INTEGRATED, device)
        if is_integrated.value:
            unified.add(ordinal)
    return uuids


@functools.lru_cache(maxsize=None)
def total_memory(ordinal: int) -> int:
    device, total = ctypes.c_int(), ctypes.c_size_t()
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    _call("cuDeviceTotalMem_v2", ctypes.byref(total), device)
    return total.value


def relax_capture_mode() -> None:
    """Keep this thread's calls from invalidating a graph capture on another thread."""
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """The same for a while, on a thread that may be the job's."""
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def blocking_stream_is_capturing() -> bool:
    """Whether any library is capturing on a stream that the default stream would wait for."""
    status = _library().cuStreamIsCapturing(None, ctypes.byref(ctypes.c_int()))
    return bool(status == _ERROR_STREAM_CAPTURE_IMPLICIT)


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


class Drain:
    """Waits for all the work on some devices where the job holds memory.

    The driver cannot be told to give up, so it is called on a thread of its own, which ends with the wait. That
    thread runs only C, and so cannot start a collection of the job's garbage.
    """

    def __init__(self, ordinals: list[int]) -> None:
        library, context = _library(), ctypes.c_void_p()
        every_signal = b"\xff" * 128
        calls: list[tuple[Any, ...]] = [
            (CDLL(None).pthread_sigmask, _SIG_BLOCK, every_signal, None),
            (library.cuThreadExchangeStreamCaptureMode, ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))),
        ]
        for ordinal in ordinals:
            calls += [
                (library.cuDevicePrimaryCtxRetain, ctypes.byref(context), ordinal),
                (library.cuCtxSetCurrent, context),
                (library.cuCtxSynchronize,),
                (library.cuDevicePrimaryCtxRelease_v2, ordinal),
            ]
        self._statuses: list[int | None] = []
        self._running = thread.allocate_lock()
        self._running.acquire()
        steps = chain(*starmap(lazily, calls), lazily(self._running.release))
        capi.start_untraced_thread(functools.partial(self._statuses.extend, steps))

    def is_over(self) -> bool:
        return not self._running.locked()

    def wait(self, seconds: float) -> bool:
        """Returns whether the devices finished in that time."""
        if not self._running.acquire(timeout=max(seconds, 0)):
            return False
        self._running.release()
        if any(self._statuses):
            raise OSError(f"waiting for the GPUs failed with CUDA error {next(filter(None, self._statuses))}")
        return True
