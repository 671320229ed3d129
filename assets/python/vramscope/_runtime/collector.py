"""Keeps the cycle collector off the agent's thread, without the job seeing it.

A collection would run the job's finalisers there, where some abort (Tk's) and others would use the
wrong GPU. So the thread raises the collector's thresholds out of reach whenever it is awake. Jobs read,
scale and restore those, so `gc.get_threshold` and `gc.set_threshold` are redirected to a copy of the
job's own values, which is put into effect whenever the thread waits.

Each switch is made by iterators that were built beforehand. They run inside one C call and allocate
nothing, so neither another thread nor a collection can start half-way.
"""

from __future__ import annotations

import gc
import operator
from functools import partial
from itertools import repeat, starmap
from typing import Callable, Iterator, TypeVar

from . import capi, stdlib

_Result = TypeVar("_Result")

_NEVER = 2_000_000_000
_OWN, _PAUSED = range(2)


class _Thresholds:
    """The job may set its thresholds after this module's globals have been cleared, so `set` uses none."""

    def __init__(self) -> None:
        self._index, self._starmap, self._setitem = operator.index, starmap, operator.setitem
        self._set_for_real = stdlib.gc.set_threshold
        own = stdlib.gc.get_threshold()
        # The thresholds of each mode, and the mode in effect.
        self._values: list[tuple[int, ...]] = [own, (_NEVER,) * 3]
        self._mode = [_OWN]
        current = map(self._values.__getitem__, map(self._mode.__getitem__, repeat(0)))
        self._apply = starmap(self._set_for_real, current)
        self.get = partial(self._values.__getitem__, _OWN)

    def take_over(self) -> None:
        """A thread of the job may be setting its thresholds meanwhile, so they are read again once it cannot."""
        capi.redirect(gc.set_threshold, self.set)
        next(map(operator.setitem, [self._values], [_OWN], starmap(stdlib.gc.get_threshold, [()])))
        capi.redirect(gc.get_threshold, self.get)

    def set(self, *given: int) -> None:
        numbers = [*map(self._index, given)]
        if not 1 <= len(given) <= 3:
            self._set_for_real(*given)  # Raises this Python's own error.
        if not all(-(1 << 31) <= number < 1 << 31 for number in numbers):
            raise OverflowError("a threshold must fit a C int")
        own = (*numbers, *self.get()[len(given) :])
        store = self._starmap(self._setitem, [(self._values, 0, own)])
        next(zip(store, self._apply))

    def switch(self, mode: int) -> tuple[Iterator[None], Iterator[None]]:
        """Advancing these in turn puts a mode into effect."""
        return starmap(operator.setitem, repeat((self._mode, 0, mode))), self._apply


_thresholds = _Thresholds()
_thresholds.take_over()

pause = zip(*_thresholds.switch(_PAUSED)).__next__
resume = zip(*_thresholds.switch(_OWN)).__next__


def wait_in(call: Callable[..., _Result], *arguments: object) -> _Result:
    """Make a call that blocks, and let the job's collections go on meanwhile."""
    before, after = _thresholds.switch(_OWN), _thresholds.switch(_PAUSED)
    try:
        return next(zip(before[0], before[1], starmap(call, [arguments]), after[0], after[1]))[2]
    finally:
        pause()


def sleep(seconds: float) -> None:
    wait_in(stdlib.time.sleep, seconds)


stdlib.posix.register_at_fork(after_in_child=resume)
