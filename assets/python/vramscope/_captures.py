"""Keeps every framework's frees apart from every framework's graph captures."""

from __future__ import annotations

import _thread
import contextlib
import time
from typing import Iterator

from . import _driver, _gc
from ._adapter import RefusedError

# Held through a release, and for a moment by each capture that begins.
gate = _thread.allocate_lock()
# The `id` of each graph that is being captured.
under_way: set[int] = set()


@contextlib.contextmanager
def held_back(deadline: float) -> Iterator[None]:
    """Wait until no capture is under way, and hold back any that would begin."""
    # Give up a little early, so that the reason reaches a monitor that is still listening.
    while time.time() < deadline - 0.1:
        with gate:
            if not under_way and not _driver.blocking_stream_is_capturing():
                yield
                return
        _gc.sleep(0.001)
    raise RefusedError("it is capturing a CUDA graph, which a free could break; try again later")
