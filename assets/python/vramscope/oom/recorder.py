"""Takes the report of each error on the agent's thread, while `handoff` holds the thread that failed.

Nobody knows yet whether an error will be caught, and frameworks catch hundreds on purpose. So the counters
and the stack are read every time, and each costly part only while its `_Budget` lasts. What the fatal error
missed is made up at the job's end, when its traceback still keeps everything alive.
"""

from __future__ import annotations

import contextlib
from collections import deque
from typing import Callable, Iterator

from .. import channel
from .._runtime import log, proc
from .._runtime.files import is_library
from .._runtime.stdlib import environ, posix, time
from .._runtime.threads import Line
from ..frameworks import driver, registry, system_memory
from ..frameworks.base import Pool
from ..frameworks.torch.adapter import TorchAdapter
from ..frameworks.torch.description import OBSERVED_MESSAGE
from ..profile import facts
from ..profile.calls import Running
from . import inspection, stacks, store, summary, surroundings, unattached, verdict
from .endings import Ending, Endings
from .errors import Failure
from .figures import Figures, Report
from .handoff import Call, Handoff
from .peaks import Peaks

_VERSION = 1
# In place of an ordinal, this asks the agent's thread to complete the report.
_CONCLUDE = -1
_INSPECTION_SECONDS, _LAST_INSPECTION_SECONDS = 1.2, 6.0
# How far an inspection may overrun.
_SPARE_SECONDS = 6.0
# Another thread may fail and recover between a fatal error and the job's end.
_REMEMBERED = 64
# Errors may be of one step if they are this close, and have this many of their outermost frames in common.
_TOGETHER_MS, _CALLERS = 30_000, 2
_NOT_INSPECTED = {"holders": None, "activations": None, "step": None}
_FOR_MONITORS = (
    "version pid start time_ms command gpu_uuid fatal errors requested cause culprit advice".split()
)
# A GPU with more than this free is no evidence of anything, when the size of the request is not known.
_FULL = 1 << 30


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
        self.peaks = Peaks()
        task = [environ.get(name, b"") for name in (b"SLURM_ARRAY_JOB_ID", b"SLURM_ARRAY_TASK_ID")]
        self._identity = {
            "pid": posix.getpid(),
            "start": proc.stat("self").start_time,
            "rank": channel.rank(),
            "slurm_job": environ.get(b"SLURM_JOB_ID", b"").decode(errors="replace") or None,
            "slurm_task": b"_".join(task).decode(errors="replace") if all(task) else None,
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
        self.endings.listen()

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
            report.update(verdict.judge(report), errors=self._errors)
            report.update(text=summary.lines(report), details=summary.details(report))
            self.section = channel.oom_section({key: report[key] for key in _FOR_MONITORS})
            self._publish()
            # A job that gives up waiting for a hung disk still has this to print.
            self._summary = summary.for_standard_error(report, is_saved=False)
            if store.save(report):
                self._summary = summary.for_standard_error(report, is_saved=True)

    def _record(self, call: Call) -> None:
        self.endings.follow()
        pool = next(pool for pool in self._pools() if pool.ordinal == call.ordinal and _is_pytorch(pool))
        lines = stacks.lines_of_thread(call.thread, self.handoff.frame(call))
        report = self._report(pool, call.requested, call, lines)
        if pool.backend == "pytorch" and Figures(report).is_much(pool.cached):
            with log.Attempt("find where the cache is stuck"):
                self._add_private_pools(report, pool)
        alike = next((earlier for earlier in reversed(self._reports) if _is_alike(earlier, report)), None)
        self._remember(report)
        if self._inspections.allows():
            with self._inspections.spending():
                report.update(self._inspect(call, report, list, _INSPECTION_SECONDS))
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
        pools = [each for each in self._pools() if each.ordinal == pool.ordinal and each.live + each.cached]
        held = sum(each.live + each.cached for each in pools)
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
            "limit": call.allowed if call and call.allowed < total else pool.limit,
            "unified": pool.ordinal in driver.unified,
            "page_cache": 0,
        }
        if memory["unified"] and (left := system_memory.left(total - held, call.free if call else None)):
            memory.update(free=left.available, page_cache=left.page_cache)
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
            "pools": [{"backend": each.backend, "live": each.live, "cached": each.cached} for each in pools],
            "outside_allocator": False,
            "neighbours": around.neighbours,
            "more_neighbours": around.more_neighbours,
            "sharing": around.sharing,
            "children": around.children,
            "usual_peak": self.peaks.usual(pool),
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
        # A library's worker thread has none of the user's lines, but the traceback of the thread that waited has.
        if all(is_library(each["file"]) for each in report["stack"]) and not failure.is_remote:
            report.update(stacks.describe(failure.lines))
        self._inspect_late(call, report)
        with log.Attempt("read the split of neighbours that are not attached"):
            unattached.add_splits(report)
        self.save()

    def _inspect_late(self, call: Call, report: Report) -> None:
        """Makes up for an inspection that there was no time for, unless the job has tidied up on its way out."""
        live = sum(pool["live"] for pool in report["pools"])
        now = sum(pool.live for pool in self._pools() if pool.ordinal == report["ordinal"])
        if now * 3 >= live if not report["step"] else _explained(report) * 10 < live * 8 <= now * 10:
            late = self._inspect(call, report, self._take_traceback, _LAST_INSPECTION_SECONDS)
            is_better = _explained(late) > _explained(report) + live // 20 or (
                late.get("step") and not report["step"]
            )
            if is_better and not _has_moved_model(late):
                report.update(late)
        # cuDNN fails on purpose, and so an earlier error of the same step may have had the time.
        for earlier in reversed(self._reports) if not report["step"] else ():
            if earlier["step"] and _is_same_step(earlier, report):
                report["step"] = facts.with_live({**earlier["step"], "operation": {}, "request": None}, live)
                report.update(holders=earlier["holders"], activations=earlier["activations"])
                break

    def _take_traceback(self) -> list[Running]:
        # Left there, the exception would be named as a holder.
        ending, self._ending = self._ending, None
        entries = stacks.entries(ending.error.__traceback__ if ending else None)
        return [(entry.tb_frame, entry.tb_lasti) for entry in entries][::-1]

    def _inspect(
        self, call: Call, report: Report, ended: Callable[[], list[Running]], seconds: float
    ) -> Report:
        """The frames are taken only if their thread will be held for longer than they are needed."""
        if not self.handoff.holds(call, seconds + _SPARE_SECONDS):
            return {}
        live = sum(pool["live"] for pool in report["pools"])
        return inspection.inspect(call.thread, ended(), report["requested"] or 0, live, seconds)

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
        # Threads that share a GPU fail one after another, and only the first finds them all at work.
        crowded = [each for each in self._reports if each["step"] and each["step"]["passes"] > 1]
        crowded = [each for each in crowded if self._reports[-1]["time_ms"] - each["time_ms"] < _TOGETHER_MS]
        if crowded and at_its_line and at_its_line[0]["ordinal"] == crowded[0]["ordinal"]:
            return max(crowded, key=lambda each: each["step"]["passes"])
        if at_its_line:
            return at_its_line[0]
        return None if failure.is_quoted and self._has_gone_on() else self._reports[-1]

    def _unobserved(self, failure: Failure) -> Report | None:
        """For an error that no observer hears of, such as another framework's, or CUDA's own on making a context."""
        raiser, is_outside = failure.raiser()
        pools = [pool for pool in self._pools() if pool.backend in raiser.backends]
        pools = [pool for pool in pools if pool.live + pool.cached] or pools
        reports = [self._report(pool, failure.requested(), None, failure.lines) for pool in pools]
        # Where enough is free, whatever was short has been freed since, or this is not the GPU.
        reports = [each for each in reports if _is_short(each, is_outside)]
        if len(reports) != 1:
            return None
        failed = next(pool for pool in pools if pool.ordinal == reports[0]["ordinal"])
        reports[0].update(outside_allocator=is_outside, freed_since=0 if is_outside else failed.releasable)
        self._remember(reports[0])
        return reports[0]


