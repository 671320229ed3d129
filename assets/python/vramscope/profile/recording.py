"""Records a job's allocations, and keeps the profile of the highest peak that it has seen.

PyTorch keeps the latest events in a ring. Each `look` reads that ring, which stalls the job, so the caller says when.
"""

from __future__ import annotations

import contextlib
import sys
from functools import partial
from typing import Any

from .._runtime import cpython, log, malloc, threads
from .._runtime.stdlib import posix, time
from .._runtime.work import RefusedError, Rest, TimeLimit
from ..frameworks import driver, nvml, system_memory
from ..frameworks.torch import counters, fraction, history
from ..holders.scanner import Scanner
from . import estimate, peak, secrets, survey, trace

EVENTS, _MOST_EVENTS = 24_000, 120_000
_FIRST_ALLOCATIONS = 2_000
_USUAL_SECONDS, _LONGEST_SECONDS = 10.0, 60.0
_USUAL_LOOKS, _MOST_URGENT_LOOKS = 4, 24
# A trace whose peak is after this share of its events may be in the middle of a long forward pass.
_STILL_RISING = 0.95
_POLL_SECONDS, _SCAN_SECONDS, _FORWARD_SECONDS = 0.01, 8.0, 3.0
_BREATH_SECONDS = 0.25
# Looks may take this share of the job's time, once the first few are done.
_SHARE = 0.04
_RECORDING = "it is recording its allocations already; give the snapshot that it dumps to `vramscope peak`"
# With unified memory a batch leaves this share of it, since a system with none left stalls or kills processes.
_SYSTEM_SHARE = 0.05


def allocations() -> int:
    return counters.total("allocation", "allocated")


def _allocations_by_device() -> list[int]:
    return [stats["allocation"]["all"]["allocated"] for stats in counters.by_ordinal()]


