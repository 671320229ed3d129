"""Keeps every framework's frees apart from every framework's graph captures.

A free during a capture would invalidate the graph. `torch_graphs` and `cupy` report captures here, and
`agent.empty_cache` waits for them.
"""

from __future__ import annotations

import contextlib
from typing import Callable, Iterator

from ..agent.pacer import Rest
from ..agent.stdlib import thread, time
from . import driver
from .adapter import RefusedError

# Held through a release, and for a moment by each capture that begins.
lock = thread.allocate_lock()
# The `id` of each graph that is being captured.
in_progress: set[int] = set()
# Each tells whether a capture that began before the job attached may still be going on.
earlier: list[Callable[[], bool]] = []


@contextlib.contextmanager
def excluded(deadline: float, rest: Rest) -> Iterator[None]:
    """Wait until no capture is under way, and hold back any that would begin."""
    # Give up a little early, so that the reason reaches a monitor that is still listening.
    while time.time() < deadline - 0.1:
        with lock:
            if not in_progress and not _is_unseen_capture_possible():
                yield
                return
        rest(0.001)
    raise RefusedError("it is capturing a CUDA graph, which a free could break; try again later")


def _is_unseen_capture_possible() -> bool:
    return any(check() for check in earlier) or driver.blocking_stream_is_capturing()
