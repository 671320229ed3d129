"""Remembers what a framework's counters forget: lifetime peaks, idle time, pauses and past floors.

`service` passes every reading through it. It keeps a fixed number of floors, however long the job runs.
"""

from __future__ import annotations

from collections import deque

from ..channel import history_section, pause_section, pool_section
from ..frameworks.base import Pool

_PERIODS_MS = (1_000, 15_000, 300_000)
_LENGTH = 120
_SHORTEST_PAUSE_MS = 2_000


class _Floors:
    """The lowest live memory of one device in each period."""

    def __init__(self, device: bytes, period_ms: int, now_ms: int, mib: int) -> None:
        self._device = device
        self._period_ms = period_ms
        self._period = now_ms // period_ms
        self._floor = mib
        self._closed: deque[int] = deque(maxlen=_LENGTH)
        self.section = b""

    def note(self, now_ms: int, mib: int) -> None:
        period = now_ms // self._period_ms
        if period == self._period:
            self._floor = min(self._floor, mib)
            return
        # Periods with no reading repeat the floor before them, which keeps time linear.
        self._closed.extend([self._floor] * min(period - self._period, _LENGTH))
        self._period, self._floor = period, mib
        self.section = history_section(self._device, self._period_ms, self._closed)


class History:
    def __init__(self) -> None:
        self._floors: dict[bytes, list[_Floors]] = {}
        # For each pool, its last figures and when it last allocated.
        self._last: dict[tuple[str, bytes], tuple[Pool, int]] = {}
        # For each pool, the length of the last pause after which it allocated again, and when that ended.
        self._pauses: dict[tuple[str, bytes], tuple[int, int]] = {}

    def sections(self, pools: list[Pool], now_ms: int) -> list[bytes]:
        """Take in one reading, and return it with the history, ready to publish."""
        sections = [self._pool_section(pool, now_ms) for pool in pools]
        live: dict[bytes, int] = {}
        for pool in pools:
            if pool.live or pool.device in self._floors:
                live[pool.device] = live.get(pool.device, 0) + pool.live
        for device, size in live.items():
            if device not in self._floors:
                self._floors[device] = [_Floors(device, ms, now_ms, size >> 20) for ms in _PERIODS_MS]
            for floors in self._floors[device]:
                floors.note(now_ms, size >> 20)
                sections.append(floors.section)
        return sections

    def _pool_section(self, pool: Pool, now_ms: int) -> bytes:
        key = (pool.backend, pool.device)
        last, active_ms = self._last.get(key, (pool, now_ms))
        # Not every backend counts its allocations.
        if (last.allocations, last.live) != (pool.allocations, pool.live):
            has_allocated = pool.allocations != last.allocations or pool.live > last.live
            if has_allocated and now_ms - active_ms >= _SHORTEST_PAUSE_MS:
                self._pauses[key] = (now_ms - active_ms, now_ms)
            active_ms = now_ms
        # Jobs reset their own peaks, often every step.
        pool = pool._replace(
            peak_live=max(pool.peak_live, last.peak_live, pool.live),
            peak_held=max(pool.peak_held, last.peak_held, pool.live + pool.cached),
        )
        self._last[key] = (pool, active_ms)
        section = pool_section(pool, now_ms - active_ms)
        if key in self._pauses:
            length_ms, ended_ms = self._pauses[key]
            section += pause_section(length_ms, now_ms - ended_ms)
        return section
