"""Decides the one cause of an error from its report's figures. It reads nothing else.

`src/monitor/model/oom/explain.rs` does the same for jobs with no Python in them, and the cases in
`tests/data/oom-cases.json` hold both to the same answers.
"""

from __future__ import annotations

from typing import Any, Dict

Report = Dict[str, Any]

# Where a process cannot find itself in the driver's list, this much may be its own context and libraries.
_CONTEXT_ALLOWANCE = 2 << 30


class Figures:
    """What follows from a report, in bytes."""

    def __init__(self, report: Report) -> None:
        memory = report["memory"]
        self.requested: int = report["requested"] or 0
        self.live: int = memory["live"]
        self.cached: int = memory["cached"]
        self.total: int = memory["total"]
        self.other: int | None = memory["other"]
        self.needed = self.live + self.requested
        # What the allocator could have had with no limit, and with its limit.
        self.unlimited: int = self.live + self.cached + memory["free"]
        self.room: int = min(self.unlimited, memory["limit"] or self.unlimited)
        self.outside = max(self.total - self.unlimited, 0)
        # What other processes hold.
        self.elsewhere = max(self.outside - (_CONTEXT_ALLOWANCE if self.other is None else self.other), 0)
        self.short = max(self.requested - max(self.room - self.live - self.cached, 0), 0)
        self.rise: int = report["trend"]["rise"] if report["trend"] else 0


def cause_of(report: Report) -> str:
    """A cause is reported only if it accounts for much of the GPU, since any free memory might have been enough."""
    it = Figures(report)
    if it.requested > it.total:
        return "request"
    withheld = it.unlimited - it.room
    is_largest_loss = it.cached * 10 >= it.room and it.cached >= withheld + it.elsewhere
    is_much_stuck = it.cached * 4 >= it.room or is_largest_loss
    if report["requested"] and it.needed <= it.room and is_much_stuck:
        return "fragmented"
    if withheld and it.needed <= it.unlimited:
        return "limit"
    # A leak would fill the neighbours' part too.
    is_leak = it.rise > it.elsewhere
    if it.elsewhere * 10 >= it.total and it.needed <= it.unlimited + it.elsewhere and not is_leak:
        return "neighbours"
    return "live"
