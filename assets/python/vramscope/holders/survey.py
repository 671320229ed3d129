"""Finds the few objects that lead to GPU memory, among the million that a job has.

It goes through a thousand objects at a time inside the interpreter's own loops, while the job runs, and
keeps only numbers. It reads nothing that a job can be half-way through changing. `walk` then follows its
leads, with names, during a standstill.
"""

from __future__ import annotations

import collections
from array import array
from itertools import chain, compress, islice, repeat
from operator import is_, not_
from types import FunctionType
from typing import Any, Iterable, Iterator, NamedTuple

from ..agent.pacer import Pacer
from ..agent.stdlib import gc, sys, time
from .arrays import Arrays
from .kinds import CONTAINERS, HOLDS_MEMORY, Kind, Kinds, Role
from .tensors import Tensors

CHUNK = 1000
# What `probe` will look at before it gives up.
_PROBE_DEPTH, _PROBE_SIZE = 16, 20_000
# These bound the survey's own memory, at about 300 MiB.
_MOST_OBJECTS, _MOST_STEPS = 2_500_000, 400_000
_ATOMS = frozenset(map(id, (str, int, float, bool, bytes, complex, type(None))))
_NOT_PROBED = (Role.BARRIER, Role.CLASS, Role.OPAQUE)
# The count that such an object shows in `probe`: its referrer, two lists and the call's argument.
_ONE_REFERRER = 4
_PLAIN_LENGTH = frozenset(map(id, (*CONTAINERS, collections.defaultdict, collections.OrderedDict)))


class TooLargeError(Exception):
    pass


class _Step(NamedTuple):
    """Some objects, how many referents each has, which of those were kept, and the kept ones."""

    parents: array[int]
    counts: array[int]
    kept: bytes
    children: array[int]
    # The children that an earlier step had found.
    again: array[int]


