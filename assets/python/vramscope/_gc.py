"""Keeps the cycle collector off the agent's thread.

A collection would run the job's finalisers there, where some abort (Tk's) and others would use the
wrong GPU. So the thread pauses the collector whenever it wakes, and resumes it to wait. It does so
by the thresholds: jobs save and restore `gc.disable()` themselves, and would restore ours.

These are plain functions because entering a context manager can itself start a collection.
"""

from __future__ import annotations

import gc
import os
import time

# Never reached, and not a number that a job would choose.
_NEVER = 2_000_000_011
# The job's own thresholds. One that it sets while ours is in place is kept.
_saved_young = _saved_full = 0


def pause() -> None:
    global _saved_young
    young, middle, full = gc.get_threshold()
    if young != _NEVER:
        _saved_young = young
        gc.set_threshold(_NEVER, middle, full)


def resume() -> None:
    young, middle, full = gc.get_threshold()
    if young == _NEVER:
        gc.set_threshold(_saved_young, middle, full)


def sleep(seconds: float) -> None:
    resume()
    time.sleep(seconds)
    pause()


def defer_full() -> None:
    """Keep our allocations from bringing on a full collection, which stalls a large job."""
    global _saved_full
    young, middle, full = gc.get_threshold()
    if full != _NEVER:
        _saved_full = full
        gc.set_threshold(young, middle, _NEVER)


def allow_full() -> None:
    young, middle, full = gc.get_threshold()
    if full == _NEVER:
        gc.set_threshold(young, middle, _saved_full)


os.register_at_fork(after_in_child=resume)
os.register_at_fork(after_in_child=allow_full)
