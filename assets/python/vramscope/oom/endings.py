"""Notices that a job, or a notebook's cell, has ended by running out of memory, and prints the summary.

The job's `sys.excepthook` is left alone: Python stores an uncaught exception in `sys.last_value`, which is
read once the traceback has been printed. Nothing here is set up until the job's first error, and from then
on `sys.exit` and `os._exit` are followed too, since launchers catch the error and exit in the job's stead.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, Callable, NamedTuple

from ..agent import capi, stdlib
from . import stacks

# PyTorch's own allocator, its cudaMallocAsync backend, the CUDA runtime, and CuPy.
_OPENINGS = (
    "CUDA out of memory",
    "Allocation on device",
    "CUDA error: out of memory",
    "Out of memory allocating",
)
_MOST_CAUSES = 16
_QUIET = b"VRAMSCOPE_OOM_SUMMARY"


class Ending(NamedTuple):
    # `None` where a launcher has dropped it already.
    error: BaseException | None
    is_fatal: bool


def message_of(error: BaseException) -> str:
    # Not `str(error)`, which could run the job's code. CuPy's is the one class that keeps its text elsewhere.
    words = vars(BaseException)["args"].__get__(error)
    if type(error).__module__ == "cupy.cuda.memory":
        return str(error)
    return words[0] if words and type(words[0]) is str else ""


def _out_of_memory(error: object) -> BaseException | None:
    """The out-of-memory error that this exception is, or was raised because of."""
    for _ in range(_MOST_CAUSES):
        if not isinstance(error, BaseException) or isinstance(error, KeyboardInterrupt):
            break
        if message_of(error).startswith(_OPENINGS):
            return error
        error = error.__cause__ or error.__context__
    return None


def _shell() -> Any:
    """IPython's, if this is a notebook's kernel or its terminal."""
    return getattr(vars(sys.modules["builtins"]).get("get_ipython"), "__self__", None)


class Endings:
    """`conclude` completes the report, and returns its summary. `is_stalled` says whether nothing has been
    allocated since the last error."""

    def __init__(self, conclude: Callable[[Ending], str], is_stalled: Callable[[], bool]) -> None:
        self._conclude, self._is_stalled = conclude, is_stalled
        self._pid = stdlib.posix.getpid()
        self._is_following = self._is_over = False

    def follow(self) -> None:
        if self._is_following:
            return
        self._is_following = True
        shell = _shell()
        if shell is not None:
            shell.events.callbacks["post_run_cell"].append(self._after_cell)
            return
        # These run before Python waits for the job's other threads, which may never end. 3.8 has no such list.
        getattr(sys.modules.get("threading"), "_threading_atexits", []).append(self.at_exit)
        for builtin, original in ((sys.exit, stdlib.sys.exit), (os._exit, stdlib.posix._exit)):
            with contextlib.suppress(TypeError):  # The job has put a function of its own there.
                capi.redirect(builtin, self._following(original))

    def at_exit(self) -> None:
        # At a prompt, an uncaught exception ends nothing.
        if _shell() is None and not hasattr(sys, "ps1"):
            with contextlib.suppress(Exception):
                error = _out_of_memory(getattr(sys, "last_value", None))
                if error is not None:
                    self._end(Ending(error, is_fatal=True), prints=True)

    def _following(self, original: Callable[..., object]) -> Callable[..., object]:
        def exit(*arguments: Any, **keywords: Any) -> None:
            try:
                if [*arguments, *keywords.values()] not in ([], [None], [0]):
                    self._at_failing_exit(stdlib.sys._getframe(1).f_code.co_filename)
            except Exception:
                pass
            original(*arguments, **keywords)

        return exit

    def _at_failing_exit(self, caller: str) -> None:
        if self._pid != stdlib.posix.getpid():
            return  # A fork has no agent, and cannot ask CUDA anything.
        self.at_exit()  # The job's own `sys.excepthook` may be the caller.
        error = _out_of_memory(stdlib.sys.exc_info()[1])
        # A worker's bootstrap prints the traceback, drops the error, and only then exits.
        is_failed_worker = "/multiprocessing/" in caller and self._is_stalled()
        if error is not None or is_failed_worker:
            # A handler of the job's own has the last word on what is printed.
            self._end(Ending(error, is_fatal=True), prints=stacks.is_library(caller))

    def _after_cell(self, result: object = None) -> None:
        with contextlib.suppress(Exception):
            error = _out_of_memory(getattr(result, "error_in_exec", None))
            if error is not None:
                self._end(Ending(error, is_fatal=False), prints=True)

    def _end(self, ending: Ending, prints: bool) -> None:
        if self._is_over or self._pid != stdlib.posix.getpid():
            return
        self._is_over = ending.is_fatal
        summary = self._conclude(ending)
        if summary and prints and stdlib.environ.get(_QUIET) != b"0":
            # In one write, so that ranks which share a log do not mix their lines.
            encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
            sys.stderr.write(summary.encode(encoding, "replace").decode(encoding))
            sys.stderr.flush()
