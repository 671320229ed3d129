"""Runs a function on the job's main thread, between two of its bytecodes, as a signal handler would run.

There the thread is inside no operation of a framework. It may be in the middle of a graph capture, and other
threads go on, so callers check for both. A main thread that is blocked runs no bytecode and serves nothing.
The function must not switch `collector`'s mode. A profiler on the main thread sees it.
"""

from __future__ import annotations

import contextlib
import sys
from functools import partial
from operator import not_
from types import MethodType
from typing import Any, Callable, Iterator, TypeVar

from . import capi, log
from .atomic import repeatedly
from .stdlib import posix, signal, thread, time
from .work import RefusedError, Rest

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.001
# However the agent fails, the job goes on after this long.
_LONGEST_HOLD_SECONDS = 30


class NotServedError(Exception):
    """The main thread ran no bytecode in time. The function has not run, and never will."""


class _Call:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.pid = posix.getpid()
        # Taken by the main thread to run the call, or by the agent to withdraw it.
        self.claim = thread.allocate_lock()
        self.result: Any = None
        self.error: Exception | None = RefusedError("a signal interrupted the job meanwhile; try again")
        self.is_over = False


_calls: list[_Call] = []
# Not empty while the interpreter's queue holds our entry. That queue is short, and the job's as well.
_queued: list[bool] = []
# The main thread's identity, while it serves a call.
_serving: list[int] = []


def run(function: Callable[[], _Result], seconds: float, rest: Rest) -> _Result:
    """Return what `function` returns, or raise what it raises. It must begin within `seconds`."""
    deadline = time.monotonic() + seconds
    with _submitted(function) as call:
        while not call.is_over:
            if time.monotonic() > deadline and call.claim.acquire(False):
                raise NotServedError
            rest(_POLL_SECONDS)
    if call.error:
        raise call.error
    result: _Result = call.result
    return result


def is_current() -> bool:
    """Whether this code is being run for `run`."""
    return _serving == [thread.get_ident()]


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Should a blocked main thread wake meanwhile, it waits before its next bytecode. Signals still reach it."""
    lock = thread.allocate_lock()
    with lock, _submitted(partial(lock.acquire, timeout=_LONGEST_HOLD_SECONDS)):
        yield


@contextlib.contextmanager
def _submitted(function: Callable[[], Any]) -> Iterator[_Call]:
    call = _Call(function)
    _calls.append(call)
    try:
        if not _queued:
            _queued.append(True)
            if capi.add_pending_call(_IS_TRUE, _entry) != 0:
                _queued.clear()
                raise RefusedError("its main thread has too many calls waiting; try again")
        yield call
    finally:
        call.claim.acquire(False)
        _calls.remove(call)


def _serve() -> None:
    for call in _calls[:]:
        handlers: list[object] = []
        try:
            # A fork inherits the queue, and no agent to answer to.
            if call.pid == posix.getpid() and call.claim.acquire(False):
                _serving[:] = [thread.get_ident()]
                handlers += map(signal.getsignal, signal.valid_signals())
                call.result, call.error = _uncompiled(call.function), None
        except Exception as error:
            if not handlers or _was_raised_by(handlers, error):
                raise
            # The traceback would keep the job's frames, and so its tensors, alive.
            log.drop_traceback(error)
            call.error = error
        finally:
            call.is_over = True
            _serving.clear()


def _uncompiled(function: Callable[[], _Result]) -> _Result:
    """Inside a function under `torch.compile`, every new frame is offered to the compiler."""
    hook = getattr(sys.modules.get("torch._C._dynamo.eval_frame"), "set_eval_frame", None)
    if hook is None:
        return function()
    compiler = hook(None)
    try:
        return function()
    finally:
        hook(compiler)


def _was_raised_by(handlers: list[object], error: Exception) -> bool:
    """Python runs the job's signal handlers in our frames too, and what they raise is meant for the job."""
    codes = [_code_of(handler) for handler in handlers if callable(handler)]
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code not in codes:
        entry = entry.tb_next
    return entry is not None


def _code_of(handler: Any) -> object:
    while isinstance(handler, (partial, MethodType)):
        handler = handler.func if isinstance(handler, partial) else handler.__func__
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


# A ctypes callback would print and swallow a KeyboardInterrupt. `PyObject_IsTrue` has the signature of a
# pending call, and passes an exception on to the job. Its steps are iterators, so that none can be cut short.
_steps = zip(repeatedly(_queued.clear), repeatedly(_serve))
_entry = type("_Entry", (), {"__bool__": staticmethod(map(not_, _steps).__next__)})()
capi.leak_reference(_entry)
_IS_TRUE = capi.address_of("PyObject_IsTrue")