class Recording:
    def __init__(self, rest: Rest, events: int = EVENTS) -> None:
        history.require("record a profile")
        shared = history.History.current
        if history.is_recording() and not shared:
            raise RefusedError(_RECORDING)
        self._wording, self._rest = secrets.Masked(), rest
        self._events, self._history, self._is_shared = events, shared or history.History(events), bool(shared)
        self._at_start = _allocations_by_device()
        self._is_in_step = False
        self._highest: trace.Trace | None = None
        # Its peak, which takes a pass over all of its events to find.
        self.peak = 0
        self._survey: dict[str, Any] | None = None
        # Those of the highest peak's trace, and the most that any look has seen.
        self._steps = self._most_steps = 0
        # Whether the last look saw every allocation since the start.
        self.is_whole = True
        # When the next look is due, if the job is not to be slowed.
        self.next_look = 0.0

    def close(self) -> None:
        if not self._is_shared:
            self._history.close()

    def check(self) -> None:
        self._history.check()

    def look(self) -> bool:
        """Returns whether it has found a higher peak, or the same one with more steps around it."""
        started = time.monotonic()
        least, snapshot, most = self._made(), self._history.snapshot(), self._made()
        kept = [
            [at for at, it in enumerate(each) if it["action"] == "alloc"]
            for each in snapshot["device_traces"]
        ]
        self.is_whole = all(len(places) >= count for places, count in zip(kept, least))
        # A shared recording began earlier.
        for events, places, count in zip(snapshot["device_traces"], kept, most) if self._is_shared else ():
            del events[: [*places, len(events)][max(len(places) - count, 0)]]
        found = trace.highest(snapshot)
        snapshot.clear()
        steps, peak = len(found.step_starts()), found.live_at(found.peak())
        is_alike = abs(peak - self.peak) <= trace.ALIKE * peak and min(steps, 3) != min(self._steps, 3)
        is_better = self._highest is None or (steps > self._steps if is_alike else peak > self.peak)
        if is_better:
            self._highest, self._steps, self.peak = found, steps, peak
        self._most_steps = max(self._most_steps, steps)
        self._is_in_step = trace.BACKWARD in found.phases or _is_rising(found)
        # The ring has wrapped, and is too short for a step.
        if (
            steps < 2
            and self._is_in_step
            and not self._is_shared
            and sum(map(len, kept)) * 4 > self._events < _MOST_EVENTS
        ):
            self._history.close()
            self._events, self._history = _MOST_EVENTS, history.History(_MOST_EVENTS)
        malloc.trim()
        self.next_look = started + (time.monotonic() - started) / _SHARE
        return is_better

    def _made(self) -> list[int]:
        """Each device's allocations since the start."""
        return [now - before for now, before in zip(_allocations_by_device(), self._at_start)]

    def scan(self, waits_for_forward: bool) -> None:
        """In a forward pass it also learns the batch and the shapes. A later scan replaces one only if it does too."""
        waits_for_forward &= self._highest is not None and trace.FORWARD in self._highest.phases
        waits_for_forward &= cpython.has_gil()  # Without it, a running thread's stack cannot be read.
        limit, (low, high) = TimeLimit(_FORWARD_SECONDS * waits_for_forward), self._middle_of_forward()
        for _ in range(1 + 2 * waits_for_forward):
            while limit.left() > 0 and not (_is_in_forward() and (low <= live() <= high or limit.left() < 1)):
                self._rest(0.001)
            with log.Attempt("scan a job for its profile"):
                read = partial(survey.read, wording=self._wording)
                found = Scanner(read, time.time() + _SCAN_SECONDS, self._rest, garbage=False).answer
                self._survey = _merged(self._survey, found)
            is_training = self._highest is not None and trace.BACKWARD in self._highest.phases
            if limit.left() <= 0 or _worth(self._survey) > is_training:
                break

    def _middle_of_forward(self) -> tuple[float, float]:
        """The live bytes at which a pass has run enough layers to show its tensors, and is not about to end."""
        found = self._highest
        levels = (
            sorted(it for it, phase in zip(found.live, found.phases) if phase == trace.FORWARD)
            if found
            else []
        )
        return (levels[len(levels) // 3], levels[len(levels) * 5 // 6]) if levels else (0, 0)

    def profile(self) -> dict[str, Any]:
        assert self._highest is not None
        most, is_limited, other = _room(self._highest.device)
        found = peak.describe(self._highest, self._survey or survey.NOTHING, most)
        found["peak"]["used"] = None if other is None else found["peak"]["held"] + other
        found["batch"]["unified"] = self._highest.device in driver.unified
        found["batch"]["limited"] = is_limited
        found["counter_peak"] = counter_peak(self._highest.device)
        return {**found, "command": secrets.own_command(), "time_ms": time.time_ns() // 1_000_000}

    def watch(self, seconds: float | None) -> None:
        """For that long, or else until it has seen whole steps that reach the job's own highest."""
        if self._watch(seconds or _USUAL_SECONDS, seconds is None) or seconds:
            return
        if self._most_steps < 2 and self._is_in_step:
            self._watch(_LONGEST_SECONDS - _USUAL_SECONDS, may_end=True)

    def _watch(self, seconds: float, may_end: bool) -> bool:
        """Returns whether it has seen enough."""
        limit, looks = TimeLimit(seconds), 0
        # Since the last look: the most live bytes that a poll saw, and the most that the job's counter said.
        polled, counted, is_settled = 0, 0, False
        due = allocations() + _FIRST_ALLOCATIONS
        while limit.left() > 0:
            self._rest(_POLL_SECONDS)
            self.check()
            polled, counted = max(polled, live()), max(counted, counter_peak(None))
            has_shape = self._most_steps >= 3 or (
                looks >= _USUAL_LOOKS and not (self._is_in_step and self._most_steps < 2)
            )
            is_settled = has_shape and counted <= (1 + trace.ALIKE) * self.peak
            if may_end and self._most_steps >= 2 and (is_settled or looks >= _USUAL_LOOKS):
                return True
            # A rare high, such as a server's largest request, must be read before the ring wraps.
            is_urgent = looks < (_USUAL_LOOKS * may_end if polled <= self.peak else _MOST_URGENT_LOOKS)
            if not is_settled and allocations() >= due and (is_urgent or time.monotonic() >= self.next_look):
                looks, made, polled, counted = looks + 1, allocations(), 0, 0
                self.look()
                # Each allocation makes three events, and successive looks overlap.
                due = made + min(_FIRST_ALLOCATIONS << looks, self._events // 4)
        if not is_settled:
            self.look()
        return False


def counter_peak(device: int | None) -> int:
    """PyTorch's own, of the sizes that were asked for. With no device, the highest of them all."""
    peaks = [_requested(stats)["peak"] for stats in counters.by_ordinal()]
    return int(max(peaks, default=0) if device is None else peaks[device])


def _room(device: int) -> tuple[int | None, bool, int | None]:
    """The most that the allocator could have, whether its fraction decides that, and what the driver charges beyond it."""
    held = counters.by_ordinal()[device]["reserved_bytes"]["all"]["current"]
    reading = nvml.read(driver.device_uuids()[device])
    used = (reading.used or {}).get(posix.getpid())
    total, free = driver.total_memory(device), reading.free
    if device in driver.unified and (left := system_memory.left(total - held)):
        free = max(left.available - int(_SYSTEM_SHARE * total), 0)
    if not held or free is None:
        return None, False, None
    # Releases before 2.6 do not tell their fraction, and some select the device to do so.
    with driver.on_device(device):
        share = getattr(sys.modules["torch"]._C, "_cuda_getMemoryFraction", fraction.of)(device)
    limit = int(share * total)
    return min(held + free, limit), share < 1 and limit < held + free, used and max(used - held, 0)


def record(seconds: float | None, rest: Rest) -> dict[str, Any]:
    """The answer to the request for a peak."""
    with contextlib.closing(Recording(rest)) as recording:
        recording.watch(seconds)
    recording.scan(waits_for_forward=True)
    # Each of the two holds up the job, so they had better not fall in one step.
    rest(_BREATH_SECONDS)
    return recording.profile()


def _is_rising(found: trace.Trace) -> bool:
    return bool(found.live) and found.live.index(max(found.live)) > _STILL_RISING * len(found.live)


def live() -> int:
    """On the fullest device."""
    return max((_requested(stats)["current"] for stats in counters.by_ordinal()), default=0)


def _requested(stats: dict[str, Any]) -> dict[str, int]:
    figures: dict[str, int] = stats.get("requested_bytes", stats["allocated_bytes"])["all"]
    return figures


def _is_in_forward() -> bool:
    return any(line.function == "_call_impl" for each in threads.idents() for line in threads.stack_of(each))


def _worth(found: dict[str, Any] | None) -> int:
    """1 for a scan in a forward pass, and 2 if that is one of training and not of an evaluation in between."""
    facts = found and found["facts"]
    if not facts or not facts["batch"] or facts["phase"] != "forward":
        return 0
    return 1 + estimate.trains(facts)


def _merged(earlier: dict[str, Any] | None, later: dict[str, Any]) -> dict[str, Any]:
    """By the end of a run, its model may be gone."""
    if earlier is None:
        return later
    keeps = _worth(earlier) > _worth(later)
    return {
        **(earlier if keeps or not later["modules"] else later),
        "blocks": {**earlier["blocks"], **later["blocks"]},
    }
