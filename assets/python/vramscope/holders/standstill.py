"""Runs a function while none of the job's threads does. Only such a function may touch the job's objects.

There are two reasons. An object that we hold when the job drops it would outlive its `del`, and then be
finalised on our thread. And PyTorch releases the GIL in the middle of changing a tensor's C++ fields, so
reading `p.grad` during `p.grad = None` crashes the job.

Every thread must be waiting in one of the `traps`, or be asleep in the kernel and have used no processor time
while the GIL was free. From then on we keep the GIL, so a thread that wakes cannot run. The function's result
is copied as plain data and its errors lose their tracebacks, so nothing of the job's comes out with them.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
import sys
from ctypes import c_void_p
from os import O_RDONLY
from types import FrameType
from typing import Any, Callable, ContextManager, Iterator, TypeVar

from .. import log
from ..agent import atomic, capi, gil
from ..agent.pacer import Rest, TimeLimit
from ..agent.stdlib import posix, thread, time
from ..frameworks.adapter import RefusedError
from . import frames
from .traps import Gate

_Result = TypeVar("_Result")

# How long some threads are kept waiting for the others, before all are let go for another try.
_GATHER_SECONDS = 0.025
# How long a thread must sleep, with the GIL free, to count as asleep.
_QUIET_SECONDS = 0.002
# Longer than any standstill.
_LONGEST_SECONDS = 5.0
_MOST_HANDOVERS = 32
_AUTOGRAD_THREAD = b"pt_autograd"

_to_bytes, _from_bytes = marshal.dumps, marshal.loads
# There is one set of traps, so only one standstill at a time.
_turn = thread.allocate_lock()
posix.register_at_fork(after_in_child=lambda: _turn.release() if _turn.locked() else None)
# The agent's own thread, which touches no tensors.
harmless_threads: set[int] = set()
# The kernel's numbers of the threads that are `held`.
_held_tasks: set[int] = set()


def task_of(ident: int) -> int:
    """The kernel's number for a thread, which must not have ended."""
    return ~(time.pthread_getcpuclockid(ident) >> 3)


@contextlib.contextmanager
def held(ident: int) -> Iterator[None]:
    """For as long as the caller keeps that thread waiting, as inside a failed allocation, it counts as stopped."""
    task = task_of(ident)
    harmless_threads.add(ident)
    _held_tasks.add(task)
    try:
        yield
    finally:
        harmless_threads.discard(ident)
        _held_tasks.discard(task)


def run(work: Callable[[Standstill], _Result], patience: TimeLimit, rest: Rest) -> tuple[_Result, float]:
    """Returns what `work` does, and the seconds for which the job was held.

    `work` must return only built-in data, keep nothing of the job's elsewhere, and leave no reference cycle
    that leads to the job's objects. It should not release the GIL unless `Standstill.is_all_trapped`.
    """
    if not atomic.has_gil():
        raise RefusedError(
            "it runs without the GIL, where reading another thread's variables can crash it; "
            "start it with PYTHON_GIL=1"
        )
    while True:
        if not _turn.acquire(False):
            obstacle = "another look at its holders is under way; try again"
        else:
            obstacle = (
                "one of its threads stayed inside a single C call, where it may be changing a tensor; "
                "try again, or wait longer with --timeout"
            )
            try:
                with _untraced(), contextlib.closing(Standstill()) as still:
                    data = _attempt(work, still) if still.gather() else None
            finally:
                _turn.release()
            if data is not None:
                return _from_bytes(data), time.monotonic() - still.began
        if patience.left() < _GATHER_SECONDS:
            raise RefusedError(obstacle)
        rest(_GATHER_SECONDS)


def _attempt(work: Callable[[Standstill], _Result], still: Standstill) -> bytes:
    try:
        return _to_bytes(work(still))  # type: ignore[arg-type]
    except BaseException as error:
        log.drop_traceback(error)  # Its frames hold the job's objects.
        raise


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    """From Python 3.12 the traps are events, which a thread of the job's own would set off while it looks."""
    if sys.version_info < (3, 12):
        yield
        return
    this_state, enter, leave = _tracing_calls()
    enter(this_state())
    try:
        yield
    finally:
        leave(this_state())


@functools.lru_cache(maxsize=None)
def _tracing_calls() -> tuple[Any, ...]:
    changes = (capi.api(f"PyThreadState_{verb}Tracing", None, c_void_p) for verb in ("Enter", "Leave"))
    return capi.api("PyThreadState_Get", c_void_p), *changes


