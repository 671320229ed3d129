"""Keeps the cycle collector off the agent's thread."""

from __future__ import annotations

import contextlib
import gc
import os
from typing import Iterator

# Never reached, and not a number that a job would choose.
_PAUSED = 2_000_000_011
_threshold = 0


def _resume() -> None:
    # A job that has set a threshold of its own in the meantime keeps it.
    if gc.get_threshold()[0] == _PAUSED:
        gc.set_threshold(_threshold)


os.register_at_fork(after_in_child=_resume)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Allocate many containers without starting a collection.

    A collection would run the job's finalisers on our thread, and some (Tk's) abort on any thread
    but their own. `gc.disable()` would not do: jobs save and restore that switch themselves.
    """
    global _threshold
    _threshold = gc.get_threshold()[0]
    gc.set_threshold(_PAUSED)
    try:
        yield
    finally:
        _resume()
