"""Keeps a fork and a release of cache apart.

A child forked in the middle of a release would inherit the allocator's lock, held for ever.
"""

from __future__ import annotations

from typing import Callable

from .._runtime import main_thread
from .._runtime.stdlib import posix, thread
from .._runtime.work import RefusedError

# How long an exit or a fork waits for a release that is itself waiting for the GPU.
TIMEOUT_SECONDS = 30

_lock = thread.allocate_lock()
_forking: set[int] = set()


def run(release: Callable[[], object]) -> None:
    """GC stays disabled while it waits for the GPU, since a release runs Python code too, which could start one."""
    if main_thread.is_current() and _lock.locked():
        # The fork may be this very thread's, which we have interrupted.
        raise RefusedError("it is in the middle of a fork; try again")
    with _lock:
        release()


def _before_fork() -> None:
    if _lock.acquire(timeout=TIMEOUT_SECONDS):
        _forking.add(thread.get_ident())


def _after_fork() -> None:
    if thread.get_ident() in _forking:
        _forking.remove(thread.get_ident())
        _lock.release()


posix.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
