"""Reads the job's stacks, and a frame's local variables without changing the frame.

A frame that we hold when its function returns keeps all its variables, so this is only for a `standstill`,
or while we keep the GIL.

Before Python 3.13, `f_locals` stores a snapshot in the frame, which keeps a deleted variable alive
and can overwrite a debugger's changes. There the variables are read from the frame's own array,
whose place is fixed in each of those releases.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from itertools import compress
from types import CodeType, FrameType
from typing import Any, Iterator

from ..agent import capi, stdlib
from ..frameworks.instances import with_subclasses
from .kinds import addresses

OUR_FILES = __file__.rpartition("/holders/")[0] + "/"
_CO_OPTIMIZED = 1
_WORD = ctypes.sizeof(ctypes.c_void_p)
# In 3.11 and 3.12, the words of an `_PyInterpreterFrame` that come before its variables.
_FRAME_HEADER_WORDS = 9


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
    return [
        [frame for frame in outwards(top) if not frame.f_code.co_filename.startswith(OUR_FILES)][::-1]
        for top in tops
    ]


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
    if sys.version_info >= (3, 13):
        return list(frame.f_locals.items())
    if not _layout_is_known():
        return []
    slots, first = _slots(frame, ctypes.py_object)
    found = []
    for place, name in enumerate(_names(frame.f_code), first):
        try:
            found.append((name, slots[place]))
        except ValueError:
            pass  # Unbound.
    return found


def _slots(frame: FrameType, kind: Any) -> tuple[Any, int]:
    """A pointer, and the index under it of the first variable.

    Indexing follows the pointer and takes a reference in one step, under the interpreter's lock, so
    it is safe even if the function returns and its variables move in the meantime.
    """
    if sys.version_info >= (3, 11):
        # The frame object's second field points at the interpreter's frame.
        field = id(frame) + object.__basicsize__ + _WORD
        return ctypes.POINTER(kind).from_address(field), _FRAME_HEADER_WORDS
    # The variables begin in the frame object's last word.
    return ctypes.cast(id(frame), ctypes.POINTER(kind)), FrameType.__basicsize__ // _WORD - 1


def _names(code: CodeType) -> tuple[str, ...]:
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):
        cells = tuple(name for name in cells if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars


@functools.lru_cache(maxsize=None)
def _layout_is_known() -> bool:
    def probe(one: object, two: object) -> bool:
        slots, first = _slots(stdlib.sys._getframe(), ctypes.c_size_t)
        return bool((slots[first], slots[first + 1]) == (id(one), id(two)))

    return sys.implementation.name == "cpython" and probe(object(), object())
