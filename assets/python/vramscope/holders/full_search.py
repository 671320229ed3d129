"""Goes through every object that the collector knows, for the leads that the `search` left out.

They are in libraries' functions and classes, or no root reaches them at all, which `unreached` then explains.
"""

from __future__ import annotations

from typing import Any

from .._runtime import heap
from .._runtime.capi import addresses
from .._runtime.stdlib import gc
from .._runtime.work import TimeLimit
from . import leads
from .kinds import Role
from .leads import Chunk
from .search import Search

# Bounds our own memory. There would be no time for more.
_MOST_OBJECTS = 6_000_000
# Leads are scattered, and a chunk that has one is read again.
_FEW = 200


class FullSearch:
    """Call `close` afterwards. Our own objects are among these, and the cycle would keep them all."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._chunks: list[list[Any]] = []
        self._small_chunks: list[list[Any]] = []
        # The tensors, nodes and arrays that the search did not meet.
        self.missed: list[Any] = []
        # The leads that the search did not find, and the classes whose variables have a lead.
        self.new_leads: dict[int, Any] = {}
        self.classes: list[type] = []

    def find_missed(self, limit: TimeLimit) -> None:
        search = self._search
        in_bulk = {address for bulk in search.bulks.values() for address in bulk.sizes}

        def examine(chunk: list[Any]) -> None:
            self._chunks.append(chunk)
            for kind, alike in search.kinds.groups(chunk):
                holding = search.holding_memory(kind, alike)
                if in_bulk and search.tensors.is_ordinary(kind):
                    holding = search.tensors.not_at(in_bulk, holding)
                self.missed += (each for each in holding if id(each) not in search.leads)

        heap.visit(examine, limit, _MOST_OBJECTS)

    def find_leads(self, limit: TimeLimit) -> None:
        chunks = []
        for objects in self._chunks:
            limit.check()
            while objects:
                few = objects[-_FEW:]
                del objects[-_FEW:]
                self._small_chunks.append(few)
                chunks.append(Chunk(few, set(addresses(filter(gc.is_tracked, gc.get_referents(*few))))))
        self._search.leads.update(map(id, self._accept(self.missed)))
        leads.follow_back(chunks, self._search.leads, limit, self._accept)
        self._search.is_complete = True

    def _accept(self, parents: list[Any]) -> list[Any]:
        """The way back ends at a namespace, a running function or a class, whose variables are roots."""
        search, accepted = self._search, []
        for parent in parents:
            role = search.kinds.of(parent).role
            # A class that was made for one model may be garbage along with it.
            if role is Role.CLASS and id(parent) in search.seen:
                self.classes.append(parent)
            elif role is not Role.BARRIER and not (
                id(parent) in search.boundary or id(parent) in search.leads
            ):
                accepted.append(parent)
        self.new_leads.update(zip(map(id, accepted), accepted))
        return accepted

    def close(self) -> None:
        for objects in (*self._chunks, *self._small_chunks, self.missed):
            objects.clear()
        self.new_leads.clear()
