"""Takes the report of each error on the agent's thread, while `handoff` holds the thread that failed.

Nobody knows yet whether an error will be caught, and frameworks catch hundreds on purpose. So the counters
and the stack are read every time, and each costly part only while its `_Budget` lasts. What the fatal error
missed is made up at the job's end, when its traceback still keeps everything alive.
"""

from __future__ import annotations

import contextlib
import re
from collections import deque
from types import FrameType
from typing import Callable, Iterator

from ..agent import channel
from ..agent.stdlib import posix, time
from ..frameworks import driver
from ..frameworks.adapter import Pool
from . import inspection, stacks, store, summary, survey
from .advice import advice_for
from .causes import Report, cause_of
from .endings import Ending, Endings, message_of
from .handoff import Call, Handoff

_VERSION = 1
# In place of an ordinal, this asks the agent's thread to complete the report.
_CONCLUDE = -1
_INSPECTION_SECONDS, _LAST_INSPECTION_SECONDS = 1.2, 8.0
# Another thread may fail and recover between a fatal error and the job's end.
_REMEMBERED = 8
_NOT_INSPECTED = {"holders": None, "activations": None}
_FOR_MONITORS = "version pid start time_ms command gpu_uuid fatal errors requested cause advice".split()
# A GPU with more than this free is no evidence of anything, when the size of the request is not known.
_FULL = 1 << 30
_REQUESTED = re.compile(r"(?:allocating|Tried to allocate|Requested +:) ([\d,.]+) (bytes|KiB|MiB|GiB)")
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


class _Budget:
    """Lets one kind of work take `seconds` at once, and in the long run a fiftieth of the time."""

    def __init__(self, seconds: float) -> None:
        self._most = self._left = seconds
        self._since, self._last_cost = time.monotonic(), 0.0

    def allows(self) -> bool:
        now = time.monotonic()
        self._left, self._since = min(self._left + (now - self._since) / 50, self._most), now
        return self._left >= min(self._last_cost, self._most)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._last_cost = time.monotonic() - started
            self._left -= self._last_cost


