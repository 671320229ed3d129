"""Walks a job's objects from its roots, and leaves a graph of plain numbers.

It holds only the objects on its stack and their siblings, so any other tensor that the job drops
meanwhile is freed as usual.
"""

from __future__ import annotations

import contextlib
from array import array
from itertools import chain
from typing import Iterator

from ..agent.pacer import Pacer
from ..frameworks.adapter import RefusedError
from .objects import Edge, Label, Reader
from .roots import Owner, Roots
from .tensors import GraphNode, Storage, Tensors

# Growing one table of millions of entries would stall the job, so there are many.
_TABLES = 61
# Bounds the walk's own memory, at about 200 MiB.
_MOST_EDGES = 1_500_000


class TooLargeError(Exception):
    pass


class Graph:
    def __init__(self) -> None:
        self.roots: list[tuple[Owner, str, int]] = []
        # The edges into each node form a chain: its latest, and from each edge the one before.
        self.latest_edge = array("i")
        self.edge_before = array("i")
        self.parents = array("i")
        self.labels: list[Label] = []
        self.units: set[int] = set()
        self.storages: dict[int, Storage] = {}

    def link(self, parent: int, label: Label, child: int) -> None:
        self.edge_before.append(self.latest_edge[child])
        self.latest_edge[child] = len(self.parents)
        self.parents.append(parent)
        self.labels.append(label)

    def toward_storages(self, pacer: Pacer) -> dict[int, list[tuple[Label, int]]]:
        """The children of each node that leads to a storage, keeping only those that do too."""
        children: dict[int, list[tuple[Label, int]]] = {node: [] for node in self.storages}
        waiting = list(children)
        while waiting:
            child = waiting.pop()
            edge = self.latest_edge[child]
            while edge >= 0:
                pacer.tick()
                parent = self.parents[edge]
                if parent not in children:
                    children[parent] = []
                    waiting.append(parent)
                children[parent].append((self.labels[edge], child))
                edge = self.edge_before[edge]
        return children


class Walk:
    def __init__(self, tensors: Tensors, pacer: Pacer) -> None:
        self.graph = Graph()
        self.reader = Reader(tensors.classes)
        self._tensors = tensors
        self._pacer = pacer
        self._follows_graphs = True
        self._stack: list[tuple[int, Iterator[Edge]]] = []
        self._numbers: list[dict[object, int]] = [{} for _ in range(_TABLES)]

    def from_roots(self) -> None:
        roots = Roots()
        self.reader.excluded = roots.root_ids()
        for owner, batch in roots:
            self._pacer.tick()
            self.reader.enters_functions = owner == Owner.USER
            self._follows_graphs = owner != Owner.LIBRARY_CALL
            if not self.reader.holds_no_tensors([table.get(key) for _, table, key in batch]):
                for name, table, key in batch:
                    self._pacer.tick()
                    self._enter_root(table.get(key), (owner, name))

    def _enter_root(self, value: object, root: tuple[Owner, str]) -> None:
        try:
            if self.reader.matters(value) and not self.reader.holds_no_tensors([value]):
                self.enter(value, root)
        except (AttributeError, KeyError, TypeError, ValueError):
            # One object that we do not understand must not cost the whole answer.
            self.reader.missed_some = True
            self._stack.clear()

    def enter(self, item: object, root: tuple[Owner, str] | None = None) -> int:
        first, edges = self._visit(item)
        if root is not None:
            self.graph.roots.append((*root, first))
        stack = self._stack
        if edges is not None:
            stack.append((first, edges))
        while stack:
            parent, siblings = stack[-1]
            for label, child in siblings:
                self._pacer.tick()
                if self.reader.matters(child):
                    number, edges = self._visit(child)
                    self.graph.link(parent, label, number)
                    if edges is not None:
                        stack.append((number, edges))
                        break
            else:
                stack.pop()
            if len(self.graph.labels) > _MOST_EDGES:
                raise TooLargeError
        return first

    def _visit(self, item: object) -> tuple[int, Iterator[Edge] | None]:
        """The item's number, and its edges if it is new."""
        key: object = id(item)
        if type(item) is GraphNode:
            key = self._tensors.node_key(item.node)
            return self._number(key, chain(self._tensors.node_edges(item.node), self.reader.edges(item.node)))

        kind = self.reader.kind(type(item))
        if not self._tensors.is_unit(kind):
            return self._number(key, self.reader.edges(item))
        storage = None
        edges = self._tensors.as_written(kind, self.reader.edges(item))
        if self._tensors.is_tensor(kind):
            # Tensors come and go, and the next may get the same `id`.
            storage = self._tensors.storage(item, kind)
            key = (id(item), storage and storage.address)
            edges = chain(self._tensors.hidden_edges(item, kind, self._follows_graphs), edges)
        number, new_edges = self._number(key, edges)
        self.graph.units.add(number)
        if storage is not None and storage.size:
            self.graph.storages[number] = storage
        return number, new_edges

    def _number(self, key: object, edges: Iterator[Edge]) -> tuple[int, Iterator[Edge] | None]:
        count = len(self.graph.latest_edge)
        number = self._numbers[hash(key) % _TABLES].setdefault(key, count)
        if number != count:
            return number, None
        self.graph.latest_edge.append(-1)
        return number, edges

    def forget(self) -> None:
        """Frees the walk's own memory a little at a time, which all at once would be a stall."""
        while self._stack:
            del self._stack[-5_000:]
            self._rest_even_if_cancelled()
        while self._numbers:
            if len(self._numbers.pop()) > 5_000:
                self._rest_even_if_cancelled()

    def _rest_even_if_cancelled(self) -> None:
        with contextlib.suppress(RefusedError):
            self._pacer.rest()
