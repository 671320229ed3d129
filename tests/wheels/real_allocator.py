"""Drives the CUDA allocator of one PyTorch release, without the rest of PyTorch."""

import ctypes
import os
import re
import struct
import subprocess

import device_stats

_ACTIVE_BACKEND = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
_NATIVE = "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator"
_ASYNC = r"_ZN3c104cuda20CUDACachingAllocator15CudaMallocAsync\w*?24CudaMallocAsyncAllocator"
_FIGURES = [
    "allocated_bytes",
    "reserved_bytes",
    "active_bytes",
    "inactive_split_bytes",
    "num_alloc_retries",
    "num_ooms",
]
_WORD = ctypes.c_size_t


class OutOfMemoryError(Exception):
    pass


def _load(path):
    """Binds lazily, which ctypes cannot, so the stand-in runtime needs only what is really called."""
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = ctypes.c_void_p
    libc.dlerror.restype = ctypes.c_char_p
    dlerror = libc.dlerror
    handle = libc.dlopen(os.fsencode(path), os.RTLD_LAZY)
    if not handle:
        raise OSError(dlerror().decode())
    return ctypes.CDLL(path, handle=handle)


def _symbols(path):
    """The allocator's methods are not exported, so only the full symbol table has them."""
    lines = subprocess.check_output(["nm", "--defined-only", path], text=True).splitlines()
    return {name: int(value, 16) for value, _, name in map(str.split, lines)}


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int8)
def _has_context(device):
    flags, active = ctypes.c_uint(), ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


class Allocator:
    """One to a process. Devices are CUDA ordinals."""

    def __init__(self, release, backend="native"):
        if backend != "native":
            # PyTorch chooses while the library loads.
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"backend:{backend}"
        path = os.path.join(release, "libc10_cuda.so")
        self._library = _load(path)
        self._symbols = _symbols(path)
        self._offsets = device_stats.offsets(release)
        self._class = _NATIVE if backend == "native" else _ASYNC
        active = _WORD.in_dll(self._library, _ACTIVE_BACKEND)
        self._base = ctypes.addressof(active) - self._symbols[_ACTIVE_BACKEND]
        self.address = active.value
        self._guarded = ctypes.CDLL("libguard.so").guarded
        self._guarded.argtypes = [_WORD] * 4 + [ctypes.POINTER(_WORD)]
        self._guarded.restype = ctypes.c_char_p

        # libtorch_cuda would supply this, and device guards throw without it.
        hook = ctypes.cast(_has_context, ctypes.c_void_p).value
        self._call("_ZN3c104cuda9_internal20setHasPrimaryContextE", hook)
        count = ctypes.c_int()
        assert self._library.cudaGetDeviceCount(ctypes.byref(count)) == 0
        self._method("init", count.value)

    def _call(self, prefix, *arguments):
        # Parameter types change between releases. Names with a dot are fragments that GCC split off.
        (offset,) = {value for name, value in self._symbols.items() if re.fullmatch(rf"{prefix}\w+", name)}
        result = _WORD()
        thrown = self._guarded(self._base + offset, *(*arguments, 0, 0, 0)[:3], result)
        if thrown is not None:
            raise (OutOfMemoryError if b"CUDA out of memory" in thrown else RuntimeError)(thrown.decode())
        return result.value

    def _prefix(self, method):
        return f"{self._class}{len(method)}{method}E"

    def _method(self, name, *arguments):
        return self._call(self._prefix(name), self.address, *arguments)

    def set_device(self, device):
        assert self._library.cudaSetDevice(device) == 0

    def alloc(self, size):
        return self._method("raw_alloc", size)

    def runs_out(self, size):
        """Whether asking for this much ends in PyTorch's out-of-memory error."""
        try:
            self.free(self.alloc(size))
        except OutOfMemoryError:
            return True
        return False

    def free(self, *addresses):
        for address in addresses:
            self._method("raw_delete", address)

    def empty_cache(self):
        # From 2.8 it takes a pool's id, and the zeros that pad the call mean every pool.
        self._method("emptyCache")

    def reset_peak(self, device):
        self._method("resetPeakStats", device)

    def reset_accumulated(self, device):
        self._method("resetAccumulatedStats", device)

    def raw_stats(self, device):
        # A structure this large is returned through a pointer that goes before `this`.
        stats = ctypes.create_string_buffer(4096)
        self._call(self._prefix("getDeviceStats"), ctypes.addressof(stats), self.address, device)
        return stats.raw

    def stats(self, device):
        """The allocator's own figures. A group's first word is its current value over all pools."""
        raw = self.raw_stats(device)
        return {name: struct.unpack_from("q", raw, self._offsets[name])[0] for name in _FIGURES}
