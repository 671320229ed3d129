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
_YOUNG, _FULL = 0, 2
_saved = [0, 0, 0]


def _hold(generation: int) -> None:
    young, middle, full = gc.get_threshold()
    value = full if generation else young
    if value != _NEVER:
        _saved[generation] = value
        gc.set_threshold(young if generation else _NEVER, middle, _NEVER if generation else full)


def _release(generation: int) -> None:
    young, middle, full = gc.get_threshold()
    # A job that has set a threshold of its own in the meantime keeps it.
    if (full if generation else young) == _NEVER:
        gc.set_threshold(
            young if generation else _saved[_YOUNG], middle, _saved[_FULL] if generation else full
        )


def pause() -> None:
    _hold(_YOUNG)


def resume() -> None:
    _release(_YOUNG)


def sleep(seconds: float) -> None:
    resume()
    time.sleep(seconds)
    pause()


def defer_full() -> None:
    """Keep our allocations from bringing on a full collection, which stalls a large job."""
    _hold(_FULL)


def allow_full() -> None:
    _release(_FULL)


os.register_at_fork(after_in_child=resume)
os.register_at_fork(after_in_child=allow_full)