class Standstill:
    def __init__(self) -> None:
        self._autograd = [task for task in _tasks() if _stat(task)[0].startswith(_AUTOGRAD_THREAD)]
        self._sleepers: set[int] = set()
        self._gil: ContextManager[None] | None = None
        # When the first thread was stopped.
        self.began = time.monotonic()
        # Whether any thread had to be stopped, as against all being asleep.
        self.interrupted_work = False
        # Whether a thread that wakes would stop at once, even if we released the GIL.
        self.is_all_trapped = False
        self._gate = Gate()

    def gather(self) -> bool:
        """One try at bringing every thread to a stop."""
        started = time.monotonic()
        while True:
            if not self._gate.arrived:
                self.began = time.monotonic()
            with gil.kept():
                self._set_traps()
                before = self._readings()
            if before is None or any(_stat(task)[1] not in (b"S", b"") for task in before[0]):
                time.sleep(_QUIET_SECONDS)
            else:
                self._gil = gil.kept(_LONGEST_SECONDS, after_sleeping=_QUIET_SECONDS)
                self._gil.__enter__()
                if before == self._readings():
                    self.is_all_trapped = self._gate.stop_at_once(_tops(self._sleepers))
                    return not self._is_in_finaliser()
            self._share_gil()
            if time.monotonic() > (self.began if self._gate.arrived else started) + _GATHER_SECONDS:
                return False

    def close(self) -> None:
        try:
            self._gate.forget_frames()
            self._share_gil()
            # A thread that woke meanwhile is waiting out the long switch interval. Each release wakes one.
            for _ in range(min(len(self._sleepers) + len(harmless_threads), _MOST_HANDOVERS)):
                time.sleep(0)
        finally:
            self._gate.open()

    def _share_gil(self) -> None:
        kept, self._gil = self._gil, None
        if kept is not None:
            kept.__exit__(None, None, None)

    def _set_traps(self) -> None:
        tasks = {task for ident, task in _python_threads().items() if ident not in self._gate.arrived}
        if posix.getpid() in tasks:
            self._gate.stop_main()
        if tasks - {posix.getpid()}:
            self._gate.stop_others()

    def _readings(self) -> tuple[dict[int, int], set[int]] | None:
        """The processor time of each thread that is not at the gate, and those that are."""
        tasks = _python_threads()
        arrived = tasks.keys() & set(self._gate.arrived)
        self.interrupted_work |= bool(arrived)
        self._sleepers = tasks.keys() - arrived
        stopped = {thread.get_native_id(), *_held_tasks, *map(tasks.__getitem__, arrived)}
        # A thread that waits for a backward pass is asleep, while autograd's own thread frees what we read.
        if stopped.isdisjoint(self._autograd) and any(
            runs_backward(top.f_code.co_filename, top.f_code.co_name) for top in _tops(self._sleepers)
        ):
            return None
        clocks = {}
        for task in {*tasks.values(), *self._autograd} - stopped:
            with contextlib.suppress(OSError):  # It has ended.
                clocks[task] = time.clock_gettime_ns(~task << 3 | 6)
        return clocks, arrived

    def _is_in_finaliser(self) -> bool:
        """A finaliser is Python code that can run in the middle of a change, when that frees a tensor."""
        codes = [frame.f_code for top in _tops(self._gate.arrived) for frame in frames.outwards(top)]
        return any(
            code.co_name == "__del__" or code.co_filename.endswith(("/weakref.py", "/weak.py"))
            for code in codes
        )


def _python_threads() -> dict[int, int]:
    """The kernel's number for each of the job's other threads. The caller keeps the GIL, so none can end."""
    return {ident: task_of(ident) for ident in frames.of_other_threads() if ident not in harmless_threads}


def _tops(idents: set[int]) -> list[FrameType]:
    return [top for ident, top in frames.of_other_threads().items() if ident in idents]


def runs_backward(file: str, function: str) -> bool:
    return function in ("_engine_run_backward", "backward", "grad") and "/torch/autograd/" in file


def _tasks() -> list[int]:
    return list(map(int, posix.listdir("/proc/self/task")))


def _stat(task: int) -> tuple[bytes, bytes]:
    """A thread's name and state, both empty if it has ended."""
    try:
        descriptor = posix.open(f"/proc/self/task/{task}/stat", O_RDONLY)
        try:
            head, _, tail = posix.read(descriptor, 256).rpartition(b") ")
        finally:
            posix.close(descriptor)
    except (FileNotFoundError, ProcessLookupError):
        return b"", b""
    return head.partition(b"(")[2], tail[:1]
