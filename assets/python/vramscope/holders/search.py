"""Finds the leads: the few objects from which GPU memory can be reached, among the many that a job has.

It goes through a thousand objects at a time inside the interpreter's own loops, with no names. `walk` then
follows its leads, with names. Both run during one `pause`.
"""

from __future__ import annotations

from itertools import chain, compress, filterfalse, islice, repeat
from operator import is_
from types import FunctionType
from typing import Any, Iterable, Iterator, Tuple

from .._runtime.capi import addresses
from .._runtime.heap import CHUNK
from .._runtime.stdlib import gc, sys
from .._runtime.work import TimeLimit, TooLargeError
from . import leads
from .arrays import Arrays
from .kinds import HOLDS_MEMORY, Kind, Kinds, Role
from .leads import Chunk
from .objects import contents
from .tensors import Bulk, Tensors

# What `_probe` will look at before it gives up.
_PROBE_DEPTH, _PROBE_SIZE = 16, 20_000
# These bound our own memory.
_MOST_OBJECTS, _MOST_CHUNKS, _MOST_IN_BULK = 1_300_000, 200_000, 500_000
# Among more elements than this, a piece that is at least this share tensors is read in bulk.
_MOST_TO_WALK, _BULK_SHARE = 5000, 0.1
# Where short containers are very many, those longer than this count as large.
_SHORT = 32
# The count that an object with one referrer shows in `_probe`: that, two lists and the call's argument.
_ONE_REFERRER = 4

# A large container or a NumPy array, its pieces, and whether it may be read in bulk.
_Unread = Tuple[Any, Iterator[Any], bool]


