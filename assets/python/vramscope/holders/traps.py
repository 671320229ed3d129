"""Makes a job's threads wait between two bytecodes, where none is half-way through changing a tensor.

The main thread gets a pending call. Other threads get a `sys.monitoring` event, or before Python 3.12 a
trace function. What they run is built of C callables alone, so no Python frame appears in the job: there
is nothing for a profiler to list, for `torch.compile` to trace, or for Ctrl-C to be lost in.

`standstill` decides when every thread is either waiting here or asleep.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from ctypes import c_int, c_void_p, py_object
from functools import partial
from itertools import chain, compress, repeat, starmap, takewhile, tee
from operator import attrgetter, itemgetter
from types import CodeType, FrameType
from typing import Any, Iterator

from ..agent import capi
from ..agent.stdlib import posix, thread, time
from . import frames

# Whatever becomes of us, a thread goes on after this long.
_LONGEST_WAIT_SECONDS = 30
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
    arrive = map(set.add, map(_gate.__getitem__, repeat(0)), starmap(thread.get_ident, repeat(())))
    return zip(arrive, starmap(_libc.pthread_rwlock_timedrdlock, map(_gate.__getitem__, repeat(1))))


def _waits_when_tested(steps: Iterator[object]) -> object:
    """`PyObject_Not` of this takes a step and returns 0, so it serves as a pending call or a trace function."""
    trap = type("Trap", (), {"__bool__": staticmethod(partial(next, map(bool, steps)))})()
    capi.leak_reference(trap)
    return trap


_NOT = ctypes.cast(capi.api("PyObject_Not", c_int), c_void_p).value or 0
_add_pending_call = capi.api("Py_AddPendingCall", c_int, c_void_p, py_object)
_for_main = _waits_when_tested(zip(starmap(_is_pending.clear, repeat(())), _waiting()))
_for_tracing = _waits_when_tested(_waiting())
# Looking up `__call__` takes a step. The event's arguments then go to `"".format`, which ignores them.
_for_monitoring = type(
    "Trap", (), {"__call__": property(partial(next, map(itemgetter(1), zip(_waiting(), repeat("".format)))))}
)()
posix.register_at_fork(after_in_child=partial(_gate.__setitem__, 1, _NO_GATE))


class Gate:
    """Closed from its creation until `open`, which must be called on the same thread."""

    def __init__(self) -> None:
        self.arrived: set[int] = set()
        self._lock = _Lock()
        self._undo = contextlib.ExitStack()
        self._tool: int | None = None
        self._armed: set[int] = set()
        _close(self._lock)
        _gate[:] = self.arrived, (self._lock, _Time(int(time.time()) + _LONGEST_WAIT_SECONDS, 0))

    def stop_main(self) -> None:
        if not _is_pending:
            # Noted first, since the main thread may run the call, and clear this, before our next line.
            _is_pending.append(True)
            if _add_pending_call(_NOT, _for_main) != 0:
                _is_pending.clear()

    def stop_others(self, tops: list[FrameType]) -> None:
        """Stops the threads whose innermost frames these are. It may be called again as they move."""
        if sys.version_info >= (3, 12):
            self._monitor([frame.f_code for top in tops for frame in frames.outwards(top)])
        elif sys.version_info >= (3, 9):
            self._trace(tops)

    def open(self) -> None:
        try:
            self._undo.close()
        finally:
            _gate[:] = set(), _NO_GATE
            _open(self._lock)

    def _monitor(self, codes: list[CodeType]) -> None:
        monitoring: Any = vars(sys)["monitoring"]
        events = monitoring.events
        if self._tool is None:
            self._tool = next((tool for tool in _FREE_TOOLS if monitoring.get_tool(tool) is None), None)
            if self._tool is None:
                return
            monitoring.use_tool_id(self._tool, "vramscope")
            self._undo.callback(monitoring.free_tool_id, self._tool)
            for event in (events.PY_START, events.PY_RESUME, events.INSTRUCTION):
                monitoring.register_callback(self._tool, event, _for_monitoring)
                self._undo.callback(monitoring.register_callback, self._tool, event, None)
            # A thread that wakes inside an event loop written in C goes on in code that is on no stack yet.
            monitoring.set_events(self._tool, events.PY_START | events.PY_RESUME)
            self._undo.callback(monitoring.set_events, self._tool, 0)
        for code in codes:
            if id(code) not in self._armed:
                self._armed.add(id(code))
                monitoring.set_local_events(self._tool, code, events.INSTRUCTION)
                self._undo.callback(monitoring.set_local_events, self._tool, code, 0)

    def _trace(self, tops: list[FrameType]) -> None:
        """A thread that a debugger or coverage is tracing keeps its function, and is not stopped."""
        if not self._armed:
            self._armed.add(0)
            self._undo.callback(_swap_trace, _NOT, None, None)
        _swap_trace(0, _NOT, id(_for_tracing))
        for top in tops:
            # Otherwise a thread that wakes would finish its line first.
            if not top.f_trace_opcodes:
                top.f_trace_opcodes = True
                self._undo.callback(setattr, top, "f_trace_opcodes", False)


_this_state = capi.api("PyThreadState_Get", c_void_p)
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

    It is all done by iterators inside one C call, so that no thread can end and free its state meanwhile.
    """
    offset, pointer = _trace_word() * ctypes.sizeof(c_void_p), ctypes.c_size_t.from_address
    states: list[int] = []
    linked = chain(starmap(_first_state, [(_interpreter(),)]), map(_next_state, states))
    others = filter(_this_state().__ne__, states)
    candidates, tested = tee(others)
    functions = map(attrgetter("value"), map(pointer, map(offset.__add__, tested)))
    chosen = compress(candidates, map(old.__eq__, functions))
    listing = map(states.append, takewhile(bool, linked))
    list(chain(listing, map(_set_trace(), chosen, repeat(new), repeat(argument))))
