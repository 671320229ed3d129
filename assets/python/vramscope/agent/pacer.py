"""Lets a long piece of work share the interpreter with the job, and end on time.

The work must call `tick` often, since nothing interrupts it. `service` supplies the function that rests.
"""

from __future__ import annotations

from typing import Callable

from .stdlib import time

# Leaves the interpreter to the job for up to that many seconds. Raises `RefusedError` to cancel the work.
Rest = Callable[[float], None]

_SLICE_SECONDS = 0.003
# Work takes only brief rests for its first second, so that a short request ends soon. After that, the
# job gets half of the time.
_BURST_SECONDS = 1.0
_BURST_REST_SECONDS = 0.001


class OutOfTimeError(Exception):
    pass


class Pacer:
    def __init__(self, deadline: float, rest: Rest) -> None:
        self.deadline = deadline
        self._rest = rest
        self._started = time.monotonic()
        self._slice_ends = self._started

    def tick(self) -> None:
        """Call often. Raises `OutOfTimeError` once the deadline has passed."""
        if time.monotonic() >= self._slice_ends:
            self.rest()
            self.check()

    def check(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTimeError

    def rest(self, seconds: float | None = None) -> None:
        # Merely being pre-empted would not do: a job gives up the lock at every kernel launch,
        # and would then wait a whole switch interval to get it back.
        is_early = time.monotonic() < self._started + _BURST_SECONDS
        self._rest(seconds or (_BURST_REST_SECONDS if is_early else _SLICE_SECONDS))
        self._slice_ends = time.monotonic() + _SLICE_SECONDS
