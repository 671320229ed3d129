"""Gives each object in a walk's graph one name: the shortest way to it from the nearest owner's roots.

An object has that name however many other routes lead to it. The elements of a list share a pattern, such
as `losses[*]`, and so do the layers of a model, such as `net.*.seen`.
"""

from __future__ import annotations

import heapq
from typing import Iterable, Iterator

from ..agent.pacer import TimeLimit
from .kinds import Role
from .objects import SOME_ELEMENT, Label, Member
from .roots import Owner, Root
from .tensors import GRAPH
from .walk import Graph

ANY, ANY_LAYER = "[*]", ".*"
# A dict with more entries that hold memory is folded like a list.
_MOST_KEYS = 8
_LONGEST_PATH = 160
# The cost of naming a layer other than by its place in its model, such as by a loop's variable.
_DETOUR = 300


def written(label: Label) -> str:
    return f"[{label}]" if isinstance(label, int) else label


def longer(path: str, step: str) -> str:
    if len(path) < _LONGEST_PATH:
        return path + step
    return path if path.endswith("…") else path + "…"


def _cost(label: Label) -> int:
    """How much harder a step makes a path to recognise."""
    if isinstance(label, int) or isinstance(label, Member):
        return 4
    if label == GRAPH:
        return 500
    return (40 if not label or label.startswith("._") else 20) + len(label) // 4


class Paths:
    def __init__(self, graph: Graph, limit: TimeLimit) -> None:
        self.graph, self.limit = graph, limit
        self.roles = [kind.role for kind in graph.kinds]
        # These two hold only the nodes that lead to memory.
        self.parents: dict[int, list[tuple[Label, int]]] = {}
        self.children: dict[int, list[tuple[Label, int]]] = {}
        self._prune()
        self.roots = [(root, node) for root, node in graph.roots if node in self.children]
        self.root_of: dict[int, Root] = {}
        # The last step of each node's name. A root has none.
        self._step_to: dict[int, tuple[Label, int]] = {}
        # Nodes that are named through a tensor or a graph, and so are no business of the user's.
        self.inner: set[int] = set()
        self._texts: dict[int, tuple[str, str]] = {}
        self._name_all()

    def _prune(self) -> None:
        graph = self.graph
        parents: list[list[tuple[Label, int]]] = [[] for _ in graph.kinds]
        for parent, edges in enumerate(graph.children):
            self.limit.check()
            for label, child in edges:
                parents[child].append((label, parent))
        waiting = list({*graph.storages, *graph.buckets})
        self.parents = {node: parents[node] for node in waiting}
        while waiting:
            self.limit.check()
            for _, parent in parents[waiting.pop()]:
                if parent not in self.parents:
                    self.parents[parent] = parents[parent]
                    waiting.append(parent)
        for node in self.parents:
            self.limit.check()
            self.children[node] = [edge for edge in graph.children[node] if edge[1] in self.parents]

    def _name_all(self) -> None:
        kept = {node for root, node in self.roots if root.owner == Owner.LEFTOVER}
        layers = self._layers()
        queue: list[tuple[int, int, int, int, Root, tuple[Label, int] | None]] = []
        for order, (root, node) in enumerate(self.roots):
            # Of running functions' variables the outermost come first, and last the longest.
            cost = (
                order * 1000
                if root.owner == Owner.CALL
                else 30 * root.name.count(".") + 10 * root.name.startswith("_")
            )
            queue.append((root.owner, cost + _DETOUR * (node in layers), order, node, root, None))
        heapq.heapify(queue)
        order = len(queue)
        while queue:
            self.limit.check()
            owner, cost, _, node, root, step = heapq.heappop(queue)
            if node in self.root_of:
                continue
            self.root_of[node] = root
            if step is not None:
                self._step_to[node] = step
                if step[1] in self.inner or self.roles[step[1]] in (Role.TENSOR, Role.NODE):
                    self.inner.add(node)
            if owner == Owner.SHELL and kept:
                self._cut(node, [child for _, child in self.children[node] if child in kept])
            for label, child in self.children[node]:
                if child not in self.root_of:
                    order += 1
                    detour = _DETOUR * (child in layers and not isinstance(label, Member))
                    heapq.heappush(
                        queue, (owner, cost + _cost(label) + detour, order, child, root, (label, node))
                    )

    def _layers(self) -> set[int]:
        """Modules that are part of another, unless that only wraps them, as DistributedDataParallel does."""
        found: set[int] = set()
        for node, edges in self.children.items():
            if self.roles[node] is Role.MODULE:
                members = [child for label, child in edges if isinstance(label, Member)]
                found.update(
                    child for child in members if len(members) > 1 and self.roles[child] is Role.MODULE
                )
        return found

    def _cut(self, parent: int, children: list[int]) -> None:
        """Forgets the shell's own references to a leftover, which has a name of its own and goes as a whole."""
        for child in children:
            self.children[parent] = [edge for edge in self.children[parent] if edge[1] != child]
            self.parents[child] = [edge for edge in self.parents[child] if edge[1] != parent]

    def general(self, parent: int, label: Label, child: int) -> str:
        """A step as it is written in a pattern."""
        if isinstance(label, int):
            return ANY
        if isinstance(label, Member):
            return ANY_LAYER if self.roles[child] is Role.MODULE else label
        return (
            ANY
            if label.startswith("[") and (label == SOME_ELEMENT or len(self.children[parent]) > _MOST_KEYS)
            else label
        )

    def texts(self, node: int) -> tuple[str, str]:
        """A node's name exactly, and as a pattern."""
        missing = []
        for each in self.way_back(node):
            if each in self._texts:
                break
            missing.append(each)
        for each in reversed(missing):
            if each in self._step_to:
                label, parent = self._step_to[each]
                exact, pattern = self._texts[parent]
                step = self.general(parent, label, each)
                is_repeated = step == ANY_LAYER and pattern.endswith(ANY_LAYER)
                self._texts[each] = (
                    longer(exact, written(label)),
                    pattern if is_repeated else longer(pattern, step),
                )
            else:
                self._texts[each] = self.root_of[each].name, self.root_of[each].name
        return self._texts[node]

    def way_back(self, node: int) -> Iterator[int]:
        """The nodes along a node's name, from itself to its root."""
        yield node
        while node in self._step_to:
            node = self._step_to[node][1]
            yield node

    def ancestors(self, nodes: Iterable[int]) -> set[int]:
        found = set(nodes)
        waiting = list(found)
        while waiting:
            self.limit.check()
            for _, parent in self.parents[waiting.pop()]:
                if parent not in found:
                    found.add(parent)
                    waiting.append(parent)
        return found
