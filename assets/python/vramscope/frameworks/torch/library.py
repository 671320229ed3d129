"""The part of the allocator's C interface that Python calls. `include/vramscope.h` declares it.

`swap` loads it, and `stats` reads its figures.
"""

from __future__ import annotations

import ctypes
from typing import Callable, NamedTuple

from ..._runtime import capi

_ABI_VERSION = 1
_ADDED_FUNCTIONS = (
    "vramscope_external_stream",
    "vramscope_torch_observe_errors",
    "vramscope_torch_keep_cache",
)


class Stats(NamedTuple):
    live: int
    cached: int
    releasable: int
    peak_live: int
    peak_held: int
    allocations: int
    retries: int
    ooms: int


class Library:
    """Loading it starts no thread and makes no CUDA call, so the job may still fork."""

    def __init__(self, path: str) -> None:
        self._functions = ctypes.CDLL(path)
        # Functions are added without a new version, so those are checked too.
        is_complete = all(hasattr(self._functions, name) for name in _ADDED_FUNCTIONS)
        if self._functions.vramscope_abi_version() != _ABI_VERSION or not is_complete:
            raise RuntimeError(f"{path} is from another version of vramscope")
        self._functions.vramscope_last_error.restype = ctypes.c_char_p

    def address(self, name: str) -> int | None:
        return ctypes.cast(getattr(self._functions, name), ctypes.c_void_p).value

    def stats(self, device: int) -> Stats:
        words = (ctypes.c_uint64 * len(Stats._fields))()
        self._check(self._functions.vramscope_get_stats(device, words))
        return Stats(*words)

    def reset_peaks(self, device: int) -> None:
        self._check(self._functions.vramscope_reset_peaks(device))

    def add_external_stream(self, handle: int) -> None:
        """Says that the job may destroy this stream. One that has allocated already is PyTorch's own."""
        self._functions.vramscope_external_stream(ctypes.c_void_p(handle))

    def observe_errors(self, observer: Callable[[int, int, int, int], object]) -> None:
        """Has the allocator call `observer` as PyTorch's own would."""
        callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(observer)
        capi.leak_reference(callback)
        self._functions.vramscope_torch_observe_errors(callback)

    def keep_cache(self, keep: bool) -> None:
        """Has the allocator refuse a monitor's empty-cache."""
        self._functions.vramscope_torch_keep_cache(int(keep))

    def _check(self, status: int) -> None:
        if status != 0:
            raise RuntimeError(self._functions.vramscope_last_error().decode())
