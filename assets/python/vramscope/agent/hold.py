"""Runs a function of empty-cache's while none of the job's other threads runs Python."""

from __future__ import annotations

import sys
from os import O_CLOEXEC, O_RDONLY
from typing import Callable, TypeVar

from ..frameworks.adapter import RefusedError
from ..holders import standstill
from . import atomic, main_thread
from .pacer import TimeLimit
from .stdlib import posix, thread, time

_Result = TypeVar("_Result")

# How long the main thread gets to stop, and how often that is checked.
_GATHER_SECONDS, _POLL_SECONDS = 0.025, 0.001
_CANNOT_HOLD = (
    "its threads cannot be held on Python 3.8, without the GIL, or under a debugger; call torch.cuda.empty_cache() "
    "or CuPy's free_all_blocks() in the job itself"
)


def is_agent(ident: int) -> bool:
    return ident in standstill.harmless_threads


def run(work: Callable[[], _Result]) -> list[_Result]:
    """One try. Returns the result, which must be built-in data, or nothing if a thread would not stop just now."""
    others = _other_threads()
    if not others:
        return [work()]
    main = getattr(sys.modules.get("threading"), "_main_thread", None)
    if main is not None and others == [main.ident]:
        return _with_main_held(work, others)
    return _with_all_held(work)


def _other_threads() -> list[int]:
    return [ident for ident in atomic.threads() if ident != thread.get_ident() and not is_agent(ident)]


def _with_main_held(work: Callable[[], _Result], main: list[int]) -> list[_Result]:
    """This needs no traps, and so works on every Python."""
    deadline = time.monotonic() + _GATHER_SECONDS
    with main_thread.held():
        while time.monotonic() < deadline:
            # Meanwhile it has the interpreter, and so is not merely waiting for that.
            time.sleep(_POLL_SECONDS)
            if _main_thread_sleeps():
                return [work()] if _other_threads() == main else []
    return []


def _main_thread_sleeps() -> bool:
    stat = posix.open("/proc/self/stat", O_RDONLY | O_CLOEXEC)
    try:
        return posix.read(stat, 4096).rpartition(b")")[2].split()[0] == b"S"
    finally:
        posix.close(stat)


def _with_all_held(work: Callable[[], _Result]) -> list[_Result]:
    has_begun = False

    def while_still(still: standstill.Standstill) -> list[_Result]:
        nonlocal has_begun
        has_begun = True
        if not still.is_all_trapped:
            raise RefusedError(_CANNOT_HOLD)
        return [work()]

    if sys.version_info < (3, 9) or not atomic.has_gil():
        raise RefusedError(_CANNOT_HOLD)
    try:
        return standstill.run(while_still, TimeLimit(0), time.sleep)[0]
    except RefusedError:
        if has_begun:
            raise
        return []
