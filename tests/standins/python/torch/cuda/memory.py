"""Plugging in an allocator. No C++ is here to catch an exception, so allocations must succeed."""

import ctypes
import sys

_WORD = ctypes.c_size_t
_SETTERS = (
    "set_record_stream_fn set_reset_fn set_base_alloc_fn set_begin_allocate_to_pool "
    "set_end_allocate_to_pool_fn set_release_pool"
)

current = None


class CUDAPluggableAllocator:
    def __init__(self, path, alloc, free):
        library, self.hooks = ctypes.CDLL(path), {}
        self.alloc = ctypes.CFUNCTYPE(_WORD, _WORD, ctypes.c_int, _WORD)((alloc, library))
        self.free = ctypes.CFUNCTYPE(None, _WORD, _WORD, ctypes.c_int, _WORD)((free, library))
        for name in _SETTERS.split():
            setattr(self, name, lambda address, name=name: self.hooks.update({name: address}))

    def allocator(self):
        return self

    def reset(self):
        ctypes.CFUNCTYPE(None)(self.hooks["set_reset_fn"])()


def change_current_allocator(allocator):
    global current
    current = allocator


def _record_memory_history(enabled, **_):
    sys.modules["torch"]._C._cuda_record_memory_history(enabled)
