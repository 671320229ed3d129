"""Lists what an object refers to, with names, without running any of the job's code.

Nothing here uses `getattr`, `isinstance`, `repr`, `len`, hashing or comparison on a job's object
or class, since a class or its metaclass can take over each of them. It goes through the
interpreter's own descriptors, and knows classes by `id`.
"""

from __future__ import annotations

import collections
import types
from itertools import compress, islice
from typing import Any, Iterable, Iterator, Tuple, Union

from ..agent.stdlib import gc
from . import frames

# A position in a sequence, or a piece of a path such as `.weight`. Empty where there is no name.
Label = Union[int, str]
Edge = Tuple[Label, object]

_CHUNK = 1000
# What `holds_no_tensors` will look at before it gives up.
_PROBE_DEPTH, _PROBE_SIZE = 16, 20_000
_LABEL_LENGTH = 60

_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, collections.deque)
# Modules and classes are starting points of their own, and code holds no tensors.
_BARRIERS = (
    *(type, types.ModuleType, types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
_FRAME_OF = {
    id(types.GeneratorType): "gi_frame",
    id(types.CoroutineType): "cr_frame",
    id(types.AsyncGeneratorType): "ag_frame",
}
_MRO, CLASS_DICT = vars(type)["__mro__"].__get__, vars(type)["__dict__"].__get__


def ancestry(cls: type) -> set[int]:
    return set(map(id, _MRO(cls)))


def class_items(cls: type) -> list[tuple[str, Any]]:
    return [item for item in list(CLASS_DICT(cls).items()) if type(item[0]) is str]


def class_attributes(cls: type) -> dict[str, Any]:
    """Every attribute as the class would find it, unevaluated."""
    return {name: value for base in reversed(_MRO(cls)) for name, value in class_items(base)}


class Kind:
    """How to read the instances of one class."""

    def __init__(self, cls: type) -> None:
        self.cls = cls  # Keeps its `id` from being used again.
        self.bases = ancestry(cls)
        self.is_barrier = any(id(barrier) in self.bases for barrier in _BARRIERS)
        self.container = next((base for base in _CONTAINERS if id(base) in self.bases), None)
        self.read: Any = (
            self.container and vars(self.container)["items" if self.container is dict else "__iter__"]
        )
        attributes = {} if self.is_barrier else class_attributes(cls)
        self.has_plain_len = (
            self.container is not None and attributes["__len__"] is vars(self.container)["__len__"]
        )
        descriptors = (types.GetSetDescriptorType, types.MemberDescriptorType)
        found = attributes.pop("__dict__", None)
        self.dict_descriptor = found if any(type(found) is kind for kind in descriptors) else None
        members = [item for item in attributes.items() if type(item[1]) is types.MemberDescriptorType]
        self.slots = [(name, member) for name, member in members if id(member.__objclass__) in self.bases]
        self.fields = (
            attributes["_fields"]
            if self.container is tuple and type(attributes.get("_fields")) is tuple
            else ()
        )

    def instance_dict(self, instance: object) -> dict[Any, Any]:
        try:
            found = self.dict_descriptor.__get__(instance) if self.dict_descriptor else None
        except (AttributeError, TypeError):
            return {}
        return found if type(found) is dict else {}


class Reader:
    def __init__(self, tensor_classes: Iterable[type]) -> None:
        """Instances of `tensor_classes` hold memory in ways that the collector cannot see."""
        self._kinds: dict[int, Kind] = {}
        self._must_enter = {*map(id, tensor_classes), id(types.FrameType), id(types.FunctionType)}
        # Objects not to be entered, by `id`: modules' namespaces and running frames.
        self.excluded: set[int] = set()
        # The closures of the libraries' many functions are not worth their time.
        self.enters_functions = True
        # A container changed size while it was being read, or an object could not be read.
        self.missed_some = False

    def kind(self, cls: type) -> Kind:
        kind = self._kinds.get(id(cls))
        if kind is None:
            kind = self._kinds[id(cls)] = Kind(cls)
        return kind

    def matters(self, item: object) -> bool:
        return (
            gc.is_tracked(item)
            and not self._stops_at(self.kind(type(item)))
            and id(item) not in self.excluded
        )

    def _stops_at(self, kind: Kind) -> bool:
        return kind.is_barrier or (kind.cls is types.FunctionType and not self.enters_functions)

    def holds_no_tensors(self, objects: list[Any]) -> bool:
        """Whether it is quick to see that no tensor lies behind these.

        It works a level at a time inside the interpreter's own loops, which is what makes millions
        of plain objects affordable.
        """
        seen: set[int] = set()
        for depth in range(_PROBE_DEPTH):
            objects = list(filter(gc.is_tracked, objects))
            if depth > 1:
                # Only a cycle goes on for long, so the first levels are spared this.
                fresh = dict(zip(map(id, objects), objects))
                objects = list(map(fresh.__getitem__, fresh.keys() - seen - self.excluded))
                seen.update(fresh)
            classes = list(map(id, map(type, objects)))
            kinds = {
                key: self._kinds.get(key) or self.kind(type(objects[classes.index(key)]))
                for key in set(classes)
            }
            entered = {key: kind for key, kind in kinds.items() if not self._stops_at(kind)}
            if not entered:
                return True
            if any(
                kind.bases & self._must_enter or (kind.container and not kind.has_plain_len)
                for kind in entered.values()
            ):
                return False
            sized = {key for key, kind in entered.items() if kind.container}
            contents = sum(map(len, compress(objects, map(sized.__contains__, classes)))) if sized else 0
            if len(seen) + len(objects) + contents > _PROBE_SIZE:
                return False
            objects = gc.get_referents(*compress(objects, map(entered.__contains__, classes)))
        return False

    def edges(self, item: Any) -> Iterator[Edge]:
        """May yield objects that do not matter, and yields at least once for each chunk of work."""
        cls = type(item)
        if cls is types.FrameType:
            return _frame_edges(item)
        if cls is types.FunctionType:
            return _function_edges(item)
        if id(cls) in _FRAME_OF:
            return _generator_edges(item, getattr(item, _FRAME_OF[id(cls)]))
        return self._instance_edges(item, self.kind(cls))

    def _instance_edges(self, item: object, kind: Kind) -> Iterator[Edge]:
        if kind.container is not None:
            yield from self._contents(item, kind)
        named: list[Edge] = []
        for name, descriptor in kind.slots:
            try:
                named.append(("" if name.startswith("tb_") else attribute(name), descriptor.__get__(item)))
            except AttributeError:
                pass
        attributes = kind.instance_dict(item)
        if len(attributes) > _CHUNK:
            named.append((".__dict__", attributes))
        else:
            named += [(attribute(name), value) for name, value in list(attributes.items())]
        yield from named
        if kind.container is None:
            known = {id(attributes), *(id(value) for _, value in named)}
            yield from (("", other) for other in gc.get_referents(item) if id(other) not in known)

    def _contents(self, item: object, kind: Kind) -> Iterator[Edge]:
        iterator: Iterator[Any] = iter(kind.read(item))
        start = 0
        while True:
            try:
                chunk = list(islice(iterator, _CHUNK))
            except RuntimeError:
                self.missed_some = True
                return
            if not chunk:
                return
            if len(chunk) > 16 and self.holds_no_tensors(chunk):
                yield "", None
            elif kind.container is dict:
                for key, value in chunk:
                    yield "", key
                    yield _key(key), value
            else:
                yield from (
                    zip(map(attribute, kind.fields), chunk)
                    if len(kind.fields) == len(chunk)
                    else enumerate(chunk, start)
                )
            start += len(chunk)


def attribute(name: object) -> str:
    return f".{name[:_LABEL_LENGTH]}" if type(name) is str else ""


def _key(key: object) -> str:
    if type(key) is str:
        return f"[{key[:_LABEL_LENGTH]!r}]"
    return f"[{key}]" if type(key) is int and key.bit_length() < 64 else "[…]"


def local(frame: types.FrameType, name: str) -> str:
    return f'{frame.f_code.co_name}() local "{name}"'


def _frame_edges(frame: types.FrameType) -> Iterator[Edge]:
    yield from [(f" → {local(frame, name)}", value) for name, value in frames.variables(frame)]
    yield "", frame.f_back


def _generator_edges(generator: object, frame: types.FrameType | None) -> Iterator[Edge]:
    named = [] if frame is None else list(_frame_edges(frame))
    known = {id(frame), *(id(value) for _, value in named)}
    return iter([*named, *(("", other) for other in gc.get_referents(generator) if id(other) not in known)])


def _function_edges(function: types.FunctionType) -> Iterator[Edge]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        yield f' → {function.__code__.co_name}() closure "{name}"', cell
    yield ".__defaults__", function.__defaults__
    yield ".__kwdefaults__", function.__kwdefaults__
    # Asking for `__dict__` would give every function one.
    for namespace in gc.get_referents(function):
        if (
            type(namespace) is dict
            and namespace is not function.__kwdefaults__
            and "__name__" not in namespace
        ):
            yield from [(attribute(name), value) for name, value in list(namespace.items())]
