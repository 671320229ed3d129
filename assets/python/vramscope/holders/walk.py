"""Follows a `survey`'s leads during a `standstill`, and leaves a graph of plain numbers and labels.

It keeps none of the job's objects once it has passed them. `paths` gives the graph's nodes their names.
"""

from __future__ import annotations

from itertools import chain
from typing import Any, Iterator

from ..agent.stdlib import gc
from .arrays import Arrays
from .kinds import HOLDS_MEMORY, Kind, Kinds, Role
from .objects import Edge, Label, Reader
from .roots import Owner, Root
from .standstill import Standstill
from .survey import Survey, TooLargeError
from .tensors import Storage, Tensors

# Bounds the walk's own memory, at about 200 MiB.
_MOST_NODES = 600_000
_NEVER_ENTERED = (Role.BARRIER, Role.CLASS)


class Graph:
    def __init__(self) -> None:
        self.roots: list[tuple[Root, int]] = []
        self.kinds: list[Kind] = []
        self.children: list[list[tuple[Label, int]]] = []
        self.storages: dict[int, list[Storage]] = {}
        # The sizes of the gradient buckets that each DistributedDataParallel keeps in C++.
        self.buckets: dict[int, list[int]] = {}
        # Tensors that no name reaches, and that something besides Python's objects holds.
        self.held_from_outside: set[int] = set()


class Walk:
    def __init__(
        self, kinds: Kinds, tensors: Tensors, arrays: Arrays, survey: Survey, still: Standstill
    ) -> None:
        self.graph = Graph()
        self.reader = Reader(survey.is_barren)
        # The number of each object, by its `id` or by a longer key.
        self.numbers: dict[object, int] = {}
        self.visited: set[int] = set()
        self._way_down: list[tuple[int, Iterator[Edge]]] = []
        self._kinds, self._tensors, self._arrays, self._survey, self._still = (
            kinds,
            tensors,
            arrays,
            survey,
            still,
        )

    def add_root(self, root: Root, value: object) -> int | None:
        # A variable's value may be newer than the survey, and have the `id` of something that led nowhere.
        is_doubted = root.owner != Owner.LIBRARY and id(value) not in self._survey.large
        if not self._matters(value, is_doubted) and root.owner != Owner.SHELL:
            return None
        try:
            return self._enter(root, value)
        except (AttributeError, KeyError, TypeError, ValueError):
            # One object that we do not understand must not cost the whole answer.
            self.reader.missed_some = True
            return None
        finally:
            self._way_down.clear()

    def _enter(self, root: Root, value: object) -> int:
        self._still.tick()
        first, edges = self._visit(value)
        self.graph.roots.append((root, first))
        way_down = self._way_down
        way_down += [] if edges is None else [(first, edges)]
        while way_down:
            parent, siblings = way_down[-1]
            for label, child in siblings:
                if child is None:
                    self._still.tick()
                elif self._matters(child):
                    self._still.tick()
                    number, edges = self._visit(child)
                    self.graph.children[parent].append((label, number))
                    if edges is not None:
                        way_down.append((number, edges))
                        break
            else:
                way_down.pop()
        return first

    def _matters(self, item: object, is_doubted: bool = False) -> bool:
        survey, number = self._survey, id(item)
        if number in survey.leads:
            return number not in survey.fenced
        kind = self._kinds.of(item)
        if kind.role in HOLDS_MEMORY:
            return True
        if kind.role is Role.SAVED:
            # One that the job took from a node is only a pointer into it, and may have outlived it.
            return any(self.graph.kinds[node].role is Role.NODE for node, _ in reversed(self._way_down))
        if (
            (number in survey.seen and not is_doubted)
            or kind.role in _NEVER_ENTERED
            or number in survey.fenced
            or survey.puts_off(kind)
        ):
            return False
        return gc.is_tracked(item) or kind.role is Role.OPAQUE or kind.container is not None

    def _visit(self, item: Any) -> tuple[int, Iterator[Edge] | None]:
        """The item's number, and its edges if it is new."""
        kind, graph = self._kinds.of(item), self.graph
        role = kind.role
        storages: list[Storage] = []
        if role is Role.NODE:
            key: object = self._tensors.node_key(item, kind)
        elif role is Role.TENSOR or role is Role.ARRAY:
            storages = (self._tensors if role is Role.TENSOR else self._arrays).storages(item, kind)
            # Tensors come and go, and the next may get the same `id`.
            key = (id(item), storages[0].address if storages else 0)
        else:
            key = (id(item), id(kind))
        number = self.numbers.setdefault(key, len(graph.kinds))
        if number != len(graph.kinds):
            return number, None
        if number > _MOST_NODES:
            raise TooLargeError
        self.visited.add(id(item))
        graph.kinds.append(kind)
        graph.children.append([])
        if storages:
            graph.storages[number] = storages
        if role is Role.ARRAY:
            return number, None
        if role is Role.SAVED:
            return number, iter(self._tensors.saved_edges(item))
        if role is Role.OPAQUE:
            return number, self._arrays.edges(item)
        edges = self.reader.edges(item, kind)
        if role is Role.NODE:
            hidden = self._tensors.node_edges(item, kind)
            # Only the node of a custom function has attributes of its own.
            return number, chain(hidden, edges) if "saved_tensors" in kind.attributes else iter(hidden)
        if role is Role.TENSOR:
            return number, chain(self._tensors.hidden_edges(item, kind), edges)
        if self._tensors.has_buckets(kind):
            graph.buckets[number] = self._tensors.bucket_sizes(item, kind)
        return number, edges
