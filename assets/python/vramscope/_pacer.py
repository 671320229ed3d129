"""Lets a long piece of work share the interpreter with the job, and end on time."""

from __future__ import annotations

from typing import Callable

from ._stdlib import time

# Leaves the interpreter to the job for up to that many seconds. Raises `RefusedError` to cancel the work.
Rest = Callable[[float], None]

_SLICE_SECONDS = 0.003
# A short piece of work is got over with. A long one leaves the job half of the time.
_SPRINT_SECONDS = 1.0
_SPRINT_REST_SECONDS = 0.001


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

    def rest(self) -> None:
        # Merely being pre-empted would not do: a job gives up the lock at every kernel launch,
        # and would then wait a whole switch interval to get it back.
        is_sprinting = time.monotonic() < self._started + _SPRINT_SECONDS
        self._rest(_SPRINT_REST_SECONDS if is_sprinting else _SLICE_SECONDS)
        self._slice_ends = time.monotonic() + _SLICE_SECONDS
