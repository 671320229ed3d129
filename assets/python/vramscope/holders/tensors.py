"""Reads where PyTorch's tensors keep their memory, and what their autograd graphs have saved.

It reads no values and runs none of the job's code. Before each read it waits on `safe_points`.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
from functools import partial
from itertools import chain, compress, starmap
from operator import methodcaller
from types import GetSetDescriptorType
from typing import Any, Iterator, NamedTuple

from ..agent.pacer import Pacer
from ..agent.stdlib import gc
from . import objects
from .objects import Edge, Kind
from .safe_points import SafePoints

# The label of the step from a tensor into its autograd graph.
GRAPH = " → autograd graph"

# Only tensors on this type of device count. Tests set it to "cpu", to walk a real PyTorch without a GPU.
DEVICE_TYPE = "cuda"
# The address of the data is among the first few words of a `c10::StorageImpl`.
_StorageHead = ctypes.c_size_t * 6
_MODULE_TABLES = ("._modules", "._parameters", "._buffers")


class Storage(NamedTuple):
    address: int
    size: int
    # How much of it the tensor shows.
    viewed: int


class Tensors:
    def __init__(self, pacer: Pacer) -> None:
        self._torch: Any = sys.modules["torch"]
        self.safe_points = SafePoints(pacer)
        self._base = next(base for base in self._torch.Tensor.__mro__ if base.__name__.endswith("TensorBase"))
        self._storage_base = self._torch._C.StorageBase
        self.classes = (self._base, self._storage_base)
        self._module, self._optimizer = id(self._torch.nn.Module), id(self._torch.optim.Optimizer)
        self._address_word = self._find_address_word() if hasattr(self._torch, "_lazy_clone") else None
        self._tensor_ids = set(map(id, self.classes))
        self._dispatching: dict[int, bool] = {}
        self._saved_getters: dict[int, tuple[type, list[Any]]] = {}
        # This PyTorch shows a saved tensor only by unpacking it, which may run the job's hooks.
        self.graphs_are_opaque = False

    def untouched(self) -> contextlib.AbstractContextManager[None]:
        """On this thread alone, turns off subclasses' `__torch_function__`."""
        return self._torch._C.DisableTorchFunction()  # type: ignore[no-any-return]

    def is_tensor(self, kind: Kind) -> bool:
        return not self._tensor_ids.isdisjoint(kind.bases)

    def is_unit(self, kind: Kind) -> bool:
        """Whether people think of it as one thing, so that a path should end there."""
        return self.is_tensor(kind) or self._module in kind.bases or self._optimizer in kind.bases

    def as_written(self, kind: Kind, edges: Iterator[Edge]) -> Iterator[Edge]:
        """Names a module's children as code does: `.fc`, not `._modules['fc']`."""
        for label, child in edges:
            if label in _MODULE_TABLES and self._module in kind.bases and issubclass(type(child), dict):
                table: Any = child
                yield from [(objects.attribute(name), value) for name, value in list(dict.items(table))]
            else:
                yield label, child

    def storage(self, item: Any, kind: Kind) -> Storage | None:
        self.safe_points.wait_for_fields()
        try:
            if id(self._storage_base) in kind.bases:
                storage, viewed = item, self._storage_base.nbytes(item)
            elif self._runs_python(kind):
                return None  # A wrapper such as DTensor. The tensors inside it are among its attributes.
            else:
                storage = self._base.untyped_storage(item)
                viewed = self._base.numel(item) * self._base.element_size(item)
            if self._storage_base.device.__get__(storage).type != DEVICE_TYPE:
                return None
            address = self._address(storage)
            return Storage(address, self._storage_base.nbytes(storage), viewed) if address else None
        except (RuntimeError, NotImplementedError):
            return None  # Sparse and other tensors that have no single storage.

    def _address(self, storage: Any) -> int:
        if self._address_word is None:
            return int(self._storage_base.data_ptr(storage))
        # `data_ptr` counts as a write, and would make a copy of a storage that `_lazy_clone` shares.
        return int(_StorageHead.from_address(self._storage_base._cdata.__get__(storage))[self._address_word])

    def _find_address_word(self) -> int:
        probe = self._torch.UntypedStorage(1, device="cpu")
        return list(_StorageHead.from_address(probe._cdata)).index(probe.data_ptr())

    def _runs_python(self, kind: Kind) -> bool:
        if id(kind) not in self._dispatching:
            usual = objects.class_attributes(self._torch.Tensor).get("__torch_dispatch__")
            self._dispatching[id(kind)] = (
                objects.class_attributes(kind.cls).get("__torch_dispatch__") is not usual
            )
        return self._dispatching[id(kind)]

    def hidden_edges(self, item: Any, kind: Kind, follows_graph: bool) -> Iterator[Edge]:
        """What a tensor holds from C++: its gradient, or its graph."""
        if id(self._base) not in kind.bases:
            return
        with contextlib.suppress(RuntimeError):
            self.safe_points.wait_for_fields()
            is_leaf = self._base.is_leaf.__get__(item)
            # Asking any other tensor for its gradient prints a warning.
            if is_leaf or self._base.retains_grad.__get__(item):
                yield ".grad", self._base.grad.__get__(item)
            # What a library's running function holds belongs to the step under way, and is not worth a wait.
            if not is_leaf and follows_graph and self.safe_points.wait_for_graphs():
                node = self._base.grad_fn.__get__(item)
                yield GRAPH, None if node is None else GraphNode(node)

    def node_key(self, node: Any) -> tuple[int, int, int]:
        """A node's Python object comes and goes, so its `id` would not tell one from the next.

        Each thread numbers its own nodes. The object's first field is the address of the node itself.
        """
        address = ctypes.c_size_t.from_address(id(node) + object.__basicsize__).value
        return id(type(node)), int(self._getters(type(node))[0](node)), address

    def node_edges(self, node: Any) -> Iterator[Edge]:
        _, following, *saved = self._getters(type(node))
        self.safe_points.wait_for_fields()
        edges: list[Edge] = []
        for getter in saved:
            with contextlib.suppress(RuntimeError):  # Released by a backward pass.
                found = getter(node)
                for each in found if type(found) is tuple else (found,):
                    self.graphs_are_opaque |= each is not None and not hasattr(type(each), "data")
                    edges.append(("", getattr(each, "data", None)))
        with contextlib.suppress(RuntimeError):
            for child, _ in following(node):
                if type(child) is self._torch._C._functions.AccumulateGrad:
                    edges.append(("", child.variable))
                else:
                    edges.append(("", None if child is None else GraphNode(child)))
        while edges:
            yield edges.pop()

    def _getters(self, cls: type) -> list[Any]:
        """For one class of node: its number, its next nodes, and each of its saved tensors."""
        if id(cls) not in self._saved_getters:
            attributes = objects.class_attributes(cls)
            raw = [value for name, value in attributes.items() if name.startswith("_raw_saved_")]
            getters = [value.__get__ for value in raw if type(value) is GetSetDescriptorType]
            self._saved_getters[id(cls)] = (
                cls,
                [attributes.get("_sequence_nr", id), attributes["next_functions"].__get__, *getters],
            )
        return self._saved_getters[id(cls)][1]

    def held_by_python_alone(self) -> list[Any]:
        """Every tensor that C++ has no hold on. This stalls the job for a pass over all its objects."""
        classes, seen = [self._base], set()
        while classes:
            seen.add(id(classes[-1]))
            classes += type.__subclasses__(classes.pop())

        # The list of all objects is made, filtered and emptied inside one call, by steps that are
        # all the interpreter's own. Held across a switch of threads, its reference to a half-built
        # tuple would make the job raise SystemError.
        everything: list[Any] = []
        tensors: list[Any] = []
        steps = (
            partial(everything.extend, chain.from_iterable(starmap(gc.get_objects, [()]))),
            partial(
                tensors.extend, compress(everything, map(seen.__contains__, map(id, map(type, everything))))
            ),
            everything.clear,
        )
        try:
            list(map(methodcaller("__call__"), steps))
        finally:
            everything.clear()
        return [tensor for tensor in tensors if self._base._use_count(tensor) == 1]


class GraphNode(NamedTuple):
    node: Any