def _is_short(report: Report, is_outside: bool) -> bool:
    memory, requested = report["memory"], report["requested"] or 0
    if memory["free"] is None:
        return False
    if memory["limit"] and not is_outside and memory["live"] + memory["cached"] + requested > memory["limit"]:
        return True
    return bool(memory["free"] < max(requested, _FULL))


def _is_pytorch(pool: Pool) -> bool:
    return pool.backend in registry.ALL["torch"].backends


def _explained(report: Report) -> int:
    holders = report.get("holders")
    return sum(holders["by_kind"].values()) if holders else 0


def _has_moved_model(inspected: Report) -> bool:
    """Lightning moves the model to the CPU before it passes an error on."""
    step = inspected.get("step") or {"model": None}
    return bool(step["model"] and step["phase"] != "loading" and not step["model"]["on_device"])


def _is_same_step(earlier: Report, report: Report) -> bool:
    is_same_pass = all(earlier[key] == report[key] for key in ("ordinal", "phase"))
    is_same_caller = earlier["stack"][-_CALLERS:] == report["stack"][-_CALLERS:]
    return is_same_pass and is_same_caller and report["time_ms"] - earlier["time_ms"] < _TOGETHER_MS


def _is_alike(earlier: Report, report: Report) -> bool:
    """Whether the earlier error's holders can stand for this one's."""
    is_same_place = (earlier["ordinal"], earlier["stack"]) == (report["ordinal"], report["stack"])
    is_same_size = earlier["memory"]["live"] == report["memory"]["live"]
    return is_same_place and is_same_size and bool(earlier["holders"])
