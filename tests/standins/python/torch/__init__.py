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
        self._segment["allocated_size"] = 0

    def data_ptr(self):
        return self._segment["address"].value

    def nbytes(self):
        return self._segment["total_size"]


class TensorBase:
    __slots__ = ("_length",)
    # Like the real ones, storages are kept where a walk of the job's objects does not look.
    __storages__ = {}  # noqa: RUF012
    grad = grad_fn = retains_grad = property(lambda _: None)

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


_C = types.SimpleNamespace(StorageBase=StorageBase, DisableTorchFunction=contextlib.nullcontext)
nn = types.SimpleNamespace(Module=type("Module", (), {}))
optim = types.SimpleNamespace(Optimizer=type("Optimizer", (), {}))
