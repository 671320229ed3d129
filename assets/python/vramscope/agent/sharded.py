"""Finds a safe moment to free memory in a job that works on several GPUs. `empty_cache` calls this.

A free waits for its GPU. Were the job half-way through launching a collective on each of its GPUs, neither
would ever go on. And with expandable segments, PyTorch can unmap memory that another GPU is still using. So the
main thread is stopped between two of its operations, every GPU finishes its work, and only then is anything freed.
"""

from __future__ import annotations

from os import O_CLOEXEC, O_RDONLY
from types import FrameType
from typing import Callable, TypeVar

from ..frameworks import captures, driver
from ..frameworks.adapter import RefusedError
from . import collector, main_thread, stdlib
from .pacer import Rest
from .stdlib import posix, thread, time

_Result = TypeVar("_Result")

# A main thread that runs no bytecode for this long is taken to be blocked.
_SERVE_SECONDS = 0.1
# The GPUs may be waiting for something that the main thread has yet to do, so it waits only this long for them.
_DRAIN_SECONDS = 2
# While a thread is in these modules, threads of the framework's own may be launching work.
_PARALLEL = ("torch.autograd", "torch.nn.parallel")
# A thread in any of these is at work on the GPUs.
_AT_WORK = (*_PARALLEL, "torch.nn", "torch.optim", "torch.cuda", "cupy")


def at_safe_moment(free: Callable[[], _Result], ordinals: list[int], deadline: float, rest: Rest) -> _Result:
    """Call `free` on the main thread, or on this one if the main thread is asleep and kept so."""
    while time.time() < deadline - _SERVE_SECONDS - 0.2:
        with captures.excluded(deadline, rest):
            try:
                results = _on_main_thread(free, ordinals, rest)
            except main_thread.NotServedError:
                results = _while_it_sleeps(free, ordinals)
        if results:
            return results[0]
        rest(0.003)
    raise RefusedError(
        "it works on several GPUs and never paused on all of them, so a free could deadlock NCCL; try again with "
        "a longer --timeout, or call torch.cuda.empty_cache() or CuPy's free_all_blocks() in the job itself"
    )


def _on_main_thread(free: Callable[[], _Result], ordinals: list[int], rest: Rest) -> list[_Result]:
    stopped: list[bool] = []
    drained = thread.allocate_lock()
    drained.acquire()

    def on_main() -> list[_Result]:
        if _is_any_at_work(spared=thread.get_ident()):
            return []
        stopped.append(True)
        if not drained.acquire(timeout=_DRAIN_SECONDS) or _is_any_at_work(spared=thread.get_ident()):
            return []
        with driver.on_device(ordinals[0]):
            return [free()]

    def drain_or_rest(seconds: float) -> None:
        if not stopped:
            return rest(seconds)
        stopped.clear()
        try:
            _drain(ordinals)
        finally:
            drained.release()

    return main_thread.run(on_main, _SERVE_SECONDS, drain_or_rest)


def _while_it_sleeps(free: Callable[[], _Result], ordinals: list[int]) -> list[_Result]:
    if not _main_thread_sleeps() or _is_any_at_work():
        return []
    # Before the hold as well, since this may be long, and the GPUs may need the main thread to go on.
    _drain(ordinals)
    with main_thread.held():
        if not _main_thread_sleeps() or _is_any_at_work():
            return []
        _drain(ordinals)
        with driver.on_device(ordinals[0]):
            return [free()]


def _drain(ordinals: list[int]) -> None:
    for ordinal in ordinals:
        with driver.on_device(ordinal):
            collector.wait_in(driver.synchronize)


def _is_any_at_work(spared: int | None = None) -> bool:
    """The `spared` thread is known to be between two operations of its own."""
    tops = stdlib.sys._current_frames()
    try:
        return any(_is_in(_PARALLEL if ident == spared else _AT_WORK, top) for ident, top in tops.items())
    finally:
        # This function's own frame is among them, and the cycle would keep the job's until a collection.
        tops.clear()


def _is_in(modules: tuple[str, ...], frame: FrameType | None) -> bool:
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(modules):
        frame = frame.f_back
    return frame is not None


def _main_thread_sleeps() -> bool:
    stat = posix.open("/proc/self/stat", O_RDONLY | O_CLOEXEC)
    try:
        return posix.read(stat, 4096).rpartition(b")")[2].split()[0] == b"S"
    finally:
        posix.close(stat)
