"""Finds a safe moment to free memory in a job that works on several GPUs. `empty_cache` calls this.

A free waits for its GPU. Were the job half-way through launching a collective on each of its GPUs, neither
would ever go on. And with expandable segments, PyTorch can unmap memory that another GPU is still using. So every
thread is stopped between two of its operations, every GPU finishes its work, and only then is anything freed.
"""

from __future__ import annotations

from typing import Callable, TypeVar

from .._runtime import cpython, hold, main_thread, pause, threads
from .._runtime.stdlib import thread, time
from .._runtime.work import RefusedError, Rest, TooLateError
from . import captures, driver, registry

_Result = TypeVar("_Result")

# A main thread that runs no bytecode for this long is taken to be blocked.
_SERVE_SECONDS = 0.1
# The GPUs may be waiting for something that a held thread has yet to do, so the job waits only this long for them.
_DRAIN_SECONDS = 2
# While a thread is in these modules, threads of the framework's own may be launching work.
_PARALLEL = ("torch.autograd", "torch.nn.parallel")
# A thread in any of these is at work on the GPUs.
_AT_WORK = (*_PARALLEL, *(name for each in registry.ALL.values() for name in each.launching_modules))

# The latest wait for the GPUs. It may outlast its request, and no other is begun until it is over.
_drain: driver.Drain | None = None


def at_safe_moment(free: Callable[[], _Result], ordinals: list[int], deadline: float, rest: Rest) -> _Result:
    """Call `free` on the main thread, or on this one if the main thread is asleep. All others are held."""

    def while_held() -> list[_Result]:
        global _drain
        if _is_any_at_work(is_held=True):
            return []
        _drain = driver.Drain(ordinals)
        if not _drain.wait(min(_DRAIN_SECONDS, deadline - time.time() - 0.1)):
            return []
        with driver.on_device(ordinals[0]):
            return [free()]

    def attempt() -> list[_Result]:
        return [] if _is_any_at_work(is_held=False) else next(iter(hold.run(while_held)), [])

    last_try = deadline - _SERVE_SECONDS - 0.2
    if time.time() >= last_try:
        raise TooLateError
    while time.time() < last_try:
        if _drain is None or _drain.is_over():
            with captures.excluded(deadline, rest):
                try:
                    results = main_thread.run(attempt, _SERVE_SECONDS, rest)
                except main_thread.NotServedError:
                    results = attempt()
            if results:
                return results[0]
        rest(0.003)
    raise RefusedError(
        "it works on several GPUs and never paused on all of them, so a free could deadlock NCCL; try again with "
        f"a longer --timeout, or {registry.release_remedy()}"
    )


def _is_any_at_work(is_held: bool) -> bool:
    """The calling thread is known to be between two operations of its own."""
    for ident in threads.idents():
        is_this_one = ident == thread.get_ident()
        is_readable = is_this_one or is_held or cpython.has_gil()
        stack = threads.stack_of(ident) if is_readable and not pause.is_exempt(ident) else []
        if any(line.module.startswith(_PARALLEL if is_this_one else _AT_WORK) for line in stack):
            return True
    return False
