"""A stand-in for the parts of PyTorch that the agent meets, over the stand-in CUDA driver."""

import contextlib
import ctypes
import types

from . import accelerator, cuda  # noqa: F401


class StorageBase:
    """One allocation, which is a whole segment."""

    __slots__ = ("_impl", "_segment", "_sharers")
    device = property(lambda _: types.SimpleNamespace(type="cuda"))
    _cdata = property(lambda self: ctypes.addressof(self._impl))

    def __init__(self, size, device, sharing=None):
        # A real one lives in C++, where the collector does not list it.
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(self))
        if sharing:
            self._take(sharing._segment, sharing._sharers)
        elif device == "cpu":
            self._take({"address": ctypes.c_uint64(id(self)), "device": device, "total_size": size}, set())
        else:
            self._take(cuda._allocate(size, device), set())

    def _take(self, segment, sharers):
        self._segment, self._sharers = segment, sharers
        self._impl = (ctypes.c_size_t * 12)(0, 0, segment["address"].value, segment["total_size"])
        sharers.add(id(self))

    def __del__(self):
        if not hasattr(self, "_sharers"):
            return  # There was no memory for it.
        self._sharers.remove(id(self))
        if not self._sharers and self._segment["device"] != "cpu":
            cuda._free(self._segment)

    def data_ptr(self):
        """Like the real one, this counts as a write, and so copies a storage that is shared lazily."""
        if len(self._sharers) > 1:
            self._sharers.remove(id(self))
            self._take(cuda._allocate(self.nbytes(), self._segment["device"]), set())
        return self._segment["address"].value

    def nbytes(self):
        return self._segment["total_size"]


class TensorBase:
    __slots__ = ("_impl", "_length")
    # Like the real ones, storages are kept where a walk of the job's objects does not look.
    __storages__ = {}  # noqa: RUF012
    grad = grad_fn = retains_grad = property(lambda _: None)
    is_leaf = is_cuda = property(lambda _: True)
    shape = property(lambda self: (self._length,))
    dtype = property(lambda _: "torch.uint8")
    requires_grad = property(lambda _: False)
    _cdata = property(lambda self: ctypes.addressof(self._impl))

    def __init__(self, size, device=None, viewing=None):
        self._length = size
        self._use(viewing.untyped_storage() if viewing else StorageBase(size, device))

    def _use(self, storage):
        self.__storages__[id(self)] = storage
        self._impl = (ctypes.c_size_t * 12)(0, 0, storage._cdata)

    def __del__(self):
        self.__storages__.pop(id(self), None)

    def untyped_storage(self):
        return self.__storages__[id(self)]

    def numel(self):
        return self._length

    def element_size(self):
        return 1

    def _use_count(self):
        return 1


class Tensor(TensorBase):
    pass


class UntypedStorage(StorageBase):
    pass


uint8 = "uint8"


def empty(size, dtype, device):
    return Tensor(size, device)


def _lazy_clone(tensor):
    clone = Tensor(tensor.numel(), viewing=tensor)
    clone._use(StorageBase(tensor.numel(), None, sharing=tensor.untyped_storage()))
    return clone


class _Setting:
    def __set__(self, owner, value):
        self.setter(value)


_C = types.SimpleNamespace(StorageBase=StorageBase, DisableTorchFunction=contextlib.nullcontext)
_C._cuda_memoryStats = cuda.memory_stats_as_nested_dict
_C._cuda_attach_out_of_memory_observer = cuda._observers.append
OutOfMemoryError = cuda.OutOfMemoryError
_C._cuda_memorySnapshot = cuda.memory_snapshot
_C._cuda_resetPeakMemoryStats = cuda._reset_peak
_C._cuda_setMemoryFraction = cuda._set_fraction
_C._set_cudnn_benchmark = lambda _: None
# How the recording of allocations was set, each time. None turns it off.
_C.history = []
_C._cuda_record_memory_history = _C.history.append
_C._cuda_isHistoryEnabled = lambda: any(_C.history[-1:])
backends = types.SimpleNamespace(cudnn=type("CudnnModule", (), {"benchmark": _Setting()})())
version = types.SimpleNamespace(cuda="13.0")
nn = types.SimpleNamespace(Module=type("Module", (), {}))
optim = types.SimpleNamespace(Optimizer=type("Optimizer", (), {}))
