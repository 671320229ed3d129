"""What a class is to the walk, learnt without running any of its code.

A class or its metaclass can take over `getattr`, `isinstance`, `repr`, `len`, hashing and comparison.
So this goes through the interpreter's own descriptors, and knows classes by `id`.
"""

from __future__ import annotations

import collections
import enum
import functools
import types
from typing import Any

from .._runtime.capi import addresses, disown
from .._runtime.cpython import WORD


class Role(enum.Enum):
    OBJECT = enum.auto()
    CONTAINER = enum.auto()
    # Functions, methods, partials, cells and generators, which hold things that nobody can delete from them.
    CALLABLE = enum.auto()
    # Exceptions, tracebacks and finished frames.
    STACK = enum.auto()
    # Modules and classes are starting points of their own, and code holds no tensors.
    BARRIER = enum.auto()
    CLASS = enum.auto()
    MODULE = enum.auto()
    OPTIMIZER = enum.auto()
    # A NumPy array, whose elements and base the collector cannot see.
    OPAQUE = enum.auto()
    # A tensor that autograd has saved, which newer releases keep outside a node for checkpointing.
    SAVED = enum.auto()
    # These hold GPU memory: a tensor or a storage, a node of an autograd graph, and another library's array.
    TENSOR = enum.auto()
    NODE = enum.auto()
    ARRAY = enum.auto()


HOLDS_MEMORY = (Role.TENSOR, Role.NODE, Role.ARRAY)
CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, collections.deque)
_BUILT_IN: dict[Role, tuple[type, ...]] = {
    Role.CONTAINER: CONTAINERS,
    Role.CALLABLE: (
        *(types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.CellType, functools.partial),
        *(types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType),
    ),
    Role.STACK: (BaseException, types.TracebackType, types.FrameType),
    Role.CLASS: (type,),
    Role.BARRIER: (
        *(types.ModuleType, types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType),
        *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    ),
}
_ATOMS = frozenset(map(id, (str, int, float, bool, bytes, complex, type(None))))
_DESCRIPTORS = (id(types.GetSetDescriptorType), id(types.MemberDescriptorType))
_LONGEST_PERIOD = 32
_UNLIKELY_MODULES = (
    *("torch._ops", "torch.fx.graph", "torch.fx.node"),
    *("_frozen_importlib", "_frozen_importlib_external"),
)
_MRO, CLASS_DICT = vars(type)["__mro__"].__get__, vars(type)["__dict__"].__get__
CLASS_NAME = vars(type)["__name__"].__get__
_CLASS_MODULE = vars(type)["__module__"].__get__


def bases_of(cls: type) -> tuple[type, ...]:
    """Itself first. Before Python 3.10, a built-in class may be set up only when it is first asked something."""
    found: tuple[type, ...] = _MRO(cls) or type.__getattribute__(cls, "__mro__")
    return found


def class_items(cls: type) -> list[tuple[str, Any]]:
    return [item for item in list(CLASS_DICT(cls).items()) if type(item[0]) is str]


def module_of(cls: type) -> str:
    try:
        module = _CLASS_MODULE(cls)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


class Kind:
    """How to read the instances of one class. Most classes never need more than their role."""

    def __init__(self, cls: type, roles: dict[int, Role]) -> None:
        self.cls = cls  # Keeps its `id` from being used again.
        self.bases = list(map(id, bases_of(cls)))
        self.role = next(filter(None, map(roles.get, self.bases)), Role.OBJECT)
        self.container: Any = next((base for base in CONTAINERS if id(base) in self.bases), None)
        # A subclass may have a `__len__` of its own.
        self.length: Any = len if cls is self.container or not self.container else self.container.__len__
        self.is_atom = id(cls) in _ATOMS
        # PyTorch's own nodes have no common base.
        following = CLASS_DICT(cls).get("next_functions")
        if self.role is Role.OBJECT and type(following) is types.GetSetDescriptorType:
            self.role = Role.NODE

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Those of the class and its bases, each with its top package, such as `torchmetrics.Metric`."""
        bases = bases_of(self.cls)
        return frozenset(f"{module_of(base).partition('.')[0]}.{CLASS_NAME(base)}" for base in bases)

    @functools.cached_property
    def is_unlikely(self) -> bool:
        """Operators, FX graphs and modules' specs lead to most of a compiled job's objects, and seldom to memory."""
        return module_of(self.cls) in _UNLIKELY_MODULES and self.role is Role.OBJECT

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        """Every attribute as the class would find it, unevaluated."""
        return {name: value for base in reversed(bases_of(self.cls)) for name, value in class_items(base)}

    @functools.cached_property
    def slots(self) -> list[tuple[str, Any]]:
        members = [item for item in self.attributes.items() if type(item[1]) is types.MemberDescriptorType]
        return [each for each in members if each[0] != "__dict__" and id(each[1].__objclass__) in self.bases]

    @functools.cached_property
    def fields(self) -> tuple[object, ...]:
        """Those of a named tuple."""
        found = self.attributes.get("_fields") if self.container is tuple else None
        return found if type(found) is tuple else ()

    def instance_dict(self, instance: object) -> dict[Any, Any]:
        descriptor: Any = self.attributes.get("__dict__")
        if id(type(descriptor)) not in _DESCRIPTORS:
            return {}
        try:
            found = descriptor.__get__(instance)
        except (AttributeError, TypeError):
            return {}
        disown(found)
        return found if type(found) is dict else {}


class Kinds:
    def __init__(self, roles: dict[Role, tuple[type, ...]]) -> None:
        """`roles` has the frameworks' classes."""
        self._roles = {id(cls): role for role, classes in {**_BUILT_IN, **roles}.items() for cls in classes}
        self.by_id: dict[int, Kind] = {}

    def of(self, item: object) -> Kind:
        kind = self.by_id.get(id(type(item)))
        if kind is None:
            kind = self.by_id[id(type(item))] = Kind(type(item), self._roles)
        return kind

    def groups(self, objects: list[Any]) -> list[tuple[Kind, list[Any]]]:
        """The objects by class. A class may come more than once."""
        classes = addresses(map(type, objects))
        # A data set's records all have the same fields, which a comparison of bytes shows at no cost.
        raw = bytes(classes)
        period = raw.find(raw[: _LONGEST_PERIOD * WORD], WORD, 2 * _LONGEST_PERIOD * WORD)
        if period > 0 and period % WORD == 0 and raw[period:] == raw[:-period]:
            step = period // WORD
            return [(self.of(objects[first]), objects[first::step]) for first in range(step)]
        alike: dict[int, list[Any]] = collections.defaultdict(list)
        collections.deque(map(list.append, map(alike.__getitem__, classes), objects), 0)
        return [(self.by_id.get(key) or self.of(each[0]), each) for key, each in alike.items()]


def fields_of(item: object) -> dict[Any, Any]:
    """An instance's own attributes, for looking into a library's object without running its code."""
    return Kind(type(item), {}).instance_dict(item)
