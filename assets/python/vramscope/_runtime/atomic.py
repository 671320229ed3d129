"""Reads objects of a running job without keeping them alive.

Between two of our bytecodes the job may run, and drop an object that we still refer to. It would then be freed
late, and on our thread. Within one C call no other thread gets the interpreter's lock. So a read is built from
C callables and iterators, and the same call that takes the references lets go of them.

Such a read must raise no audit event either, as `id()`, `frame.f_code` and calls through `ctypes` do. A hook that is
written in Python would let other threads run, and most jobs have one, since `filelock` adds it.
"""

from __future__ import annotations

import re
from codecs import unicode_escape_decode
from functools import partial
from itertools import chain, repeat, starmap
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, Callable, Iterator, NamedTuple

from .stdlib import sys

_CALL = methodcaller("__call__")
# Unlike its code, a frame's `repr` can be had without an audit event.
_FRAME = re.compile(r"""<frame at \w+, file ['"](.*)['"], line (-?\d+), code (.*)>""", re.DOTALL)
# It is derived from the address alone, so it tells living objects apart as `id` does, but with no audit event.
identity = object.__hash__


class Line(NamedTuple):
    """Where a frame is, as plain data."""

    file: str
    line: int
    function: str
    module: str = ""


def in_one_call(*steps: Callable[[], Any]) -> list[Any]:
    """What each step returns. The steps must be written in C, and must not release the interpreter's lock."""
    return list(map(_CALL, steps))


def lazily(function: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    """Yields the result of one call, which is made only when it is asked for."""
    return starmap(function, [arguments])


def repeatedly(function: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    """The same, with a new call for each item."""
    return starmap(function, repeat(arguments))


def threads() -> list[int]:
    """The identity of each thread that is running Python."""
    return list(chain.from_iterable(lazily(sys._current_frames)))


def top_frame(ident: int) -> Iterator[FrameType]:
    """Yields a thread's innermost frame, unless it has none. No other thread's frame outlasts that step."""
    return filter(None, map(methodcaller("get", ident), lazily(sys._current_frames)))


def stack_of(ident: int, innermost_only: bool = False) -> list[Line]:
    """Innermost first. With no interpreter's lock, only the innermost frame of a running thread may be read."""
    frames: list[FrameType] = []
    # The list grows as it is read, until a frame has no caller.
    callers = () if innermost_only else filter(None, map(attrgetter("f_back"), frames))
    modules = map(dict.get, map(attrgetter("f_globals"), frames), repeat("__name__"))
    _, found, _ = in_one_call(
        partial(list, map(frames.append, chain(top_frame(ident), callers))),
        partial(list, zip(map(repr, frames), modules)),
        frames.clear,
    )
    return [_line(text, module if type(module) is str else "") for text, module in found]


def _line(described_frame: str, module: str) -> Line:
    parts = _FRAME.fullmatch(described_frame)
    if parts is None:
        return Line("", 0, "", module)
    file = unicode_escape_decode(parts[1].encode("latin-1", "backslashreplace"))[0]
    return Line(file, max(int(parts[2]), 0), parts[3], module)
