"""Looks around at the moment of an error: who else is on the GPU, and how this job's memory had been moving.

A neighbour's split is read from its channel, where it has one and is the same user's. This job's history is
read from its own, which under `--allocator` is the allocator's. Nothing is written to either.
"""

from __future__ import annotations

import contextlib
import pwd
from typing import Any, NamedTuple, Sequence

from .. import channel, native
from .._runtime import capi, proc
from .._runtime.stdlib import posix
from ..frameworks import nvml
from ..profile import secrets

_MOST_NEIGHBOURS, _MOST_GENERATIONS = 8, 8
_MOST_COMMAND = 120
# As in the monitor's `findings::cache`.
_AT_REST_MS, _IDLE_MS, _NEGLIGIBLE, _HIGH_PEAK = 2_000, 60_000, 64 << 20, 1 << 30
_PARTS = 4
_user_of = capi.functions_of(pwd)["getpwuid"]


class Surroundings(NamedTuple):
    command: str
    uuid: str
    free: int | None
    # What the driver charges this process beyond its allocator.
    other: int | None
    neighbours: list[dict[str, Any]] | None
    # What the processes beyond those hold, and this job's descendants among them all.
    more_neighbours: int
    children: dict[str, int] | None
    trend: dict[str, int] | None
    # As `native.sharing` gives it.
    sharing: str | None


def take(device: bytes, live: int, held: int) -> Surroundings:
    """`held` is what all the job's pools have on that device."""
    reading = nvml.read(device)
    other = neighbours = children = None
    more = 0
    if reading.used is not None:
        own = posix.getpid()
        # In a container some drivers list the host's PIDs, and then only its size can show which is this one.
        is_translated = own in reading.used
        alike = [own] if is_translated else [pid for pid, used in reading.used.items() if used >= held]
        if (len(alike) == 1 and held) or is_translated:
            other = max(reading.used.pop(alike[0]) - held, 0)
        elif not held:
            other = 0  # It could not even make a context.
        if other is not None:
            largest = sorted(reading.used.items(), key=lambda item: -item[1])[:_MOST_NEIGHBOURS]
            neighbours = [_neighbour(pid, used, device, is_translated or not held) for pid, used in largest]
            more = sum(reading.used.values()) - sum(used for _, used in largest)
            sizes = [used for pid, used in reading.used.items() if is_translated and _descends_from(pid, own)]
            children = {"count": len(sizes), "used": sum(sizes)} if sizes else None
    scales = [scale for state in _states(posix.getpid()) for scale in channel.histories_in(state, device)]
    command = secrets.own_command()
    return Surroundings(
        command,
        reading.uuid,
        reading.free,
        other,
        neighbours,
        more,
        children,
        trend(scales, live),
        native.sharing(),
    )


def _descends_from(pid: int, ancestor: int) -> bool:
    with contextlib.suppress(OSError):
        for _ in range(_MOST_GENERATIONS):
            pid = proc.stat(pid).parent
            if pid in (ancestor, 0):
                return pid == ancestor
    return False


def trend(scales: list[tuple[int, Sequence[int]]], live: int) -> dict[str, int] | None:
    """The largest steady rise of the floor, at any scale. Loading a model is one step, and so is not steady."""
    trends = []
    for period_ms, floors in scales:
        length = len(floors) // _PARTS
        if length:
            window = floors[-length * _PARTS :]
            lows = [min(window[start : start + length]) << 20 for start in range(0, len(window), length)]
            rise = lows[-1] - lows[0]
            is_steady = all((after - before) * 10 >= rise for before, after in zip(lows, lows[1:]))
            rise = rise if is_steady and rise * 10 >= live else 0
            trends.append((rise, length * (_PARTS - 1) * period_ms))
    return dict(zip(("rise", "over_ms"), max(trends))) if trends else None


def _neighbour(pid: int, used: int, device: bytes, is_visible: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"pid": pid, "used": used}
    found.update(dict.fromkeys(("user", "command", "cached", "spare", "spare_exact")))
    if not is_visible:
        return found
    with contextlib.suppress(OSError, KeyError):
        uid = posix.stat(f"/proc/{pid}").st_uid
        found.update(command=secrets.command_of(pid, _MOST_COMMAND), user=str(uid))
        found["user"] = _user_of(uid).pw_name
    pools = [each for state in _states(pid) for each in channel.pools_in(state, device)]
    # Figures beyond the driver's are out of date.
    if pools and sum(pool.live + pool.cached for pool, _ in pools) <= used:
        found["cached"] = sum(pool.cached for pool, _ in pools)
        releasing = [pool for pool, _ in pools if pool.can_release]
        found["spare_exact"] = all(pool.releasable_exact for pool in releasing)
        found["releasable"] = sum(pool.releasable for pool in releasing)
        found["spare"] = spare(
            live=sum(pool.live for pool, _ in pools),
            cached=found["cached"],
            releasable=found["releasable"],
            peak=sum(pool.peak_live for pool, _ in pools),
            idle_ms=min(idle_ms for _, idle_ms in pools),
        )
    return found


def spare(live: int, cached: int, releasable: int, peak: int, idle_ms: int) -> int:
    """The releasable cache that a job would not take back at its next peak.

    `tests/data/spare-cases.json` holds this and the monitor's `findings::cache` to the same answers.
    """
    beyond_peak = min(releasable, max(live + cached - peak, 0))
    # Cache beyond a job's peak shows that it works in steps, so it must be still for longer to count as at rest.
    is_working = idle_ms < (_IDLE_MS if beyond_peak >= _NEGLIGIBLE else _AT_REST_MS)
    takes_back = is_working and peak - live >= _HIGH_PEAK and releasable - beyond_peak >= _NEGLIGIBLE
    return beyond_peak if takes_back else releasable


def _states(pid: int) -> list[bytes]:
    """The state in each channel that the process has. A fork's inherited ones are left out."""
    with contextlib.suppress(OSError):
        start = proc.stat(pid).start_time
        return proc.read_memfds(pid, channel.LINK, lambda file: channel.read_state(file, start))
    return []
