"""Keeps every framework's frees apart from every framework's graph captures.

A free during a capture would invalidate the graph. The frameworks report their captures here, and
`empty_cache` waits for them.
"""

from __future__ import annotations

import contextlib
from typing import Callable, Iterator

from .._runtime.stdlib import thread, time
from .._runtime.work import RefusedError, Rest, TooLateError
from . import driver

# Held through a release, and for a moment by each capture that begins.
lock = thread.allocate_lock()
# The `id` of each graph that is being captured.
_in_progress: set[int] = set()
_unseen_checks: list[Callable[[], bool]] = []
_REFUSAL = "it is capturing a CUDA graph, which a free could break; try again later"


@contextlib.contextmanager
def beginning(graph: object) -> Iterator[None]:
    """Goes around the call that begins a capture."""
    with lock:
        is_repeated = id(graph) in _in_progress
        _in_progress.add(id(graph))
    try:
        yield
    except Exception:
        if not is_repeated:
            note_end(graph)
        raise


def note_end(graph: object) -> None:
    _in_progress.discard(id(graph))


def add_unseen_check(check: Callable[[], bool]) -> None:
    """It tells whether a capture that began before the job attached may still be going on."""
    _unseen_checks.append(check)


def refuse_if_under_way() -> None:
    if _in_progress:
        raise RefusedError(_REFUSAL)


@contextlib.contextmanager
def excluded(deadline: float, rest: Rest) -> Iterator[None]:
    """Wait until no capture is under way, and hold back any that would begin."""
    while time.time() < deadline:
        with lock:
            if not _in_progress and not _is_unseen_capture_possible():
                yield
                return
        # Give up a little early, so that the reason reaches a monitor that is still listening.
        if time.time() >= deadline - 0.1:
            raise RefusedError(_REFUSAL)
        rest(0.001)
    raise TooLateError


def _is_unseen_capture_possible() -> bool:
    return any(check() for check in _unseen_checks) or driver.blocking_stream_is_capturing()
