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

from .. import channel
from .._runtime import log, proc
from .._runtime.atomic import Line
from .._runtime.stdlib import posix, time
from ..frameworks import driver, registry
from ..frameworks.base import Pool
from ..frameworks.torch.adapter import TorchAdapter
from ..frameworks.torch.description import OBSERVED_MESSAGE
from . import inspection, stacks, store, summary, surroundings
from .advice import advice_for
from .causes import Report, cause_of
from .endings import Ending, Endings
from .errors import Failure
from .handoff import Call, Handoff

_VERSION = 1
# In place of an ordinal, this asks the agent's thread to complete the report.
_CONCLUDE = -1
_INSPECTION_SECONDS, _LAST_INSPECTION_SECONDS = 1.2, 8.0
# How far an inspection may overrun.
_SPARE_SECONDS = 3.0
# Another thread may fail and recover between a fatal error and the job's end.
_REMEMBERED = 16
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
        self.endings = Endings(self._ask_to_conclude, self._has_gone_on)
        self.section = b""
        self._identity = {
            "pid": posix.getpid(),
            "start": proc.stat("self").start_time,
            "rank": channel.rank(),
        }
        self._reports: deque[Report] = deque(maxlen=_REMEMBERED)
        self._errors = self._allocations = 0
        self._unsaved: Report | None = None
        self._around: tuple[int, surroundings.Surroundings] | None = None
        # The ordinal and the cache of the last error that looked fragmented, and where that cache was.
        self._stuck: tuple[tuple[int, int], dict[str, int]] | None = None
        self._snapshots = _Budget(0.2)
        self._lookups, self._inspections, self._saves = _Budget(0.1), _Budget(0.6), _Budget(0.1)
        self._ending: Ending | None = None
        self._summary = ""

    def serve(self) -> bool:
        """Call whenever the agent wakes. Returns whether a thread was waiting."""
        # A report that cannot be taken is lost, and nothing else is.
        with self.handoff.held() as call, log.Attempt("take an out-of-memory report"):
            if call is not None and call.ordinal == _CONCLUDE:
                self._conclude(call)
            elif call is not None:
                self._record(call)
                self.handoff.note_taken()
            if self._unsaved is not None and self._saves.allows():
                self.save()
        return call is not None

    def save(self) -> None:
        """Explains the latest error and hands it on, if that has been put off."""
        report, self._unsaved = self._unsaved, None
        if report is None:
            return
        with self._saves.spending(), log.Attempt("write an out-of-memory report"):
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
        report = self._report(pool, call.requested, call, stacks.lines_of_thread(call.thread))
        if pool.backend == "pytorch" and cause_of(report) == "fragmented":
            with log.Attempt("find where the cache is stuck"):
                self._add_private_pools(report, pool)
        alike = next((earlier for earlier in reversed(self._reports) if _is_alike(earlier, report)), None)
        self._remember(report)
        if self._inspections.allows():
            with self._inspections.spending():
                report.update(self._inspect(call, lambda: stacks.frames_of(call.thread), _INSPECTION_SECONDS))
        elif alike is not None:
            report.update({key: alike[key] for key in _NOT_INSPECTED})

    def _add_private_pools(self, report: Report, pool: Pool) -> None:
        key = (pool.ordinal, pool.cached)
        if self._snapshots.allows():
            with self._snapshots.spending():
                cache = (TorchAdapter().snapshot() or {}).get(pool.ordinal)
            # The allocator has just released all that it could, so nothing is in doubt.
            other = cache.in_private_pools + cache.in_doubt if cache else 0
            self._stuck = cache and (key, {"graphs": cache.in_graph_pools, "other": other})
        report["private_pools"] = self._stuck[1] if self._stuck and self._stuck[0] == key else None
        report["expandable"] = any(each.expandable for each in self._pools() if each.ordinal == pool.ordinal)

    def _remember(self, report: Report) -> None:
        self._errors += 1
        self._allocations = sum(pool.allocations for pool in self._pools())
        self._reports.append(report)
        self._unsaved = report

    def _report(self, pool: Pool, requested: int | None, call: Call | None, lines: list[Line]) -> Report:
        held = pool.live + pool.cached
        if call is None or self._around is None or self._around[0] != pool.ordinal or self._lookups.allows():
            with self._lookups.spending():
                self._around = (pool.ordinal, surroundings.take(pool.device, pool.live, held))
        around = self._around[1]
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
            "command": around.command,
            "gpu_uuid": around.uuid,
            "ordinal": pool.ordinal,
            "backend": pool.backend,
            "expandable": pool.expandable,
            "private_pools": None,
            "fatal": False,
            "requested": requested,
            "memory": memory,
            "neighbours": around.neighbours,
            "trend": around.trend,
            **stacks.describe(lines),
            **_NOT_INSPECTED,
        }

    def _has_gone_on(self) -> bool:
        return bool(self._reports) and self._allocations != sum(pool.allocations for pool in self._pools())

    def _ask_to_conclude(self, ending: Ending) -> str:
        """Runs on the job's thread, which is held like one that has failed."""
        self._ending, self._summary = ending, ""
        if ending.is_fatal:
            self.handoff.wait_in_full()
        try:
            self.handoff.observer(_CONCLUDE, 0, 0, 0)
        finally:
            self._ending = None
        return self._summary

    def _conclude(self, call: Call) -> None:
        # The exception stays where it is, so that it is not ours to free should its thread stop waiting.
        if self._ending is None:
            return
        failure, is_fatal = self._ending.failure, self._ending.is_fatal
        report = self._observed(failure) or self._unobserved(failure)
        if not report:
            return
        report.update(fatal=is_fatal, ended_cell=not is_fatal)
        self._unsaved = report
        # A job that has tidied up on its way out would show something else than the error's holders.
        live = report["memory"]["live"]
        now = sum(pool.live for pool in self._pools() if pool.ordinal == report["ordinal"])
        if _explained(report) * 10 < live * 9 and now * 4 >= live * 3:
            late = self._inspect(call, self._take_traceback, _LAST_INSPECTION_SECONDS)
            if _explained(late) > _explained(report) + live // 20:
                report.update(late)
        self.save()

    def _take_traceback(self) -> list[FrameType]:
        # Left there, the exception would be named as a holder.
        ending, self._ending = self._ending, None
        entries = stacks.entries(ending.error.__traceback__ if ending else None)
        return [entry.tb_frame for entry in entries][::-1]

    def _inspect(self, call: Call, frames: Callable[[], list[FrameType]], seconds: float) -> Report:
        """The frames are taken only if their thread will be held for longer than they are needed."""
        if not self.handoff.holds(call, seconds + _SPARE_SECONDS):
            return {}
        return inspection.inspect(call.thread, frames(), seconds, is_late=call.ordinal == _CONCLUDE)

    def _observed(self, failure: Failure) -> Report | None:
        """The report that was taken when this error happened."""
        if not self._reports or not failure.message.startswith(OBSERVED_MESSAGE):
            return None
        innermost = stacks.describe(failure.lines)["stack"][:1]
        at_its_line = [report for report in reversed(self._reports) if report["stack"][:1] == innermost]
        if failure.is_remote:
            return at_its_line[0] if at_its_line and not self._has_gone_on() else None
        # Replicas of one model fail at the same line, each on its own GPU.
        at_its_line.sort(key=lambda report: report["ordinal"] != failure.ordinal)
        if at_its_line:
            return at_its_line[0]
        return None if failure.is_quoted and self._has_gone_on() else self._reports[-1]

    def _unobserved(self, failure: Failure) -> Report | None:
        """For an error that no observer hears of, such as another framework's, or CUDA's own on making a context."""
        raiser = next(each for each in registry.ALL.values() if failure.message.startswith(each.oom_messages))
        pools = [pool for pool in self._pools() if pool.backend in raiser.backends]
        pools = [pool for pool in pools if pool.live + pool.cached] or pools
        if len(pools) != 1:
            return None  # There is no telling which GPU it was.
        asked = _REQUESTED.search(failure.message)
        requested = int(float(asked[1].replace(",", "")) * _UNITS[asked[2]]) if asked else None
        report = self._report(pools[0], requested, None, failure.lines)
        free = report["memory"]["free"]
        if free is None or free >= max(requested or 0, _FULL):
            return None  # Whatever was short has been freed since, and the figures would mislead.
        self._remember(report)
        return report


def _is_pytorch(pool: Pool) -> bool:
    return pool.backend in registry.ALL["torch"].backends


def _explained(report: Report) -> int:
    holders = report.get("holders")
    return sum(holders["by_kind"].values()) if holders else 0


def _is_alike(earlier: Report, report: Report) -> bool:
    """Whether the earlier error's holders can stand for this one's."""
    is_same_place = (earlier["ordinal"], earlier["stack"]) == (report["ordinal"], report["stack"])
    is_same_size = earlier["memory"]["live"] == report["memory"]["live"]
    return is_same_place and is_same_size and bool(earlier["holders"])
