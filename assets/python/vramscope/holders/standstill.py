"""Moments at which a tensor's C++ fields can be read, because none of the job's threads is running.

PyTorch lets go of the interpreter's lock in the middle of changing those fields, which is just when
another thread gets to run: reading `p.grad` during `p.grad = None` crashes the job. So every thread must
either be waiting in one of the `traps`, or be asleep in the kernel and have used no processor time while
the interpreter's lock was free. Nothing is inferred from what a line of code is called.
"""

from __future__ import annotations

import contextlib
from itertools import chain, starmap, tee
from os import O_RDONLY
from types import FrameType
from typing import Iterator

from ..agent.pacer import Pacer
from ..agent.stdlib import posix, sys, thread, time
from ..frameworks.adapter import RefusedError
from . import frames
from .traps import Gate

# The longest that the job is held at a time, and how long it then runs.
_SLICE_SECONDS, _PAUSE_SECONDS = 0.07, 0.02
# How long some threads are kept waiting for the others, before all are let go for another try.
_GATHER_SECONDS = 0.025
# How long a thread must sleep, with the interpreter's lock free, to count as asleep.
_QUIET_SECONDS = 0.002
_AUTOGRAD_THREAD = b"pt_autograd"

# The agent's own thread, which touches no tensors.
harmless_threads: set[int] = set()
# The kernel's numbers of the threads that are `held`.
_held_tasks: set[int] = set()


@contextlib.contextmanager
def held(ident: int) -> Iterator[None]:
    """For as long as the caller keeps that thread waiting, as inside a failed allocation, it counts as stopped."""
    task = ~(time.pthread_getcpuclockid(ident) >> 3)
    harmless_threads.add(ident)
    _held_tasks.add(task)
    try:
        yield
    finally:
        harmless_threads.discard(ident)
        _held_tasks.discard(task)


class Standstill:
    """Call `tick` before each read. It lets the job run for a while whenever a slice is over."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._gate: Gate | None = None
        self._began = 0.0
        self._autograd = [task for task in _tasks() if _stat(task)[0].startswith(_AUTOGRAD_THREAD)]
        # Whether any thread had to be stopped, as against all being asleep.
        self.interrupted_work = False
        self.is_sliced = False

    def __enter__(self) -> Standstill:
        self._begin()
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def tick(self, share: float = 1) -> None:
        """Starts a new slice if that share of this one is over."""
        if time.monotonic() > self._began + _SLICE_SECONDS * share:
            self._end()
            self.is_sliced = True
            self._pacer.rest(_PAUSE_SECONDS if self.interrupted_work else 0.001)
            self._pacer.check()
            self._begin()

    def _begin(self) -> None:
        while True:
            self._gate = Gate()
            try:
                if self._gather(self._gate):
                    return
                self._end()
                self._pacer.rest(_GATHER_SECONDS)
                if time.monotonic() > self._pacer.deadline:
                    raise RefusedError(
                        "one of its threads stayed inside a single C call, where it may be changing a tensor; "
                        "try again, or wait longer with --timeout"
                    )
            except BaseException:
                self._end()
                raise

    def _end(self) -> None:
        gate, self._gate = self._gate, None
        if gate is not None:
            gate.open()

    def _gather(self, gate: Gate) -> bool:
        before = None
        self._began = started = time.monotonic()
        while True:
            tasks = _python_threads()
            _arm(gate, tasks)
            if not gate.arrived:
                self._began = time.monotonic()
            elif set(gate.arrived) & set(tasks):
                self.interrupted_work = True
            now = self._sleepers(gate, tasks)
            if now is not None and (now == before or not now[1]):
                return not _in_finaliser(gate)
            # A fair try takes two readings, however slow the machine is.
            is_late = time.monotonic() > (self._began if gate.arrived else started) + _GATHER_SECONDS
            if is_late and (now is None or before is not None):
                return False
            before = now
            time.sleep(_QUIET_SECONDS)

    def _sleepers(self, gate: Gate, tasks: dict[int, int]) -> tuple[int, list[object]] | None:
        """Readings that change if a thread which is not at the gate runs. None if one is running now."""
        arrived = set(gate.arrived)
        stopped = {task for ident, task in tasks.items() if ident in arrived} | {
            thread.get_native_id(),
            *_held_tasks,
        }
        readings: list[object] = []
        for task in sorted({*tasks.values(), *self._autograd} - stopped):
            state = _stat(task)[1]
            if state not in (b"S", b""):
                return None
            with contextlib.suppress(OSError):  # It has ended.
                readings.append((task, time.clock_gettime_ns(~task << 3 | 6)))
        # A thread that waits for a backward pass is asleep, while autograd's own thread frees what we read.
        is_pass_stopped = not stopped.isdisjoint(self._autograd)
        for ident, top in frames.of_other_threads().items():
            if ident not in arrived and ident not in harmless_threads:
                if ident not in tasks or (_runs_backward(top) and not is_pass_stopped):
                    return None
                readings.append((id(top), top.f_lasti))
        return len(arrived), readings


def _python_threads() -> dict[int, int]:
    """The kernel's number for each of the job's other threads."""
    # In one C call, because asking for the clock of a thread that has ended meanwhile would crash.
    idents, again = tee(chain.from_iterable(starmap(sys._current_frames, [()])))
    clocks = dict(zip(idents, map(time.pthread_getcpuclockid, again)))
    ours = {thread.get_ident(), *harmless_threads}
    return {ident: ~(clock >> 3) for ident, clock in clocks.items() if ident not in ours}


def _arm(gate: Gate, tasks: dict[int, int]) -> None:
    others = []
    for ident, top in frames.of_other_threads().items():
        if ident in tasks and ident not in gate.arrived:
            if tasks[ident] == posix.getpid():
                gate.stop_main()
            else:
                others.append(top)
    if others:
        gate.stop_others(others)


def _runs_backward(top: FrameType) -> bool:
    code = top.f_code
    return (
        code.co_name in ("_engine_run_backward", "backward", "grad")
        and "/torch/autograd/" in code.co_filename
    )


def _in_finaliser(gate: Gate) -> bool:
    """A finaliser is Python code that can run in the middle of a change, when that frees a tensor."""
    tops = [top for ident, top in frames.of_other_threads().items() if ident in gate.arrived]
    codes = [frame.f_code for top in tops for frame in frames.outwards(top)]
    return any(
        code.co_name == "__del__" or code.co_filename.endswith(("/weakref.py", "/weak.py")) for code in codes
    )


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
