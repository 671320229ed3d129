"""Reads the job's stacks, and a frame's local variables without changing the frame.

A frame that we hold when its function returns keeps all its variables, so this is only for a `pause`,
or while we keep the GIL.

Where reading `f_locals` would change the frame, or overwrite a debugger's changes, the variables are read from
the frame's own array.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from itertools import compress
from types import FrameType
from typing import Iterator

from . import capi, cpython, stdlib
from .capi import addresses
from .files import OUR_FILES
from .heap import with_subclasses

_CO_OPTIMIZED = 1


def of_other_threads() -> dict[int, FrameType]:
    """The innermost frame of every thread but this one."""
    tops = stdlib.sys._current_frames()
    del tops[stdlib.thread.get_ident()]
    for top in tops.values():
        capi.disown(top)
    return tops


def of_job() -> list[list[FrameType]]:
    """Each thread's and each suspended greenlet's frames but for ours, the outermost first.

    This function's own frame is never asked for. One that refers to itself would be garbage, and would keep
    its callers' variables alive until the next collection.
    """
    tops = [*of_other_threads().values(), stdlib.sys._getframe(1), *_of_greenlets()]
    stacks = (list(outwards(top))[::-1] for top in tops)
    return [[each for each in stack if not each.f_code.co_filename.startswith(OUR_FILES)] for stack in stacks]


def _of_greenlets() -> list[FrameType]:
    """Nothing lists them, and the collector cannot see a suspended one's variables."""
    base = getattr(sys.modules.get("greenlet._greenlet"), "greenlet", None)
    if base is None:
        return []
    family = with_subclasses(base)
    objects = stdlib.gc.get_objects()
    try:
        found = compress(objects, map(set(map(id, family)).__contains__, addresses(map(type, objects))))
        return list(filter(None, map(vars(base)["gr_frame"].__get__, found)))
    finally:
        objects.clear()  # Our own frames are among them, and the cycle would keep them all.


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame, and then its callers."""
    while frame is not None:
        capi.disown(frame)
        yield frame
        frame = frame.f_back


def variables(frame: FrameType) -> list[tuple[str, object]]:
    """Those of a function. A module's are its globals. A closed-over variable may come as its cell."""
    capi.disown(frame)
    if not frame.f_code.co_flags & _CO_OPTIMIZED:
        return []
    if cpython.F_LOCALS_IS_A_VIEW:
        return list(frame.f_locals.items())
    if not _layout_is_known():
        return []
    slots, first = cpython.variable_slots(frame, ctypes.py_object)
    found = []
    for place, name in enumerate(cpython.variable_names(frame.f_code), first):
        try:
            found.append((name, slots[place]))
        except ValueError:
            pass  # Unbound.
    return found


@functools.lru_cache(maxsize=None)
def _layout_is_known() -> bool:
    def probe(one: object, two: object) -> bool:
        slots, first = cpython.variable_slots(stdlib.sys._getframe(), ctypes.c_size_t)
        return bool((slots[first], slots[first + 1]) == (id(one), id(two)))

    return sys.implementation.name == "cpython" and probe(object(), object())
