"""Has the traps of the real module: a new thread starts on device 0, and both selecting a device and
freeing create a context on the current one."""

import ctypes
import functools
import threading
import types

_thread = threading.local()
_contexts = {}


@functools.lru_cache(maxsize=None)
def _driver():
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuInit(0) == 0
    return driver


def _device():
    return getattr(_thread, "device", 0)


def _set_device(device):
    if device not in _contexts:
        _contexts[device] = ctypes.c_void_p()
        assert _driver().cuDevicePrimaryCtxRetain(ctypes.byref(_contexts[device]), device) == 0
    _driver().cuCtxSetCurrent(_contexts[device])
    _thread.device = device


class _Memory:
    def __init__(self, size):
        _set_device(_device())
        self._address = ctypes.c_uint64()
        assert _driver().cuMemAlloc_v2(ctypes.byref(self._address), ctypes.c_size_t(size)) == 0

    def free(self):
        _set_device(_device())
        _driver().cuMemFree_v2(self._address)


def _malloc(size):
    return _Memory(size)


class _Pointer:
    def __init__(self, block):
        self._block = block

    def __del__(self):
        self._block.used = 0


class SingleDeviceMemoryPool:
    def __init__(self, allocator):
        self._allocator, self._blocks, self._limit = allocator, [], 0

    def malloc(self, size):
        block = next((block for block in self._blocks if not block.used and block.size >= size), None)
        if block is None:
            block = types.SimpleNamespace(memory=self._allocator(size), size=size, used=0)
            self._blocks.append(block)
        block.used = size
        return _Pointer(block)

    def used_bytes(self):
        return sum(block.used for block in self._blocks)

    def set_limit(self, size):
        self._limit = size

    def get_limit(self):
        return self._limit

    def total_bytes(self):
        return sum(block.size for block in self._blocks)

    def free_all_blocks(self):
        unused = [block for block in self._blocks if not block.used]
        self._blocks = [block for block in self._blocks if block.used]
        for block in unused:
            block.memory.free()


class MemoryPool:
    # The collector sees these as it sees the fields of a Cython class.
    __slots__ = ("__allocator", "__pools")

    def __init__(self, allocator=_malloc):
        self.__allocator, self.__pools = allocator, None

    def malloc(self, size):
        if self.__pools is None:
            count = ctypes.c_int()
            _driver().cuDeviceGetCount(ctypes.byref(count))
            self.__pools = tuple(SingleDeviceMemoryPool(self.__allocator) for _ in range(count.value))
        return self.__pools[_device()].malloc(size)

    def set_limit(self, size):
        self.__pools[_device()].set_limit(size)


class Graph:
    __slots__ = ()


class Stream:
    def begin_capture(self):
        pass

    def end_capture(self):
        return Graph()


def set_allocator(allocator=None):
    global _allocator
    _allocator = allocator or _malloc


def get_allocator():
    return _allocator


memory = types.SimpleNamespace(_malloc=_malloc, SingleDeviceMemoryPool=SingleDeviceMemoryPool)
runtime = types.SimpleNamespace(setDevice=_set_device)
stream = types.SimpleNamespace(_BaseStream=Stream)
