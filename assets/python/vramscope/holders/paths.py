"""Gives each object in a walk's graph one path: the shortest way to it from the nearest owner's roots.

An object has that path however many other routes lead to it. The elements of a list share a pattern, such
as `losses[*]`, and so do the layers of a model, such as `net.*.seen`.
"""

from __future__ import annotations

import heapq
from typing import Callable, Iterable, Iterator

from .._runtime.work import TimeLimit
from .kinds import Role
from .roots import Owner, Root
from .steps import ANY, ANY_LAYER, ATTRIBUTE, GRAPH, INDEX, KEY, SOME_ELEMENT, UNNAMED, Path, Step, longer
from .walk import Graph, reachable

# A dict with more entries that hold memory is folded like a list.
_MOST_KEYS = 8
# The cost of naming a layer other than by its place in its model, such as by a loop's variable.
_DETOUR = 300


def _cost(step: Step) -> int:
    """How much harder a step makes a path to recognise."""
    if step.sort == INDEX or step.is_member:
        return 4
    if step == GRAPH:
        return 500
    is_private = step == UNNAMED or (step.sort == ATTRIBUTE and str(step.name).startswith("_"))
    return (40 if is_private else 20) + len(step.text()) // 4


def _root_cost(root: Root, order: int) -> int:
    """A variable of the main module is the easiest to recognise."""
    if root.owner == Owner.CALL:
        return order * 1000  # Of running functions' variables the outermost come first, and last the longest.
    if not root.path or root.is_local:
        return 0
    first = root.path[0]
    return 30 * (len(root.path) - first.is_code) + 10 * str(first.name).startswith("_")


class Paths:
    def __init__(self, graph: Graph, limit: TimeLimit) -> None:
        self.graph, self.limit = graph, limit
        self.roles = [kind.role for kind in graph.kinds]
        # These two hold only the nodes that lead to memory.
        self.parents: dict[int, list[tuple[Step, int]]] = {}
        self.children: dict[int, list[tuple[Step, int]]] = {}
        self._prune()
        self.roots = [(root, node) for root, node in graph.roots if node in self.children]
        self.root_of: dict[int, Root] = {}
        # The last step of each node's name. A root has none.
        self._step_to: dict[int, tuple[Step, int]] = {}
        # Nodes that are named through a tensor or a graph, and so are no business of the user's.
        self.inner: set[int] = set()
        self._known: dict[int, tuple[Path, Path]] = {}
        self._name_all()

    def _prune(self) -> None:
        graph = self.graph
        parents: list[list[tuple[Step, int]]] = [[] for _ in graph.kinds]
        for parent, edges in enumerate(graph.children):
            self.limit.check()
            for step, child in edges:
                parents[child].append((step, parent))
        self.parents = dict(enumerate(parents))
        leading = self.ancestors([*graph.storages, *graph.buckets])
        self.parents = {node: parents[node] for node in sorted(leading)}
        for node in self.parents:
            self.limit.check()
            self.children[node] = [edge for edge in graph.children[node] if edge[1] in self.parents]

    def _name_all(self) -> None:
        kept = {node for root, node in self.roots if root.owner == Owner.LEFTOVER}
        layers = self._layers()
        queue: list[tuple[int, int, int, int, Root, tuple[Step, int] | None]] = []
        for order, (root, node) in enumerate(self.roots):
            cost = _root_cost(root, order) + _DETOUR * (node in layers)
            queue.append((root.owner, cost, order, node, root, None))
        heapq.heapify(queue)
        order = len(queue)
        while queue:
            self.limit.check()
            owner, cost, _, node, root, last = heapq.heappop(queue)
            if node in self.root_of:
                continue
            self.root_of[node] = root
            if last is not None:
                self._step_to[node] = last
                if last[1] in self.inner or self.roles[last[1]] in (Role.TENSOR, Role.NODE):
                    self.inner.add(node)
            if owner == Owner.SHELL and kept:
                self._cut(node, [child for _, child in self.children[node] if child in kept])
            for step, child in self.children[node]:
                if child not in self.root_of:
                    order += 1
                    total = cost + _cost(step) + _DETOUR * (child in layers and not step.is_member)
                    heapq.heappush(queue, (owner, total, order, child, root, (step, node)))

    def _layers(self) -> set[int]:
        """Modules that are part of another, unless that only wraps them, as DistributedDataParallel does."""
        found: set[int] = set()
        for node, edges in self.children.items():
            if self.roles[node] is Role.MODULE:
                members = [child for step, child in edges if step.is_member]
                found.update(each for each in members if len(members) > 1 and self.roles[each] is Role.MODULE)
        return found

    def _cut(self, parent: int, children: list[int]) -> None:
        """Forgets the shell's own references to a leftover, which has a name of its own and goes as a whole."""
        for child in children:
            self.children[parent] = [edge for edge in self.children[parent] if edge[1] != child]
            self.parents[child] = [edge for edge in self.parents[child] if edge[1] != parent]

    def general(self, parent: int, step: Step, child: int) -> Step:
        """A step as it is in a pattern."""
        if step.is_member:
            return ANY_LAYER if self.roles[child] is Role.MODULE else step._replace(is_member=False)
        is_folded = step.sort == KEY and len(self.children[parent]) > _MOST_KEYS
        return ANY if is_folded or step.sort == INDEX or step == SOME_ELEMENT else step

    def path_and_pattern(self, node: int) -> tuple[Path, Path]:
        missing = []
        for each in self.way_back(node):
            if each in self._known:
                break
            missing.append(each)
        for each in reversed(missing):
            if each in self._step_to:
                step, parent = self._step_to[each]
                exact, pattern = self._known[parent]
                general = self.general(parent, step, each)
                is_repeated = general == ANY_LAYER and pattern[-1:] == (ANY_LAYER,)
                self._known[each] = longer(exact, step), pattern if is_repeated else longer(pattern, general)
            else:
                self._known[each] = self.root_of[each].path, self.root_of[each].path
        return self._known[node]

    def way_back(self, node: int) -> Iterator[int]:
        """The nodes along a node's name, from itself to its root."""
        yield node
        while node in self._step_to:
            node = self._step_to[node][1]
            yield node

    def ancestors(self, nodes: Iterable[int]) -> set[int]:
        def parents(node: int) -> list[int]:
            self.limit.check()
            return [parent for _, parent in self.parents[node]]

        return reachable(nodes, parents)

    def descendants(
        self, nodes: Iterable[int], follows: Callable[[int, int], bool] = lambda *_: True
    ) -> set[int]:
        """`follows` says whether to go from a parent to its child."""
        return reachable(nodes, lambda node: (each for _, each in self.children[node] if follows(node, each)))
