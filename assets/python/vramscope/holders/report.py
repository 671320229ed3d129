"""Answers the holders request: which names keep how much live memory alive.

It runs `walk` and then `names` within the request's deadline, and groups the names into rows. What it
had no time for is reported as partial.
"""

from __future__ import annotations

from collections import Counter
from typing import Callable, Dict, FrozenSet, Set

from ..agent.pacer import OutOfTimeError, Pacer, Rest
from ..agent.stdlib import sys, time
from ..frameworks.adapter import RefusedError
from ..frameworks.torch_segments import Blocks
from .names import Name, find_names, reach
from .roots import Owner
from .tensors import Tensors
from .walk import Graph, TooLargeError, Walk

# For each set of names, the addresses of the storages that exactly those names reach.
Groups = Dict[FrozenSet[Name], Set[int]]

# Shares of the time allowed, by which the walk and then the naming must end.
_WALK_SHARE, _NAMING_SHARE = 0.6, 0.85
# These keep a reply well inside its frame.
_MOST_ROWS, _MOST_PATHS, _MOST_PARTS = 60, 24, 12
# A storage counts as pinned by its views if it is this large, and this many times what they show.
_SMALLEST_PINNED, _PINNED_RATIO = 1 << 20, 4
# A group is minor if deleting its names would free more than this many times its own bytes.
_MINOR_RATIO = 5


def explain(
    live_blocks: Callable[[], Blocks], deadline: float, garbage: bool, rest: Rest
) -> dict[str, object]:
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise RefusedError(
            "it runs without the GIL, where reading another thread's variables can crash it; "
            "start it with PYTHON_GIL=1 to name its holders"
        )
    started, allowed = time.monotonic(), deadline - time.time()
    gaps, names, unreachable = [], [], set()
    pacer = Pacer(started + allowed * _WALK_SHARE, rest)
    tensors = Tensors(pacer)
    walk = Walk(tensors, pacer)
    loose: list[tuple[str, int]] = []
    try:
        with tensors.untouched():
            walk.from_roots()
            if garbage:
                loose = [("", walk.enter(tensor)) for tensor in tensors.held_by_python_alone()]
    except OutOfTimeError:
        gaps.append("the walk ran out of time; allow more with --timeout")
    except TooLargeError:
        gaps.append("the job has too many interlinked objects to walk them all")
    finally:
        walk.forget()
    if walk.reader.missed_some:
        gaps.append("some objects changed meanwhile or could not be read")
    if tensors.safe_points.gave_up:
        gaps.append("some autograd graphs were left out, as the job never stopped changing them")

    # Leaving the walk may itself have taken a while, and what it found must still be named.
    pacer.deadline = max(started + allowed * _NAMING_SHARE, time.monotonic() + allowed / 20)
    try:
        children = walk.graph.toward_storages(pacer)
        for name in find_names(walk.graph, children, pacer):
            names.append(name)
        unreachable = set(reach(walk.graph, children, loose, pacer, through_graphs=True))
    except OutOfTimeError:
        gaps.append("there was no time to name everything; allow more with --timeout")
    pacer.deadline = float("inf")
    # Read last, so that whatever a running job has freed meanwhile drops out.
    report = _Report(walk.graph, live_blocks(), pacer).of(
        names, unreachable if garbage and not gaps else None
    )
    return {**report, "partial": "; ".join(gaps) or None, "opaque_graphs": tensors.graphs_are_opaque}


class _Report:
    def __init__(self, graph: Graph, blocks: Blocks, pacer: Pacer) -> None:
        self._blocks = blocks
        self._pacer = pacer
        self._sizes: dict[int, int] = {}
        self._viewed: Counter[int] = Counter()
        for storage in graph.storages.values():
            pacer.tick()
            self._sizes[storage.address] = blocks.size_of(storage.address, storage.size)
            self._viewed[storage.address] += storage.viewed

    def _bytes(self, addresses: set[int]) -> int:
        return sum(map(self._sizes.__getitem__, addresses))

    def _is_pinned(self, address: int) -> bool:
        return self._sizes[address] >= max(_PINNED_RATIO * self._viewed[address], _SMALLEST_PINNED)

    def of(self, names: list[Name], unreachable: set[int] | None) -> dict[str, object]:
        groups = self._groups(names)
        named: set[int] = set().union(*groups.values())
        garbage = set() if unreachable is None else unreachable - named
        rows = sorted(self._merged(groups).items(), key=lambda row: -self._bytes(row[1]))
        order = {name: place for place, name in enumerate(names)}
        return {
            "live": max(self._blocks.live, self._bytes(named | garbage)),
            "named": self._bytes(named),
            "holders": [
                self._row(sorted(group, key=order.__getitem__), addresses)
                for group, addresses in rows[:_MOST_ROWS]
            ],
            "garbage": None if unreachable is None else self._bytes(garbage),
            "workspaces": self._blocks.workspaces(named | garbage),
        }

    def _groups(self, names: list[Name]) -> Groups:
        holders: dict[int, list[Name]] = {}
        for name in names:
            for address in name.parts:
                self._pacer.tick()
                others = holders.setdefault(address, [])
                # A library's running function is named only when nothing else is.
                if name.owner != Owner.LIBRARY_CALL or not others:
                    others.append(name)
        groups: Groups = {}
        for address, found in holders.items():
            self._pacer.tick()
            if self._sizes[address]:
                groups.setdefault(frozenset(found), set()).add(address)
        return groups

    def _merged(self, groups: Groups) -> Groups:
        """Gives a row whatever else deleting its names would free, such as an optimizer's state
        along with the parameters. A minor group that two large holders share does not join them."""
        sizes = {group: self._bytes(addresses) for group, addresses in groups.items()}
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[: 4 * _MOST_ROWS]
        offers = []
        for group in largest:
            self._pacer.tick()
            within = [other for other in sizes if other <= group]
            freed = sum(map(sizes.__getitem__, within))
            is_minor = freed > _MINOR_RATIO * sizes[group]
            if not is_minor or sizes[group] == max(map(sizes.__getitem__, within)):
                offers.append((freed, group, within))
        rows: Groups = {}
        for _, group, within in sorted(offers, key=lambda offer: -offer[0]):
            if group in groups:
                rows[group] = set().union(*(groups.pop(other, ()) for other in within))
        return {**rows, **groups}

    def _row(self, names: list[Name], addresses: set[int]) -> dict[str, object]:
        direct = addresses & set().union(*(name.direct for name in names))
        parts: Counter[str] = Counter()
        for address in addresses:
            self._pacer.tick()
            reaching = [name for name in names if address in name.parts]
            nearest = next((name for name in reaching if address in name.direct), reaching[0])
            parts[nearest.parts[address]] += self._sizes[address]
        pinned = set(filter(self._is_pinned, direct))
        paths = list(dict.fromkeys(name.text() for name in names))
        return {
            "paths": paths[:_MOST_PATHS],
            "more_paths": max(len(paths) - _MOST_PATHS, 0),
            "bytes": self._bytes(addresses),
            "storages": len(addresses),
            "autograd": self._bytes(addresses - direct),
            "pinned_by_views": self._bytes(pinned),
            "parts": [{"path": path, "bytes": size} for path, size in parts.most_common(_MOST_PARTS)],
        }
