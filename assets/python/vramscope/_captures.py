"""Keeps every framework's frees apart from every framework's graph captures."""

from __future__ import annotations

import contextlib
from typing import Iterator

from . import _driver
from ._adapter import RefusedError
from ._pacer import Rest
from ._stdlib import thread, time

# Held through a release, and for a moment by each capture that begins.
gate = thread.allocate_lock()
# The `id` of each graph that is being captured.
under_way: set[int] = set()


@contextlib.contextmanager
def held_back(deadline: float, rest: Rest) -> Iterator[None]:
    """Wait until no capture is under way, and hold back any that would begin."""
    # Give up a little early, so that the reason reaches a monitor that is still listening.
    while time.time() < deadline - 0.1:
        with gate:
            if not under_way and not _driver.blocking_stream_is_capturing():
                yield
                return
        rest(0.001)
    raise RefusedError("it is capturing a CUDA graph, which a free could break; try again later")
