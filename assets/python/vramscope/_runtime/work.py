"""How long work waits, stays within its limits, or is refused."""

from __future__ import annotations

from typing import Callable

from .stdlib import time

# Leaves the interpreter to the job for up to that many seconds. Raises `RefusedError` to cancel the work.
Rest = Callable[[float], None]


class RefusedError(Exception):
    """A request cannot be served safely. The message is shown to the person who asked."""


class TooLateError(RefusedError):
    def __init__(self) -> None:
        super().__init__("too little of the request's time was left; try again, or use a longer --timeout")


class OutOfTimeError(Exception):
    """A `TimeLimit` has passed."""


class TooLargeError(Exception):
    """Going on would take too much of the job's host memory."""


class TimeLimit:
    """Nothing interrupts the work, so it must call `check` often."""

    def __init__(self, seconds: float) -> None:
        self._ends = time.monotonic() + seconds

    def check(self) -> None:
        if time.monotonic() > self._ends:
            raise OutOfTimeError

    def left(self) -> float:
        return self._ends - time.monotonic()

    def share(self, fraction: float) -> TimeLimit:
        """A limit for one step, which may take that fraction of the time that is left."""
        return TimeLimit(self.left() * fraction)
