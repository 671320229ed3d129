"""Private copies of the standard library's C functions, which are all that the agent may call of them.

Jobs replace `time.time`, `os.read` or `_thread.start_new_thread` with mocks and green versions, both
before and after the agent starts. Importing the names early would not do: it may be too late already,
and freezegun also replaces every module's references to the originals.
"""

import _signal  # type: ignore[import-not-found]
import _struct as struct
import _thread as thread
import atexit
import fcntl
import gc
import posix
import sys
import time
import zlib
from posix import environ
from types import SimpleNamespace
from typing import TYPE_CHECKING

from .capi import functions_of

__all__ = ["atexit", "environ", "fcntl", "gc", "posix", "signal", "struct", "sys", "thread", "time", "zlib"]

signal = SimpleNamespace(**functions_of(_signal))
if not TYPE_CHECKING:
    atexit, fcntl, gc, posix, struct, sys, thread, time, zlib = (
        SimpleNamespace(**functions_of(module))
        for module in (atexit, fcntl, gc, posix, struct, sys, thread, time, zlib)
    )
