"""Frees objects during a `pause` without running any finaliser.

A finaliser may wait for a thread or a lock, or insist on its own thread, so none may run on ours or while the
job is held. An object that has one is set aside with all that it holds, and the rest is freed.
"""

from __future__ import annotations

import ctypes
import gc
from _weakref import ReferenceType, getweakrefcount, getweakrefs
from itertools import compress, filterfalse
from typing import Any

from .._runtime import capi, heap, stdlib
from .._runtime.capi import addresses
from .._runtime.cpython import WORD
from .._runtime.work import TimeLimit
from .kinds import CLASS_DICT, HOLDS_MEMORY, Kind, Kinds, Role, bases_of, module_of

# The C classes of these modules only free memory. Any other, such as Tk's or sqlite's, may do anything.
_PLAIN_MODULES = frozenset(
    "builtins collections _collections functools itertools operator types weakref _thread re datetime numpy torch".split()
)
_REFERENCE = id(ReferenceType)
_HEAP_TYPE = 1 << 9
# A class has its size, its name and two more sizes before the C function that frees an instance.
_DEALLOC_OFFSET = object.__basicsize__ + 4 * WORD
_callback_of = vars(ReferenceType)["__callback__"].__get__
_flags_of = vars(type)["__flags__"].__get__


def _dealloc(cls: type) -> int:
    return ctypes.c_size_t.from_address(id(cls) + _DEALLOC_OFFSET).value


class Finalisers:
    def __init__(self, kinds: Kinds) -> None:
        self._kinds = kinds
        self._of_python_classes = _dealloc(Finalisers)
        self._by_kind: dict[int, bool] = {}
        self._guarded: dict[int, Any] = {}

    def has_one(self, item: object) -> bool:
        """Whether freeing it could run code: its class's, or the callback of a weak reference."""
        return self._class_has_one(self._kinds.of(item)) or any(map(_has_callback, getweakrefs(item)))

    def _class_has_one(self, kind: Kind) -> bool:
        if id(kind) not in self._by_kind:
            methods = (CLASS_DICT(base).get("__del__") for base in bases_of(kind.cls))
            method = next(filter(None, methods), None)
            if kind.role in (*HOLDS_MEMORY, Role.SAVED):
                # A framework's own way of freeing an array is safe on any thread.
                found = method is not None and getattr(method, "__module__", None) != "torch"
            else:
                found = method is not None or not all(map(self._is_plain, bases_of(kind.cls)))
            self._by_kind[id(kind)] = found
        return self._by_kind[id(kind)]

    def _is_plain(self, cls: type) -> bool:
        # An extension's class that names no module claims to be built in, but is made at run time.
        is_nameless = module_of(cls) == "builtins" and bool(_flags_of(cls) & _HEAP_TYPE)
        is_known = module_of(cls) in _PLAIN_MODULES and not is_nameless
        return is_known or _dealloc(cls) == self._of_python_classes

    def guard_all(self, limit: TimeLimit) -> None:
        """Takes hold of every object that has one, since C++ and NumPy can own one without showing it."""
        heap.visit(self._guard_with_weak_targets, limit)
        self._only_guarded()  # Nothing has been dropped yet, so these were our own.

    def _guard_with_weak_targets(self, objects: list[Any]) -> None:
        """The target of a weak reference that has a callback may be one that the collector does not track."""
        references = filter(_has_callback, self._guard(objects))
        self._guard(list(map(ReferenceType.__call__, references)))

    def _guard_untracked_parts(self, objects: list[Any]) -> None:
        self._guard(list(filterfalse(stdlib.gc.is_tracked, stdlib.gc.get_referents(*objects))))

    def _guard(self, objects: list[Any]) -> list[Any]:
        """Returns the weak references among them."""
        chosen, references = list(filter(self.has_one, compress(objects, map(getweakrefcount, objects)))), []
        for kind, alike in self._kinds.groups(objects):
            chosen += alike if self._class_has_one(kind) else ()
            references += alike if _REFERENCE in kind.bases else []
        self._guarded.update(zip(addresses(chosen), chosen))
        return references

    def release(self, objects: list[Any], limit: TimeLimit) -> list[Any]:
        """Empties the list, and returns what has a finaliser and is now ours alone.

        The collector does not list every object of a C class. So this frees one object at a time, and takes hold
        of that one's parts first, so that each is looked at before it goes.
        """
        aside: list[Any] = []
        probe: list[Any] = [[]]
        only_ours = stdlib.sys.getrefcount(probe[-1])
        while objects and limit.left() > 0:
            # Or a free-threaded Python would free it later, when its parts are no longer guarded.
            capi.disown(objects[-1], whoever_made_it=True)
            if stdlib.sys.getrefcount(objects[-1]) > only_ours:
                objects.pop()
            elif self.has_one(objects[-1]):
                aside.append(objects.pop())
            else:
                objects[-1:] = stdlib.gc.get_referents(objects[-1])
        aside += objects
        objects.clear()
        return aside + self._only_guarded()

    def collect(self, limit: TimeLimit) -> None:
        """Collects the garbage that has no finaliser. The rest stays garbage, for the job to collect."""
        heap.visit(self._guard_untracked_parts, limit)
        callbacks = gc.callbacks[:]
        gc.callbacks.clear()
        try:
            stdlib.gc.collect()
        finally:
            gc.callbacks[:] = callbacks
            if garbage := self._only_guarded():
                garbage.append(garbage)

    def _only_guarded(self) -> list[Any]:
        """Takes out those that nothing else holds. Letting go of the others frees nothing."""
        self._guarded[0] = []
        *counts, only_ours = map(stdlib.sys.getrefcount, self._guarded.values())
        del self._guarded[0]
        alone = list(compress(self._guarded, map(only_ours.__eq__, counts)))
        return list(map(self._guarded.pop, alone))


def _has_callback(reference: Any) -> bool:
    if issubclass(type(reference), ReferenceType):
        return _callback_of(reference) is not None
    return bool(stdlib.gc.get_referents(reference))  # A proxy refers to nothing else.
