"""Turns the graph of a walk into names, each with the storages that it keeps alive.

A name runs from a root to a tensor, a model or an optimizer, and no further. The elements of a
list share one name.
"""

from __future__ import annotations

from collections import deque
from typing import Dict, Iterable, Iterator, List, Tuple

from ..agent.pacer import Pacer
from .objects import Label
from .roots import Owner
from .tensors import GRAPH
from .walk import Graph

Children = Dict[int, List[Tuple[Label, int]]]

_ANY = "[*]"
# A dict with more entries that hold memory is folded like a list.
_MOST_KEYS = 8
# A root with more names is folded into one.
_MOST_NAMES = 64
# So is one with more routes to a single container.
_MOST_ROUTES = 4
_LONGEST_PATH = 160


class Name:
    def __init__(self, owner: Owner, pattern: str) -> None:
        self.owner = owner
        self.pattern = pattern
        self.is_folded = False
        # The exact path and the node of each thing that it stands for.
        self.members: list[tuple[str, int]] = []
        # For each storage's address, the member or child under which it lies.
        self.parts: dict[int, str] = {}
        # The storages that it reaches without going through an autograd graph.
        self.direct: set[int] = set()

    def text(self) -> str:
        pattern, exact = self.pattern, self.members[0][0]
        if len(self.members) == 1 and not self.is_folded and not pattern.endswith(_ANY):
            return exact
        while pattern.endswith(_ANY):
            pattern = pattern[: -len(_ANY)]
        return pattern


def find_names(graph: Graph, children: Children, pacer: Pacer) -> Iterator[Name]:
    # Each of the user's roots is named in full, since each must go. A library is named only for
    # references of its own, not for one more route to a container that has a name already.
    named: set[int] = set()
    for owner, root, node in sorted(graph.roots, key=lambda root: root[0]):
        if node in children:
            seen = set() if owner == Owner.USER else named
            for name in _of_root(graph, children, (owner, root, node), seen, pacer):
                _fill(graph, children, name, pacer)
                yield name
            named |= seen


def _of_root(
    graph: Graph, children: Children, root: tuple[Owner, str, int], seen: set[int], pacer: Pacer
) -> list[Name]:
    owner, text, first = root
    names: dict[str, Name] = {}
    # Each route to a container is a name that must go. A route that comes back on itself is not.
    routes: dict[int, set[str]] = {}
    is_tangled = False
    # A path as a pattern and exactly, the node that it leads to, and the nodes on the way.
    waiting: deque[tuple[str, str, int, tuple[int, ...]]] = deque([(text, text, first, ())])
    while waiting:
        pacer.tick()
        pattern, exact, node, above = waiting.popleft()
        if node in graph.units:
            names.setdefault(pattern, Name(owner, pattern)).members.append((exact, node))
            continue
        known = routes.setdefault(node, set())
        if node in above or pattern in known or (node in seen and owner != Owner.USER):
            continue
        if len(known) == _MOST_ROUTES:
            is_tangled = True
            continue
        seen.add(node)
        known.add(pattern)
        # A notebook's outputs are known by their numbers, however many there are.
        folds = len(children[node]) > _MOST_KEYS and exact != "Out"
        above = (*above[-_LONGEST_PATH:], node)
        for label, child in sorted(children[node], key=lambda edge: edge[1]):
            step = _written(label)
            general = _ANY if isinstance(label, int) or (folds and step.startswith("[")) else step
            waiting.append((_longer(pattern, general), _longer(exact, step), child, above))
    if len(names) <= _MOST_NAMES and not is_tangled:
        return list(names.values())
    whole = Name(owner, text)
    whole.members = [member for name in names.values() for member in name.members]
    whole.is_folded = True
    return [whole]


def _written(label: Label) -> str:
    return f"[{label}]" if isinstance(label, int) else label


def _longer(path: str, step: str) -> str:
    if len(path) < _LONGEST_PATH:
        return path + step
    return path if path.endswith("…") else path + "…"


def _fill(graph: Graph, children: Children, name: Name, pacer: Pacer) -> None:
    starts = name.members
    if len(starts) == 1 and starts[0][1] not in graph.storages:
        path, node = starts[0]
        starts = [
            (path + _written(label), child) for label, child in children[node] if label != GRAPH
        ] + starts
    name.direct = set(reach(graph, children, starts, pacer, through_graphs=False))
    name.parts = reach(graph, children, starts, pacer, through_graphs=True)


def reach(
    graph: Graph, children: Children, starts: Iterable[tuple[str, int]], pacer: Pacer, through_graphs: bool
) -> dict[int, str]:
    """The address of each storage behind the starting nodes, with the text of the first that reaches it."""
    found: dict[int, str] = {}
    seen: set[int] = set()
    for text, first in starts:
        waiting = [first]
        while waiting:
            node = waiting.pop()
            if node not in seen:
                pacer.tick()
                seen.add(node)
                if node in graph.storages:
                    found.setdefault(graph.storages[node].address, text)
                waiting += [
                    child for label, child in children.get(node, ()) if through_graphs or label != GRAPH
                ]
    return found
