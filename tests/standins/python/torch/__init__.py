"""A stand-in for the parts of PyTorch that the agent meets, over the stand-in CUDA driver."""

import contextlib
import types

from . import cuda


class StorageBase:
    """One allocation, which is a whole segment."""

    __slots__ = ("_segment",)
    device = property(lambda _: types.SimpleNamespace(type="cuda"))

    def __init__(self, size, device):
        self._segment = cuda._allocate(size, device)

    def __del__(self):
        cuda._free(self._segment)

    def data_ptr(self):
        return self._segment["address"].value

    def nbytes(self):
        return self._segment["total_size"]


class TensorBase:
    __slots__ = ("_length",)
    # Like the real ones, storages are kept where a walk of the job's objects does not look.
    __storages__ = {}  # noqa: RUF012
    grad = grad_fn = retains_grad = property(lambda _: None)
    is_leaf = property(lambda _: True)

    def __init__(self, size, device=None, viewing=None):
        self._length = size
        self.__storages__[id(self)] = viewing.untyped_storage() if viewing else StorageBase(size, device)

    def __del__(self):
        del self.__storages__[id(self)]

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


class _Setting:
    def __set__(self, owner, value):
        self.setter(value)


_C = types.SimpleNamespace(StorageBase=StorageBase, DisableTorchFunction=contextlib.nullcontext)
_C._cuda_memoryStats = cuda.memory_stats_as_nested_dict
_C._cuda_memorySnapshot = cuda.memory_snapshot
_C._cuda_resetPeakMemoryStats = _C._set_cudnn_benchmark = lambda _: None
backends = types.SimpleNamespace(cudnn=type("CudnnModule", (), {"benchmark": _Setting()})())
version = types.SimpleNamespace(cuda="13.0")
nn = types.SimpleNamespace(Module=type("Module", (), {}))
optim = types.SimpleNamespace(Optimizer=type("Optimizer", (), {}))
