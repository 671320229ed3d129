"""Follows a `search`'s leads, and leaves a graph of numbered nodes and steps. `paths` gives the nodes names.

It goes breadth first from all roots at once, so a walk that is cut short has what is nearest to each.
"""

from __future__ import annotations

from itertools import chain
from types import CoroutineType
from typing import Any, Callable, Iterable

from .._runtime import log
from .._runtime.stdlib import gc
from .._runtime.work import TimeLimit, TooLargeError
from ..frameworks.base import Storage
from . import objects
from .kinds import HOLDS_MEMORY, Kind, Role
from .objects import Edge
from .roots import Owner, Root, variables_of
from .search import Search
from .steps import SOME_ELEMENT, UNNAMED, Step
from .tensors import Bulk

# Bounds the memory that the walk and the naming take.
_MOST_NODES = 60_000
_NEVER_ENTERED = (Role.BARRIER, Role.CLASS)


class Graph:
    def __init__(self) -> None:
        self.roots: list[tuple[Root, int]] = []
        # Holding them also keeps the `id` of each autograd node, whose Python object would come and go.
        self.objects: list[Any] = []
        self.kinds: list[Kind] = []
        self.children: list[list[tuple[Step, int]]] = []
        self.storages: dict[int, list[Storage]] = {}
        # Nodes that each stand for many tensors. `Memory` gives them their `storages`.
        self.bulks: dict[int, Bulk] = {}
        # The sizes of the gradient buckets that each DistributedDataParallel keeps in C++.
        self.buckets: dict[int, list[int]] = {}
        # Tensors that no name reaches, and that something besides Python's objects holds.
        self.held_from_outside: set[int] = set()

    def add(self, item: object, kind: Kind) -> int:
        if len(self.kinds) >= _MOST_NODES:
            raise TooLargeError
        self.objects.append(item)
        self.kinds.append(kind)
        self.children.append([])
        return len(self.kinds) - 1


def reachable(starts: Iterable[int], onward: Callable[[int], Iterable[int]]) -> set[int]:
    """These nodes, and all that can be reached from them. `onward` gives the next nodes after one."""
    found = set(starts)
    waiting = list(found)
    while waiting:
        for node in onward(waiting.pop()):
            if node not in found:
                found.add(node)
                waiting.append(node)
    return found


def children_first(starts: Iterable[int], onward: Callable[[int], Iterable[int]]) -> list[int]:
    """The same nodes in depth-first postorder: but for cycles, each comes after all that it leads to."""
    order: list[int] = []
    seen: set[int] = set()
    way_down = [(-1, iter(starts))]
    while way_down:
        child = next((each for each in way_down[-1][1] if each not in seen), None)
        if child is None:
            order.append(way_down.pop()[0])
        else:
            seen.add(child)
            way_down.append((child, iter(onward(child))))
    return order[:-1]


class Walk:
    def __init__(self, search: Search, may_release_gil: bool) -> None:
        self._kinds, self._tensors, self._arrays = search.kinds, search.tensors, search.arrays
        self._search, self._may_release_gil = search, may_release_gil
        self.graph = Graph()
        # The number of each object, by its `id`.
        self.numbers: dict[int, int] = {}
        # Why an object could not be read, if one could not.
        self.failure: Exception | None = None
        # Whether a suspended coroutine's variables are roots, as a running function's are.
        self.names_coroutines = True
        self._unread = 0
        self._under_node: set[int] = set()

    def add_root(self, root: Root, value: object) -> int | None:
        if not self._matters(value, None) and root.owner != Owner.SHELL:
            return None
        self.graph.roots.append((root, self._number(value, None)))
        return self.graph.roots[-1][1]

    def follow(self, limit: TimeLimit) -> None:
        """Reads all that the roots so far lead to."""
        graph = self.graph
        while self._unread < len(graph.kinds):
            node, self._unread = self._unread, self._unread + 1
            limit.check()
            try:
                for step, child in () if node in graph.bulks else self._read(node, limit):
                    if child is not None and self._matters(child, node):
                        limit.check()
                        graph.children[node].append((step, self._number(child, node)))
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                # One object that we do not understand must not cost the whole answer.
                log.drop_traceback(error)
                self.failure = error

    def _matters(self, item: object, parent: int | None) -> bool:
        search, number = self._search, id(item)
        if number in search.leads:
            return number not in search.boundary
        kind = self._kinds.of(item)
        if kind.role in HOLDS_MEMORY:
            return True
        if kind.role is Role.SAVED:
            # One that the job took from a node is only a pointer into it, and may have outlived it.
            return parent in self._under_node
        if number in search.seen or kind.role in _NEVER_ENTERED or kind.is_unlikely:
            return False
        if search.is_complete and parent not in self._under_node:
            return kind.role is Role.OPAQUE
        # The search does not see what only C++ refers to, such as the hooks in a graph.
        return gc.is_tracked(item) or kind.role is Role.OPAQUE or kind.container is not None

    def _number(self, item: object, parent: int | None) -> int:
        number = self.numbers.get(id(item))
        if number is None:
            kind = self._kinds.of(item)
            number = self.numbers[id(item)] = self.graph.add(item, kind)
            if kind.role is Role.NODE or parent in self._under_node:
                self._under_node.add(number)
        return number

    def _read(self, node: int, limit: TimeLimit) -> Iterable[Edge]:
        graph, tensors = self.graph, self._tensors
        item, kind = graph.objects[node], graph.kinds[node]
        role = kind.role
        if role is Role.TENSOR:
            if storages := tensors.storages(item, kind, self._may_release_gil):
                graph.storages[node] = storages
            # Asking a tensor for its attributes would give it a `__dict__`, for good.
            has_more = any(part is not kind.cls for part in gc.get_referents(item))
            return chain(tensors.hidden_edges(item, kind), objects.edges(item, kind) if has_more else ())
        if role is Role.ARRAY:
            if storages := self._arrays.storages(item, kind):
                graph.storages[node] = storages
            return ()
        if role is Role.SAVED:
            return tensors.saved_edges(item)
        if role is Role.OPAQUE:
            return self._arrays.edges(item)
        if role is Role.NODE:
            # Only the node of a custom function has attributes of its own.
            own = objects.edges(item, kind) if "saved_tensors" in kind.attributes else ()
            return chain(tensors.node_edges(item, kind), own)
        if kind.cls is CoroutineType and item.cr_frame is not None and self.names_coroutines:
            # The way to it, through an event loop, would mean nothing to its author.
            for root, value in variables_of([[item.cr_frame]]):
                self.add_root(root, value)
            return [(UNNAMED, item.cr_await)]
        if tensors.has_buckets(kind):
            graph.buckets[node] = tensors.bucket_sizes(item, kind)
        if kind.container is None:
            return objects.edges(item, kind)
        return chain(self._elements(node, limit), objects.edges(item, kind))

    def _elements(self, node: int, limit: TimeLimit) -> Iterable[Edge]:
        graph, search = self.graph, self._search
        container, kind = graph.objects[node], graph.kinds[node]
        if id(container) not in search.large:
            yield from objects.elements(container, kind, None, limit)
            return
        if (bulk := search.bulks.get(id(container))) is not None:
            number = graph.add(bulk.sample, self._kinds.of(bulk.sample))
            graph.bulks[number] = bulk
            graph.children[node].append((SOME_ELEMENT, number))
        yield from objects.elements(container, kind, search.leads, limit)
        direct = {child for _, child in graph.children[node]}
        for number, other in search.large[id(container)].items():
            if number in search.leads and self.numbers.get(number) not in direct:
                yield SOME_ELEMENT, other