class Search:
    def __init__(self, tensors: Tensors, limit: TimeLimit) -> None:
        self.tensors, self.arrays, self.limit = tensors, Arrays(), limit
        self.kinds = Kinds({**tensors.roles, **self.arrays.roles})
        # All of these go by each object's `id`.
        self.seen: set[int] = set()
        self.leads: set[int] = set()
        # Objects that are never entered: namespaces and running frames, whose variables are roots, and classes.
        self.boundary: set[int] = set()
        # For each large container, the searched objects that its plain records refer to.
        self.large: dict[int, dict[int, Any]] = {}
        # For some of those, the tensors in their records.
        self.bulks: dict[int, Bulk] = {}
        # The classes that were met, and whose variables have not been searched.
        self.classes: list[type] = []
        # How many records of large containers are not in `seen`.
        self.passed_over = 0
        # The libraries' registries have tens of thousands of functions.
        self.skips_functions = False
        # Set once `full_search` has found the leads among all objects.
        self.is_complete = False
        self._chunks: list[Chunk] = []
        self._in_bulk = 0

    def stop_at(self, numbers: Iterable[int]) -> None:
        new = set(numbers)
        self.boundary |= new
        self.seen |= new

    def add(self, roots: list[Any], is_thorough: bool) -> None:
        """Unless it `is_thorough`, it trusts the collector on which objects can hold others.

        Large containers come last, so that an answer that is cut short lacks as little as it can.
        """
        waiting = self._note([], roots, is_thorough)
        unread: list[_Unread] = []
        while waiting or unread:
            self.limit.check()
            is_over_limit = len(self._chunks) > _MOST_CHUNKS or len(self.seen) > _MOST_OBJECTS
            if is_over_limit or self._in_bulk > _MOST_IN_BULK:
                raise TooLargeError
            if waiting:
                chunk = self._to_enter(waiting[-CHUNK:], unread, is_thorough)
                del waiting[-CHUNK:]
                waiting += self._note(chunk, gc.get_referents(*chunk), is_thorough)
            elif piece := list(islice(unread[-1][1], CHUNK)):
                container, _, may_use_bulk = unread[-1]
                referents = self._to_search(container, piece, may_use_bulk)
                waiting += self._note([container], referents, is_thorough)
            else:
                unread.pop()

    def follow_back(self) -> None:
        leads.follow_back(self._chunks, self.leads, self.limit)

    def holding_memory(self, kind: Kind, alike: list[Any]) -> list[Any]:
        if kind.role is Role.TENSOR:
            return self.tensors.that_may_matter(alike, kind)
        if kind.role is Role.ARRAY:
            return self.arrays.that_may_matter(alike)
        return alike if kind.role in HOLDS_MEMORY or self.tensors.has_buckets(kind) else []

    def _is_skipped(self, kind: Kind) -> bool:
        return kind.is_unlikely or (self.skips_functions and kind.cls is FunctionType)

    def _note(self, parents: list[Any], referents: list[Any], is_thorough: bool) -> list[Any]:
        """Records the references, and returns the objects that are new."""
        if is_thorough:
            groups = self.kinds.groups(referents)
            referents = list(chain.from_iterable(alike for kind, alike in groups if not kind.is_atom))
        else:
            referents = list(filter(gc.is_tracked, referents))
        found = dict(zip(addresses(referents), referents))
        new = list(filterfalse(self.seen.__contains__, found))
        self.seen.update(new)
        if parents and found:
            self._chunks.append(Chunk(parents, found))
        return list(map(found.__getitem__, new))

    def _to_enter(self, chunk: list[Any], unread: list[_Unread], is_thorough: bool) -> list[Any]:
        """Notes those that hold memory, puts the large ones in `unread`, and returns the ordinary ones."""
        ordinary: list[Any] = []
        for kind, alike in self.kinds.groups(chunk):
            if kind.role is Role.CLASS or kind.role is Role.BARRIER:
                self.boundary.update(addresses(alike))
                self.classes += alike if kind.role is Role.CLASS else ()
            elif kind.role is Role.OPAQUE:
                holding = self.arrays.that_hold_objects(alike)
                unread += ((each, self.arrays.contents(each), False) for each in holding)
            elif kind.container is not None:
                lengths = list(map(kind.length, alike))
                are_many = is_thorough and sum(lengths) > _PROBE_SIZE
                longest = _SHORT if are_many else CHUNK
                if max(lengths) > longest:
                    for each, length in compress(zip(alike, lengths), map(longest.__lt__, lengths)):
                        self.large[id(each)] = {}
                        own = [kind.instance_dict(each)] if kind.cls is not kind.container else []
                        may_use_bulk = are_many or length > _MOST_TO_WALK
                        unread.append((each, chain(own, contents(each, kind)), may_use_bulk))
                    alike = list(compress(alike, map(longest.__ge__, lengths)))
                ordinary += alike
            elif not self._is_skipped(kind):
                self.leads.update(map(id, self.holding_memory(kind, alike)))
                ordinary += alike
        return ordinary

    def _to_search(self, container: Any, piece: list[Any], may_use_bulk: bool) -> list[Any]:
        """Of a piece of plain records, only the searched objects that they refer to. Their tensors go in bulk."""
        known: list[Any] = []
        tensors: list[Any] = []
        if not self._probe(piece, known, tensors if may_use_bulk else None):
            return piece
        if tensors:
            bulk = self.bulks.get(id(container)) or Bulk()
            if len(tensors) < _BULK_SHARE * len(piece) or not self.tensors.read_into(bulk, tensors):
                return piece
            self.bulks[id(container)] = bulk
            self.leads.add(id(container))
            self._in_bulk += len(tensors)
        self.passed_over += len(piece) if any(map(gc.is_tracked, piece)) else 0
        self.large.get(id(container), {}).update(zip(addresses(known), known))
        return known

    def _probe(self, objects: list[Any], known: list[Any], tensors: list[Any] | None) -> bool:
        """Whether it is quick to see that these lead only to searched objects, and to ordinary tensors if those
        are wanted. It fills the two lists and keeps nothing, which makes millions of records affordable."""
        visited: set[int] = set()
        size = 0
        for _ in range(_PROBE_DEPTH):
            entered: list[Any] = []
            for kind, alike in self.kinds.groups(objects):
                if kind.is_atom or kind.role is Role.BARRIER:
                    continue
                if kind.role is Role.CLASS or self._is_skipped(kind):
                    known += alike[:1] if all(map(is_, alike, repeat(alike[0]))) else alike
                    continue
                # What has just one referrer cannot be met again, which saves looking it up.
                if max(map(sys.getrefcount, alike)) > _ONE_REFERRER:
                    found = dict(zip(addresses(alike), alike))
                    fresh = set(found).difference(visited)
                    visited |= fresh
                    new = fresh.difference(self.seen)
                    known += map(found.__getitem__, fresh - new)
                    alike = list(map(found.__getitem__, new))
                if kind.role is Role.OPAQUE and self.arrays.that_hold_objects(alike):
                    return False
                if holding := self.holding_memory(kind, alike):
                    if tensors is None or not self.tensors.is_ordinary(kind):
                        return False
                    tensors += holding
                size += sum(map(kind.length, alike)) if kind.container else len(alike)
                entered += alike
            if not entered or size > _PROBE_SIZE:
                return not entered
            objects = gc.get_referents(*entered)
        return False
