"""How CPython's releases and builds differ, from 3.8 on. No other module of the package asks for the version."""

from __future__ import annotations

import ctypes
import sys
from types import CodeType, FrameType
from typing import Any

WORD = ctypes.sizeof(ctypes.c_void_p)

# Such a build may still run with the GIL, which `has_gil` tells.
IS_FREE_THREADED = "t" in sys.abiflags
# `sys.monitoring` exists. Its tools hear of every thread, except one that is inside a tool's callback.
HAS_MONITORING = sys.version_info >= (3, 12)
# One thread can set another's trace function. Before that, only the main thread can be stopped.
CAN_TRACE_OTHER_THREADS = sys.version_info >= (3, 9)
# Before this, reading `f_locals` stores a snapshot in the frame, which keeps a deleted variable alive.
F_LOCALS_IS_A_VIEW = sys.version_info >= (3, 13)
# A `multiprocessing` worker takes its exit status from the `args` of a `SystemExit`, and not from its `code`.
WORKER_READS_EXIT_ARGS = sys.version_info < (3, 9)

# In 3.11 and 3.12, the words of an `_PyInterpreterFrame` that come before its variables.
_FRAME_HEADER_WORDS = 9


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def variable_slots(frame: FrameType, kind: Any) -> tuple[Any, int]:
    """Up to 3.12: a pointer to `kind`, and the index under it of the frame's first variable.

    Indexing follows the pointer and takes a reference in one step, under the GIL, so it is safe even if the
    function returns and its variables move in the meantime.
    """
    if sys.version_info >= (3, 11):
        # The frame object's second field points at the interpreter's frame.
        field = id(frame) + object.__basicsize__ + WORD
        return ctypes.POINTER(kind).from_address(field), _FRAME_HEADER_WORDS
    # The variables begin in the frame object's last word.
    return ctypes.cast(id(frame), ctypes.POINTER(kind)), FrameType.__basicsize__ // WORD - 1


def variable_names(code: CodeType) -> tuple[str, ...]:
    """In the order of their slots."""
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):
        cells = tuple(name for name in cells if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars
