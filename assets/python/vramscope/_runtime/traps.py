"""Makes a job's threads wait between two bytecodes, where none is half-way through changing a tensor.

The main thread gets a pending call. Other threads get a `sys.monitoring` event, or before Python 3.12 a
trace function. What they run is built of C callables alone, so no Python frame appears in the job: there
is nothing for a profiler to list, for `torch.compile` to trace, or for Ctrl-C to be lost in.

`pause` decides when every thread is either waiting here or asleep.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from ctypes import c_int, c_void_p
from functools import partial
from itertools import repeat, starmap
from operator import itemgetter
from types import CodeType, FrameType
from typing import Any, Iterator

from . import capi, cpython, gil
from .atomic import repeatedly
from .stdlib import posix, thread, time

# Whatever becomes of us, a thread goes on after this long.
_LONGEST_WAIT_SECONDS = 6
# The tool numbers that `sys.monitoring` has not set aside for debuggers, coverage and profilers.
_FREE_TOOLS = (4, 3)

_libc = ctypes.CDLL(None)
# These two never block, so they need not let go of the interpreter's lock.
_close, _open = ctypes.PyDLL(None).pthread_rwlock_wrlock, ctypes.PyDLL(None).pthread_rwlock_unlock
_Lock, _Time = ctypes.c_uint64 * 16, ctypes.c_long * 2
_NO_GATE = (_Lock(), _Time())
# The threads that have arrived at the present gate, and its lock with the time at which they stop waiting.
_gate: list[Any] = [set(), _NO_GATE]
# The interpreter's queue is short, so a main thread that never wakes is sent only one call.
_is_pending: list[bool] = []


def _waiting() -> Iterator[tuple[object, ...]]:
    """Each step announces the thread that takes it, and waits at the gate. A signal does not end the wait."""
    arrive = map(set.add, map(_gate.__getitem__, repeat(0)), repeatedly(thread.get_ident))
    return zip(arrive, starmap(_libc.pthread_rwlock_timedrdlock, map(_gate.__getitem__, repeat(1))))


def _waits_when_tested(steps: Iterator[object]) -> object:
    """`PyObject_Not` of this takes a step and returns 0, so it serves as a pending call or a trace function."""
    trap = type("Trap", (), {"__bool__": staticmethod(partial(next, map(bool, steps)))})()
    capi.leak_reference(trap)
    return trap


_NOT = capi.address_of("PyObject_Not")
_for_main = _waits_when_tested(zip(repeatedly(_is_pending.clear), _waiting()))
_for_tracing = _waits_when_tested(_waiting())
# Looking up `__call__` takes a step. The event's arguments then go to `"".format`, which ignores them.
_next_format = partial(next, map(itemgetter(1), zip(_waiting(), repeat("".format))))
_for_monitoring = type("Trap", (), {"__call__": property(_next_format)})()
# The gate that is closed, if one is.
_closed: list[Gate] = []


def _remove_traps_in_child() -> None:
    """A thread may fork before it reaches a trap. Nothing else would remove them there, and they slow every line."""
    while _closed:
        _closed.pop().remove_traps()
        if sys.gettrace() is _for_tracing:
            sys.settrace(None)


posix.register_at_fork(after_in_child=partial(_gate.__setitem__, 1, _NO_GATE))
posix.register_at_fork(after_in_child=_remove_traps_in_child)


class Gate:
    """Closed from its creation until `open`, which must be called on the same thread."""

    def __init__(self) -> None:
        self.arrived: set[int] = set()
        self._lock = _Lock()
        self._undo = contextlib.ExitStack()
        self._tool: int | None = None
        self._is_tracing = False
        self._stepping: list[FrameType] = []
        _close(self._lock)
        _closed.append(self)
        _gate[:] = self.arrived, (self._lock, _Time(int(time.time()) + _LONGEST_WAIT_SECONDS, 0))

    def stop_main(self) -> None:
        if not _is_pending:
            # Noted first, since the main thread may run the call, and clear this, before our next line.
            _is_pending.append(True)
            if capi.add_pending_call(_NOT, _for_main) != 0:
                _is_pending.clear()

    def stop_others(self) -> None:
        """Stops every other thread at its next line. The caller keeps the GIL."""
        if cpython.HAS_MONITORING:
            self._monitor()
        elif cpython.CAN_TRACE_OTHER_THREADS:
            self._trace()

    def stop_at_once(self, tops: list[FrameType]) -> bool:
        """Stops the sleeping threads with these innermost frames at the first bytecode after they wake.

        A pending call or a line's event comes a few bytecodes later. Returns whether that could be arranged.
        The caller keeps the GIL.
        """
        if not tops:
            return True
        if cpython.HAS_MONITORING:
            self._monitor()
            self._step([top.f_code for top in tops])
            return self._tool is not None
        if not cpython.CAN_TRACE_OTHER_THREADS:
            # Only the main thread can be stopped, and there a pending call is served before any call.
            return len(tops) <= len(_is_pending)
        self._trace()
        self._stepping = [top for top in tops if not top.f_trace_opcodes]
        for top in self._stepping:
            top.f_trace_opcodes = True
        return all(top.f_trace is None for top in tops)

    def forget_frames(self) -> None:
        """Undoes the part of `stop_at_once` that holds frames. Call it before any thread runs."""
        while self._stepping:
            self._stepping.pop().f_trace_opcodes = False

    def remove_traps(self) -> None:
        self._undo.close()

    def open(self) -> None:
        try:
            self.remove_traps()
        finally:
            _closed.clear()
            _gate[:] = set(), _NO_GATE
            _open(self._lock)

    def _monitor(self) -> None:
        monitoring: Any = vars(sys)["monitoring"]
        if self._tool is not None:
            return
        self._tool = next((tool for tool in _FREE_TOOLS if monitoring.get_tool(tool) is None), None)
        if self._tool is None:
            return
        monitoring.use_tool_id(self._tool, "vramscope")
        self._undo.callback(monitoring.free_tool_id, self._tool)
        events = monitoring.events
        # A loop may be all on one line, and an event loop written in C goes on in code that is on no stack yet.
        anywhere = (events.LINE, events.JUMP, events.PY_START, events.PY_RESUME)
        for event in (*anywhere, events.INSTRUCTION):
            monitoring.register_callback(self._tool, event, _for_monitoring)
            self._undo.callback(monitoring.register_callback, self._tool, event, None)
        monitoring.set_events(self._tool, sum(anywhere))
        self._undo.callback(monitoring.set_events, self._tool, 0)

    def _step(self, codes: list[CodeType]) -> None:
        monitoring: Any = vars(sys)["monitoring"]
        for code in codes if self._tool is not None else ():
            monitoring.set_local_events(self._tool, code, monitoring.events.INSTRUCTION)
            self._undo.callback(monitoring.set_local_events, self._tool, code, 0)

    def _trace(self) -> None:
        """A thread that a debugger or coverage is tracing keeps its function, and is not stopped."""
        if not self._is_tracing:
            self._is_tracing = True
            self._undo.callback(_stop_tracing)
        _swap_trace(0, _NOT, id(_for_tracing))


def _stop_tracing() -> None:
    with gil.kept():
        _swap_trace(_NOT, None, None)


_interpreter = capi.api("PyInterpreterState_Main", c_void_p)
_first_state = capi.api("PyInterpreterState_ThreadHead", c_void_p, c_void_p)
_next_state = capi.api("PyThreadState_Next", c_void_p, c_void_p)
# A `PyThreadState` has its trace function among its first words.
_StateHead = ctypes.c_size_t * 16


@functools.lru_cache(maxsize=None)
def _set_trace() -> Any:
    return capi.api("_PyEval_SetTrace", c_int, c_void_p, c_void_p, c_void_p)


@functools.lru_cache(maxsize=None)
def _trace_word() -> int:
    """Where a thread's state keeps its trace function, found on a spare state that no thread uses."""
    spare = capi.api("PyThreadState_New", c_void_p, c_void_p)(_interpreter())
    _set_trace()(spare, _NOT, None)
    word = list(_StateHead.from_address(spare)).index(_NOT)
    _set_trace()(spare, None, None)
    capi.api("PyThreadState_Clear", None, c_void_p)(spare)
    capi.api("PyThreadState_Delete", None, c_void_p)(spare)
    return word


def _swap_trace(old: int, new: int | None, argument: int | None) -> None:
    """Replaces one trace function in every other thread that has it.

    The caller keeps the GIL, so that no thread can end and free its state meanwhile.
    """
    word, state = _trace_word(), _first_state(_interpreter())
    while state:
        if state != capi.thread_state() and _StateHead.from_address(state)[word] == old:
            _set_trace()(state, new, argument)
        state = _next_state(state)
