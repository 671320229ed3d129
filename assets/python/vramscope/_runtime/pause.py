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
import marshal
from types import FrameType
from typing import Callable, ContextManager, Iterator, TypeVar

from . import capi, cpython, frames, gil, log, proc
from .stdlib import posix, thread, time
from .traps import Gate
from .work import RefusedError, Rest, TimeLimit

_Result = TypeVar("_Result")

# How long some threads are kept waiting for the others, before all are let go for another try.
_GATHER_SECONDS = 0.025
# How long a thread must sleep, with the GIL free, to count as asleep.
_QUIET_SECONDS = 0.002
# Longer than any pause.
_LONGEST_SECONDS = 5.0
_MOST_HANDOVERS = 32
_AUTOGRAD_THREAD = b"pt_autograd"
_WEAK_REFERENCE_FILES = ("/weakref.py", "/weak.py")
_IN_C_CALL = (
    "one of its threads stayed inside a single C call, where it may be changing a tensor; "
    "try again, or wait longer with --timeout"
)

_to_bytes, _from_bytes = marshal.dumps, marshal.loads
# Only one pause at a time, since the traps are global.
_turn = thread.allocate_lock()
posix.register_at_fork(after_in_child=lambda: _turn.release() if _turn.locked() else None)
# The kernel's number for each thread that a pause does not wait for: the agent's own, and any that is `held`.
_exempt: dict[int, int] = {}
# A child has none of those threads, and its own may be given their identities.
posix.register_at_fork(after_in_child=_exempt.clear)


class BusyError(RefusedError):
    """The job could not be paused in time, and the work has not begun."""


def exempt(ident: int) -> None:
    """For a thread that touches no tensors."""
    _exempt[ident] = proc.task_of(ident)


def is_exempt(ident: int) -> bool:
    return ident in _exempt


@contextlib.contextmanager
def held(ident: int) -> Iterator[None]:
    """For as long as the caller keeps that thread waiting, as inside a failed allocation, it counts as stopped."""
    exempt(ident)
    try:
        yield
    finally:
        _exempt.pop(ident, None)


def run(work: Callable[[Pause], _Result], patience: TimeLimit, rest: Rest) -> tuple[_Result, float]:
    """Returns what `work` does, and the seconds for which the job was held.

    `work` must return only built-in data, keep nothing of the job's elsewhere, and leave no reference cycle
    that leads to the job's objects. It should not release the GIL unless `Pause.is_all_trapped`.
    """
    if not cpython.has_gil():
        raise RefusedError(
            "it runs without the GIL, where reading another thread's variables can crash it; "
            "start it with PYTHON_GIL=1"
        )
    while True:
        if has_turn := _turn.acquire(False):
            try:
                with _untraced(), contextlib.closing(Pause()) as paused:
                    data = _attempt(work, paused) if paused.gather() else None
            finally:
                _turn.release()
            if data is not None:
                return _from_bytes(data), time.monotonic() - paused.began
        if patience.left() < _GATHER_SECONDS:
            raise BusyError(_IN_C_CALL if has_turn else "another scan of its holders is under way; try again")
        rest(_GATHER_SECONDS)


def _attempt(work: Callable[[Pause], _Result], paused: Pause) -> bytes:
    try:
        return _to_bytes(work(paused))  # type: ignore[arg-type]
    except BaseException as error:
        log.drop_traceback(error)  # Its frames hold the job's objects.
        raise


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    """From Python 3.12 the traps are events, which a thread of the job's own would set off while it scans."""
    if not cpython.HAS_MONITORING:
        yield
        return
    capi.enter_tracing(capi.thread_state())
    try:
        yield
    finally:
        capi.leave_tracing(capi.thread_state())


class Pause:
    def __init__(self) -> None:
        tasks = map(int, posix.listdir("/proc/self/task"))
        self._autograd = [task for task in tasks if _stat(task).name.startswith(_AUTOGRAD_THREAD)]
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
            if before is None or any(_stat(task).state not in (b"S", b"") for task in before[0]):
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
            for _ in range(min(len(self._sleepers) + len(_exempt), _MOST_HANDOVERS)):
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
        stopped = {thread.get_native_id(), *_exempt.values(), *map(tasks.__getitem__, arrived)}
        # A thread that waits for a backward pass is asleep, while autograd's own thread frees what we read.
        if stopped.isdisjoint(self._autograd) and any(
            runs_backward(top.f_code.co_filename, top.f_code.co_name) for top in _tops(self._sleepers)
        ):
            return None
        clocks = {}
        for task in {*tasks.values(), *self._autograd} - stopped:
            with contextlib.suppress(OSError):  # It has ended.
                clocks[task] = time.clock_gettime_ns(proc.clock_of(task))
        return clocks, arrived

    def _is_in_finaliser(self) -> bool:
        """A finaliser is Python code that can run in the middle of a change, when that frees a tensor."""
        codes = [frame.f_code for top in _tops(self._gate.arrived) for frame in frames.outwards(top)]
        return any(it.co_name == "__del__" or it.co_filename.endswith(_WEAK_REFERENCE_FILES) for it in codes)


def _python_threads() -> dict[int, int]:
    """The kernel's number for each of the job's other threads. The caller keeps the GIL, so none can end."""
    return {ident: proc.task_of(ident) for ident in frames.of_other_threads() if ident not in _exempt}


def _tops(idents: set[int]) -> list[FrameType]:
    return [top for ident, top in frames.of_other_threads().items() if ident in idents]


def runs_backward(file: str, function: str) -> bool:
    return function in ("_engine_run_backward", "backward", "grad") and "/torch/autograd/" in file


def _stat(task: int) -> proc.Stat:
    """Its fields are empty if the thread has ended."""
    try:
        return proc.stat(f"self/task/{task}")
    except (FileNotFoundError, ProcessLookupError):
        return proc.Stat(b"", b"", 0)