class Survey:
    def __init__(self, kinds: Kinds, tensors: Tensors, arrays: Arrays, pacer: Pacer) -> None:
        self._kinds, self._tensors, self._arrays, self._pacer = kinds, tensors, arrays, pacer
        # Each object's `id`, with the step that found it, or -1 for a root.
        self.seen: dict[int, int] = {}
        self.leads: set[int] = set()
        # Objects that are never entered: namespaces and running frames, whose variables are roots, and classes.
        self.fenced: set[int] = set()
        # The classes that were met, and whose variables have not been surveyed.
        self.classes: list[type] = []
        self.large: set[int] = set()
        # Whether to keep the `id` of everything in large containers, and how many elements' were not kept.
        self.keeps_all = False
        self.passed_over = 0
        # Whether functions are put off as unlikely kinds are. The libraries' registries have tens of thousands.
        self.puts_off_functions = False
        # What was met and not entered. None once `add_put_off` has been called.
        self._put_off: list[Any] | None = []
        self._steps: list[_Step] = []
        self._unfollowed: set[int] = set()

    def add(self, roots: list[Any], is_thorough: bool) -> None:
        """Unless it `is_thorough`, it trusts the collector on which objects can hold others."""
        waiting = self._step([], [], roots, is_thorough)
        del roots[:]
        self._enter(waiting, is_thorough)

    def add_put_off(self) -> None:
        waiting, self._put_off = self._put_off or [], None
        self._enter(waiting, is_thorough=False)

    def puts_off(self, kind: Kind) -> bool:
        return kind.is_unlikely and self._put_off is not None

    def _classes_to_put_off(self, kinds: dict[int, Kind]) -> set[int]:
        if self._put_off is None:
            return set()
        unlikely = {key for key, kind in kinds.items() if kind.is_unlikely}
        return unlikely | (kinds.keys() & {id(FunctionType)}) if self.puts_off_functions else unlikely

    def _enter(self, waiting: list[Any], is_thorough: bool) -> None:
        while waiting:
            self._pacer.tick()
            chunk = waiting[-CHUNK:]
            del waiting[-CHUNK:]
            chunk, large, opaque = self._sort(chunk)
            referents = list(map(gc.get_referents, chunk))
            waiting += self._step(
                chunk, map(len, referents), list(chain.from_iterable(referents)), is_thorough
            )
            del chunk, referents
            for container, pieces in chain(zip(large, map(self._pieces, large)), opaque):
                self._add_pieces(container, pieces, waiting, is_thorough)
            if len(self._steps) > _MOST_STEPS or (len(self.seen) > _MOST_OBJECTS and not self.keeps_all):
                raise TooLargeError

    def _sort(self, chunk: list[Any]) -> tuple[list[Any], list[Any], list[tuple[Any, Iterator[list[Any]]]]]:
        """The ordinary objects, the large containers, and the NumPy arrays with what they hold."""
        classes, kinds = self._kinds.among(chunk)
        large: list[Any] = []
        met = _with_role(chunk, classes, kinds, Role.CLASS)
        skipped = set(map(id, chain(met, _with_role(chunk, classes, kinds, Role.BARRIER))))
        self.fenced |= skipped
        self.classes += met
        if self._put_off is not None:
            later = _of_classes(chunk, classes, self._classes_to_put_off(kinds))
            self._put_off += later
            skipped.update(map(id, later))
        arrays = _with_role(chunk, classes, kinds, Role.OPAQUE)
        opaque = [
            (each, self._arrays.pieces(each, CHUNK))
            for each in (self._arrays.that_hold_objects(arrays) if arrays else ())
        ]
        if max(_lengths(chunk, classes, kinds), default=0) > CHUNK:
            large = [each for each, key in zip(chunk, classes) if _length(each, kinds[key]) > CHUNK]
            skipped.update(map(id, large))
            self.large.update(map(id, large))
        self._unfollowed.update(map(id, self.holding_memory(chunk, classes, kinds)))
        ordinary = (
            list(compress(chunk, map(not_, map(skipped.__contains__, map(id, chunk))))) if skipped else chunk
        )
        return ordinary, large, opaque

    def holding_memory(self, objects: list[Any], classes: list[int], kinds: dict[int, Kind]) -> list[Any]:
        found: list[Any] = []
        for key, kind in kinds.items():
            if kind.role in HOLDS_MEMORY or self._tensors.has_buckets(kind):
                alike = list(compress(objects, map(key.__eq__, classes)))
                if kind.role is Role.TENSOR:
                    alike = self._tensors.that_may_matter(alike, kind)
                found += self._arrays.that_may_matter(alike) if kind.role is Role.ARRAY else alike
        return found

    def _step(
        self, parents: list[Any], counts: Iterable[int], referents: list[Any], is_thorough: bool
    ) -> list[Any]:
        """Records the references, and returns the objects that are new."""
        if is_thorough:
            kept = bytes(map(_ATOMS.__contains__, map(id, map(type, referents)))).translate(_NEGATED)
        else:
            kept = bytes(map(gc.is_tracked, referents))
        referents = list(compress(referents, kept))
        numbers = list(map(id, referents))
        found = dict(zip(numbers, referents))
        entered = set(found).difference(self.fenced)
        new = entered.difference(self.seen)
        self.seen.update(zip(new, repeat(len(self._steps) if parents else -1)))
        if parents:
            again = array("Q", entered - new)
            self._unfollowed.update(self.leads.intersection(again))
            self._steps.append(
                _Step(array("Q", map(id, parents)), array("I", counts), kept, array("Q", numbers), again)
            )
        return list(map(found.__getitem__, new))

    def _pieces(self, container: Any) -> Iterator[list[Any]]:
        kind = self._kinds.of(container)
        yield [kind.instance_dict(container)] if kind.cls is not kind.container else []
        parts: tuple[Any, ...] = (
            (dict.keys(container), dict.values(container)) if kind.container is dict else ()
        )
        for iterator in map(iter, parts) if parts else [kind.container.__iter__(container)]:
            try:
                while piece := list(islice(iterator, CHUNK)):
                    yield piece
            except RuntimeError:
                # It changed size. The walk reads it again, while the job stands still.
                self._unfollowed.add(id(container))

    def _add_pieces(
        self, container: Any, pieces: Iterator[list[Any]], waiting: list[Any], is_thorough: bool
    ) -> None:
        for piece in pieces:
            self._pacer.tick()
            known = None if self.keeps_all else self.probe(piece)
            if known is not None:
                self.passed_over += len(piece) if any(map(gc.is_tracked, piece)) else 0
                piece = known
            if piece:
                waiting += self._step([container], [len(piece)], piece, is_thorough)

    def probe(self, objects: list[Any]) -> list[Any] | None:
        """The surveyed objects that these lead to, or None unless it is quick to see that there is no more.

        It keeps nothing, which is what makes millions of plain records affordable.
        """
        visited: set[int] = set()
        known: list[Any] = []
        size = 0
        for _ in range(_PROBE_DEPTH):
            classes, kinds = self._kinds.among(objects)
            if self.holding_memory(objects, classes, kinds):
                return None
            arrays = _with_role(objects, classes, kinds, Role.OPAQUE)
            if arrays and self._arrays.that_hold_objects(arrays):
                return None
            met = _with_role(objects, classes, kinds, Role.CLASS)
            known += [met[0]] if met and all(map(is_, met, repeat(met[0]))) else met
            later = self._classes_to_put_off(kinds)
            known += _of_classes(objects, classes, later)
            entered = {key for key, kind in kinds.items() if kind.role not in _NOT_PROBED} - _ATOMS - later
            if not entered:
                return known
            level = list(compress(objects, map(entered.__contains__, classes)))
            # What has just one referrer cannot be met again, which saves looking it up.
            if max(map(sys.getrefcount, level)) > _ONE_REFERRER:
                found = dict(zip(map(id, level), level))
                fresh = set(found).difference(self.fenced).difference(visited)
                visited |= fresh
                new = fresh.difference(self.seen)
                known += map(found.__getitem__, fresh - new)
                level = list(map(found.__getitem__, new))
                classes = list(map(id, map(type, level)))
                size += sum(_lengths(level, classes, kinds))
            elif any(kind.container for kind in kinds.values()):
                size += sum(_lengths(objects, classes, kinds))
            size += len(level)
            if size > _PROBE_SIZE:
                return None
            objects = gc.get_referents(*level)
        return None

    def is_barren(self, objects: list[Any]) -> bool:
        """Whether it is quick to see that these lead nowhere, once the leads are known."""
        known = self.probe(objects)
        return known is not None and self.leads.isdisjoint(map(id, known))

    def follow_back(self) -> None:
        """Marks as a lead everything that refers to a lead."""
        new, self._unfollowed = self._unfollowed, set()
        while new:
            # First up through the steps that found them, and then in one pass over the other references.
            added: set[int] = set()
            while new:
                self.leads |= new
                added |= new
                places = set(map(self.seen.get, new, repeat(-1))) - {-1}
                new = self._parents([self._steps[place] for place in places], new)
            new = self._parents((step for step in self._steps if not added.isdisjoint(step.again)), added)

    def _parents(self, steps: Iterable[_Step], children: set[int]) -> set[int]:
        found: set[int] = set()
        for step in steps:
            self._pacer.tick()
            owners = compress(chain.from_iterable(map(repeat, step.parents, step.counts)), step.kept)
            found.update(compress(owners, map(children.__contains__, step.children)))
        return found - self.leads

    def forget(self) -> None:
        """Frees the survey's own memory a little at a time, which all at once would be a stall."""
        while self._steps:
            del self._steps[-20_000:]
            time.sleep(0)
        self.seen.clear()
        self.classes.clear()
        self._put_off = None


_NEGATED = bytes([1, *[0] * 255])


def _length(item: Any, kind: Kind) -> int:
    return int(kind.container.__len__(item)) if kind.container else 0


def _with_role(objects: list[Any], classes: list[int], kinds: dict[int, Kind], role: Role) -> list[Any]:
    return _of_classes(objects, classes, {key for key, kind in kinds.items() if kind.role is role})


def _of_classes(objects: list[Any], classes: list[int], chosen: set[int]) -> list[Any]:
    return list(compress(objects, map(chosen.__contains__, classes))) if chosen else []


def _lengths(objects: list[Any], classes: list[int], kinds: dict[int, Kind]) -> list[int]:
    lengths = list(map(len, compress(objects, map(_PLAIN_LENGTH.__contains__, classes))))
    # A subclass may have a `__len__` of its own.
    derived = {
        key for key, kind in kinds.items() if kind.container and kind.container is not tuple
    } - _PLAIN_LENGTH
    for each in compress(objects, map(derived.__contains__, classes)) if derived else ():
        lengths.append(_length(each, kinds[id(type(each))]))
    return lengths
