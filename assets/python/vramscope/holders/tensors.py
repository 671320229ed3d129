"""Reads where PyTorch's tensors keep their memory, and what their autograd graphs have saved.

It reads no values and runs none of the job's code. Apart from `that_may_matter`, it may be used only
during a `standstill`.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
from itertools import compress
from operator import or_
from types import GetSetDescriptorType
from typing import Any, Iterator, NamedTuple

from .kinds import Kind, Role, class_attributes
from .objects import Edge

# The labels of references that are made in C++.
GRAPH, GRAD, BASE = " → autograd graph", ".grad", "._base"

# Only tensors on this type of device count. Tests set it to "cpu", to walk a real PyTorch without a GPU.
DEVICE_TYPE = "cuda"
# The address of the data is among the first few words of a `c10::StorageImpl`.
_StorageHead = ctypes.c_size_t * 6
# The dense tensors inside a tensor of each layout that has no single storage.
_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


class Storage(NamedTuple):
    address: int
    size: int
    # How much of it the tensor shows.
    viewed: int
    # Whose allocator it came from. Empty if the holder only borrows it.
    library: str = "torch"


class Tensors:
    """In a job that has not imported PyTorch this has no classes, and so is never asked anything."""

    def __init__(self) -> None:
        self._torch: Any = sys.modules.get("torch")
        self.roles: dict[Role, tuple[type, ...]] = {}
        self._ddp = 0
        # This PyTorch shows a saved tensor only by unpacking it, which may run the job's hooks.
        self.graphs_are_opaque = False
        if self._torch is None:
            return
        torch = self._torch
        self._base = next(base for base in torch.Tensor.__mro__ if base.__name__.endswith("TensorBase"))
        self._storage_base = torch._C.StorageBase
        self.roles = {
            Role.TENSOR: (self._base, self._storage_base),
            Role.MODULE: (torch.nn.Module,),
            Role.OPTIMIZER: (torch.optim.Optimizer,),
        }
        self.roles[Role.NODE] = tuple(filter(None, [getattr(torch._C, "_FunctionBase", None)]))
        saved = getattr(getattr(torch._C, "_autograd", None), "SavedTensor", None)
        self.roles[Role.SAVED] = (saved,) if saved else ()
        parallel = sys.modules.get("torch.nn.parallel.distributed")
        self._ddp = id(parallel.DistributedDataParallel) if parallel else 0
        self._address_word = self._find_address_word() if hasattr(torch, "_lazy_clone") else None
        self._usual_dispatch = class_attributes(torch.Tensor).get("__torch_dispatch__")
        self._node_getters: dict[int, list[Any]] = {}

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """On this thread alone, turns off subclasses' and modes' `__torch_function__` and `__torch_dispatch__`."""
        with contextlib.ExitStack() as stack:
            for guard in (
                ("DisableTorchFunction", "_DisableTorchDispatch", "_DisableFuncTorch") if self._torch else ()
            ):
                stack.enter_context(getattr(self._torch._C, guard, contextlib.nullcontext)())
            yield

    def is_storage(self, kind: Kind) -> bool:
        return id(self._storage_base) in kind.bases

    def has_buckets(self, kind: Kind) -> bool:
        return kind.role is Role.MODULE and self._ddp in kind.bases

    def that_may_matter(self, tensors: list[Any], kind: Kind) -> list[Any]:
        """Leaves out a data set's tensors in RAM. The two flags are plain fields, safe to read at any time."""
        if kind.cls is not self._torch.Tensor or DEVICE_TYPE != "cuda" or not hasattr(self._base, "is_cuda"):
            return tensors
        on_gpu, in_graph = (
            map(self._base.is_cuda.__get__, tensors),
            map(self._base.requires_grad.__get__, tensors),
        )
        return list(compress(tensors, map(or_, on_gpu, in_graph)))

    def storages(self, item: Any, kind: Kind) -> list[Storage]:
        if self.is_storage(kind):
            return self._storage(item, self._storage_base.nbytes(item))
        if kind.attributes.get("__torch_dispatch__") is not self._usual_dispatch:
            # A wrapper such as DTensor has no data of its own. The tensors inside it are among its attributes.
            with contextlib.suppress(RuntimeError):
                return self._storage(self._base.untyped_storage(item), None)
            return []
        try:
            return self._dense(item)
        except RuntimeError:
            with contextlib.suppress(RuntimeError), self._torch.no_grad():
                return [storage for part in self._parts(item) for storage in self._dense(part)]
            return []

    def _dense(self, tensor: Any) -> list[Storage]:
        base = self._base
        return self._storage(base.untyped_storage(tensor), base.numel(tensor) * base.element_size(tensor))

    def _parts(self, tensor: Any) -> list[Any]:
        functorch = self._torch._C._functorch
        if functorch.is_functorch_wrapped_tensor(tensor):
            return [functorch.get_unwrapped(tensor)]
        return [
            getattr(self._base, part)(tensor)
            for part in _PARTS.get(str(self._base.layout.__get__(tensor)), ())
        ]

    def _storage(self, storage: Any, viewed: int | None) -> list[Storage]:
        if self._storage_base.device.__get__(storage).type != DEVICE_TYPE:
            return []
        if self._address_word is None:
            address = self._storage_base.data_ptr(storage)
        else:
            # `data_ptr` counts as a write, and would make a copy of a storage that `_lazy_clone` shares.
            address = _StorageHead.from_address(self._storage_base._cdata.__get__(storage))[
                self._address_word
            ]
        size = self._storage_base.nbytes(storage)
        return [Storage(address, size, size if viewed is None else viewed)] if address and size else []

    def _find_address_word(self) -> int:
        probe = self._torch.UntypedStorage(1, device="cpu")
        return list(_StorageHead.from_address(probe._cdata)).index(probe.data_ptr())

    def hidden_edges(self, item: Any, kind: Kind) -> list[Edge]:
        """What a tensor holds from C++: its gradient, its graph, and the tensor that it is a view of."""
        edges: list[Edge] = []
        if self.is_storage(kind):
            return edges
        base = self._base
        with contextlib.suppress(RuntimeError):
            is_leaf = base.is_leaf.__get__(item)
            # Asking any other tensor for its gradient prints a warning.
            if is_leaf or base.retains_grad.__get__(item):
                edges.append((GRAD, base.grad.__get__(item)))
            viewed = base._base.__get__(item) if hasattr(base, "_base") else None
            edges.append((BASE, viewed))
            # Asking a view for its node can make a new one, which would only lead to its base's.
            if not is_leaf and (viewed is None or base.is_leaf.__get__(viewed)):
                edges.append((GRAPH, base.grad_fn.__get__(item)))
        return edges

    def is_shared_with_cpp(self, item: Any, kind: Kind) -> bool:
        return not self.is_storage(kind) and bool(self._base._use_count(item) > 1)

    def node_key(self, node: Any, kind: Kind) -> tuple[int, int, int]:
        """A node's Python object comes and goes, so its `id` would not tell one from the next.

        Each thread numbers its own nodes. The object's first field is the address of the node itself,
        except in that of a custom function, which lasts as long as its node.
        """
        if "saved_tensors" in kind.attributes:
            return id(kind), 0, id(node)
        address = ctypes.c_size_t.from_address(id(node) + object.__basicsize__).value
        return id(kind), int(self._getters(kind)[0](node)), address

    def node_edges(self, node: Any, kind: Kind) -> list[Edge]:
        _, following, *saved = self._getters(kind)
        edges: list[Edge] = []
        for getter in saved:
            try:
                found = getter(node)
                for each in found if type(found) is tuple else () if found is None else (found,):
                    edges += self.saved_edges(each)
            except RuntimeError:
                pass  # Released by a backward pass.
        with contextlib.suppress(RuntimeError):
            for child, _ in following(node):
                is_leaf = type(child) is self._torch._C._functions.AccumulateGrad
                edges.append(("", child.variable if is_leaf else child))
        return edges

    def saved_edges(self, saved: Any) -> list[Edge]:
        self.graphs_are_opaque |= not hasattr(type(saved), "data")
        try:
            # Checkpointing keeps a segment's inputs in the closure of its hook.
            return [("", getattr(saved, "data", None)), ("", getattr(saved, "unpack_hook", None))]
        except RuntimeError:
            return []

    def _getters(self, kind: Kind) -> list[Any]:
        """For one class of node: its number, its next nodes, and each of its saved tensors."""
        if id(kind) not in self._node_getters:
            attributes = kind.attributes
            raw = [value for name, value in attributes.items() if name.startswith("_raw_saved_")]
            saved = [value.__get__ for value in raw if type(value) is GetSetDescriptorType]
            self._node_getters[id(kind)] = [
                attributes.get("_sequence_nr", id),
                attributes["next_functions"].__get__,
                *saved,
            ]
        return self._node_getters[id(kind)]

    def bucket_sizes(self, wrapper: Any, kind: Kind) -> list[int]:
        """DistributedDataParallel keeps its buckets in C++, but its logger knows how large each is."""
        logger: Any = kind.instance_dict(wrapper).get("logger")
        if type(logger) is not self._torch.distributed.Logger:
            return []
        facts = logger._get_ddp_logging_data().strs_map
        sizes = facts.get("rebuilt_bucket_sizes") or facts.get("bucket_sizes", "")
        return [int(size) for size in sizes.split(",") if size.strip()]
