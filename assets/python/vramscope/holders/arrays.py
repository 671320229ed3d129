"""Reads the memory behind CuPy's and JAX's arrays and DLPack's capsules, and the objects inside NumPy's arrays.

It imports none of them, and makes no call that waits for the GPU. `tensors` does the same for PyTorch.
"""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import sys
from typing import Any, Iterable, Iterator

from ..agent import capi
from . import tensors
from .kinds import Kind, Role
from .objects import Edge
from .tensors import Storage

_CAPSULE = type(datetime.datetime_CAPI)
_is_capsule_of = capi.api("PyCapsule_IsValid", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
_capsule_pointer = capi.api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
# Where the `DLTensor`, which begins with the address of its data, lies in each version of the capsule.
_DLPACK = {b"dltensor": 0, b"dltensor_versioned": 32}


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


class Arrays:
    def __init__(self) -> None:
        self._numpy = _loaded("numpy", "ndarray")
        self._cupy = _loaded("cupy._core.core", "_ndarray_base") or _loaded("cupy._core.core", "ndarray")
        self._pointer = _loaded("cupy.cuda.memory", "MemoryPointer")
        self._pooled = _loaded("cupy.cuda.memory", "PooledMemory")
        self._jax = _loaded("jax._src.array", "ArrayImpl")
        self.roles: dict[Role, tuple[type, ...]] = {
            Role.OPAQUE: tuple(filter(None, [self._numpy])),
            Role.ARRAY: tuple(filter(None, [self._cupy, self._pointer, self._jax, _CAPSULE])),
        }

    def that_may_matter(self, arrays: list[Any]) -> list[Any]:
        if arrays and type(arrays[0]) is _CAPSULE:
            return [each for each in arrays if any(_is_capsule_of(each, name) for name in _DLPACK)]
        return arrays

    def storages(self, item: Any, kind: Kind) -> list[Storage]:
        if kind.cls is _CAPSULE:
            places = [
                _capsule_pointer(item, name) + at
                for name, at in _DLPACK.items()
                if _is_capsule_of(item, name)
            ]
            return [
                Storage(ctypes.c_size_t.from_address(place).value, 1, sys.maxsize, "") for place in places
            ]
        if kind.cls is self._jax:
            with contextlib.suppress(RuntimeError):  # Deleted or donated.
                return [storage for shard in item._arrays or () for storage in _jax_storage(shard)]
            return []
        is_array = id(self._cupy) in kind.bases
        pointer = self._cupy.data.__get__(item) if is_array else item
        memory = None if pointer is None else pointer.mem
        if memory is None or not memory.ptr:
            return []
        viewed = self._cupy.nbytes.__get__(item) if is_array else memory.size
        if type(memory) is self._pooled:
            return [Storage(memory.ptr, memory.size, viewed, "cupy")]
        return [Storage(pointer.ptr, 1, viewed, "")]

    def that_hold_objects(self, arrays: Iterable[Any]) -> list[Any]:
        """Those of NumPy's that have objects as their elements."""
        dtype = self._numpy.dtype.__get__
        return [each for each in arrays if dtype(each).kind == "O"]

    def contents(self, array: Any) -> Iterator[Any]:
        return (element for _, element in self.edges(array))

    def edges(self, array: Any) -> Iterator[Edge]:
        if self._numpy.dtype.__get__(array).kind == "O":
            yield "", self._numpy.base.__get__(array)
            yield from enumerate(self._numpy.flat.__get__(array))


def _jax_storage(shard: Any) -> list[Storage]:
    if shard.platform() not in (tensors.DEVICE_TYPE, "gpu"):
        return []
    size = shard.on_device_size_in_bytes()
    # Asking for the address would wait for an array that is still being computed. No real one is negative.
    address = shard.unsafe_buffer_pointer() if shard.is_ready() else -id(shard) << 40
    return [Storage(address, size, size, "jax")] if size else []