class Recorder:
    """`pools` reads the allocators' counters, and `publish` puts `section` into the channel."""

    def __init__(
        self, rings: Iterator[object], pools: Callable[[], list[Pool]], publish: Callable[[], None]
    ) -> None:
        self._pools, self._publish = pools, publish
        self.handoff = Handoff(rings)
        self.endings = Endings(self._ask_to_conclude, self._is_stalled)
        self.section = b""
        self._identity = {"pid": posix.getpid(), "start": channel.start_time("self"), "rank": channel.rank()}
        self._reports: deque[Report] = deque(maxlen=_REMEMBERED)
        self._errors = self._allocations = 0
        self._unsaved: Report | None = None
        self._survey: tuple[int, survey.Survey] | None = None
        self._surveys, self._inspections, self._saves = _Budget(0.1), _Budget(0.6), _Budget(0.1)
        self._ending: Ending | None = None
        self._summary = ""

    def serve(self) -> bool:
        """Call whenever the agent wakes. Returns whether a thread was waiting."""
        # A report that cannot be taken is lost, and nothing else is.
        with self.handoff.held() as call, contextlib.suppress(Exception):
            if call is not None and call.ordinal == _CONCLUDE:
                self._conclude(call.thread)
            elif call is not None:
                self._record(call)
            if self._unsaved is not None and self._saves.allows():
                self.save()
        return call is not None

    def save(self) -> None:
        """Explains the latest error and hands it on, if that has been put off."""
        report, self._unsaved = self._unsaved, None
        if report is None:
            return
        with self._saves.spending(), contextlib.suppress(Exception):
            report["errors"], report["cause"] = self._errors, cause_of(report)
            report["advice"] = advice_for(report)
            report["text"] = summary.lines(report)
            self.section = channel.oom_section({key: report[key] for key in _FOR_MONITORS})
            self._publish()
            # A job that gives up waiting for a hung disk still has this to print.
            self._summary = summary.for_standard_error(report, is_saved=False)
            if store.save(report):
                self._summary = summary.for_standard_error(report, is_saved=True)

    def _record(self, call: Call) -> None:
        self.endings.follow()
        pool = next(pool for pool in self._pools() if pool.ordinal == call.ordinal and _is_pytorch(pool))
        frames = stacks.frames_of(call.thread)
        report = self._report(pool, call.requested, call, [(frame, frame.f_lineno) for frame in frames])
        alike = next((earlier for earlier in reversed(self._reports) if _is_alike(earlier, report)), None)
        self._remember(report)
        if self._inspections.allows():
            with self._inspections.spending():
                report.update(inspection.inspect(call.thread, frames, _INSPECTION_SECONDS, is_late=False))
        elif alike is not None:
            report.update({key: alike[key] for key in _NOT_INSPECTED})

    def _remember(self, report: Report) -> None:
        self._errors += 1
        self._allocations = sum(pool.allocations for pool in self._pools())
        self._reports.append(report)
        self._unsaved = report

    def _report(
        self, pool: Pool, requested: int | None, call: Call | None, lines: list[tuple[FrameType, int]]
    ) -> Report:
        held = pool.live + pool.cached
        if call is None or self._survey is None or self._survey[0] != pool.ordinal or self._surveys.allows():
            with self._surveys.spending():
                self._survey = (pool.ordinal, survey.take(pool.device, pool.live, held))
        around = self._survey[1]
        total = driver.total_memory(pool.ordinal)
        memory = {
            "live": pool.live,
            "cached": pool.cached,
            "other": around.other,
            "free": call.free if call else around.free,
            "total": total,
            "limit": call.allowed if call and call.allowed < total else None,
        }
        return {
            "version": _VERSION,
            **self._identity,
            "host": posix.uname().nodename,
            "time_ms": time.time_ns() // 1_000_000,
            "command": survey.command_of(posix.getpid()),
            "gpu_uuid": around.uuid,
            "ordinal": pool.ordinal,
            "backend": pool.backend,
            "expandable": pool.expandable,
            "fatal": False,
            "requested": requested,
            "memory": memory,
            "neighbours": around.neighbours,
            "trend": around.trend,
            **stacks.describe(lines),
            **_NOT_INSPECTED,
        }

    def _is_stalled(self) -> bool:
        return bool(self._reports) and self._allocations == sum(pool.allocations for pool in self._pools())

    def _ask_to_conclude(self, ending: Ending) -> str:
        """Runs on the job's thread, which is held like one that has failed."""
        self._ending, self._summary = ending, ""
        try:
            self.handoff.observer(_CONCLUDE, 0, 0, 0)
        finally:
            self._ending = None
        return self._summary

    def _conclude(self, thread: int) -> None:
        if self._ending is None:
            return
        # Left there, it would be named as a holder.
        (error, is_fatal), self._ending = self._ending, None
        lines = stacks.lines_of(error.__traceback__) if error else []
        report = self._observed(error, lines) or (error and self._unobserved(message_of(error), lines))
        if not report:
            return
        report.update(fatal=is_fatal, ended_cell=not is_fatal)
        self._unsaved = report
        # A job that has tidied up on its way out would show something else than the error's holders.
        live, now = (
            report["memory"]["live"],
            sum(pool.live for pool in self._pools() if pool.ordinal == report["ordinal"]),
        )
        if _explained(report) * 10 < live * 9 and now * 4 >= live * 3:
            late = inspection.inspect(
                thread, [frame for frame, _ in lines], _LAST_INSPECTION_SECONDS, is_late=True
            )
            if _explained(late) > _explained(report) + live // 20:
                report.update(late)
        self.save()

    def _observed(self, error: BaseException | None, lines: list[tuple[FrameType, int]]) -> Report | None:
        if not self._reports or (error and not message_of(error).startswith("CUDA out of memory")):
            return None
        innermost = stacks.describe(lines)["stack"][:1]
        raised = (report for report in reversed(self._reports) if report["stack"][:1] == innermost)
        return next(raised, self._reports[-1])

    def _unobserved(self, message: str, lines: list[tuple[FrameType, int]]) -> Report | None:
        """For an error that no observer hears of, such as CuPy's, or CUDA's own on making a context."""
        is_cupy = message.startswith("Out of memory allocating")
        pools = [pool for pool in self._pools() if (pool.backend == "cupy" if is_cupy else _is_pytorch(pool))]
        pools = [pool for pool in pools if pool.live + pool.cached] or pools
        if len(pools) != 1:
            return None  # There is no telling which GPU it was.
        asked = _REQUESTED.search(message)
        requested = int(float(asked[1].replace(",", "")) * _UNITS[asked[2]]) if asked else None
        report = self._report(pools[0], requested, None, lines)
        free = report["memory"]["free"]
        if free is None or free >= max(requested or 0, _FULL):
            return None  # Whatever was short has been freed since, and the figures would mislead.
        self._remember(report)
        return report


def _is_pytorch(pool: Pool) -> bool:
    return pool.backend.startswith(("pytorch", "vramscope"))


def _explained(report: Report) -> int:
    holders = report.get("holders")
    return sum(holders["by_kind"].values()) if holders else 0


def _is_alike(earlier: Report, report: Report) -> bool:
    """Whether the earlier error's holders can stand for this one's."""
    is_same_place = (earlier["ordinal"], earlier["stack"]) == (report["ordinal"], report["stack"])
    return bool(
        is_same_place and earlier["holders"] and earlier["memory"]["live"] == report["memory"]["live"]
    )
