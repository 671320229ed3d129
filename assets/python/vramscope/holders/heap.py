"""Goes through every object that the collector knows, for the leads that the `survey` left out.

They are in libraries' functions and classes, or no root reaches them at all, which `unreached` then explains.
"""

from __future__ import annotations

from itertools import compress, repeat
from operator import is_not
from types import ModuleType
from typing import Any

from ..agent.pacer import TimeLimit
from ..agent.stdlib import gc
from . import frames, leads
from .kinds import Kinds, Role, addresses
from .leads import Chunk
from .survey import CHUNK, Survey, TooLargeError
from .tensors import Tensors

# Bounds our own memory. There would be no time for more.
_MOST_OBJECTS = 6_000_000
# Leads are scattered, and a chunk that has one is read again.
_FEW = 200
_FROZEN_AT_START = 1000


class Heap:
    """Call `close` afterwards. Our own objects are among these, and the cycle would keep them all."""

    def __init__(self, survey: Survey, kinds: Kinds) -> None:
        self._survey, self._kinds = survey, kinds
        self._chunks: list[list[Any]] = []
        self._small_chunks: list[list[Any]] = []
        # The tensors, nodes and arrays that the survey did not meet.
        self.strays: list[Any] = []
        # The leads that the survey did not find, and the classes whose variables have a lead.
        self.new_leads: dict[int, Any] = {}
        self.classes: list[type] = []

    def find_strays(self, tensors: Tensors, limit: TimeLimit) -> None:
        survey, objects = self._survey, gc.get_objects()
        try:
            if len(objects) > _MOST_OBJECTS:
                raise TooLargeError
            in_bulk = {address for bulk in survey.bulks.values() for address in bulk.sizes}
            while objects:
                limit.check()
                self._chunks.append(without_modules(objects[-CHUNK:]))
                del objects[-CHUNK:]
                for kind, alike in self._kinds.groups(self._chunks[-1]):
                    holding = survey.holding_memory(kind, alike)
                    if in_bulk and tensors.is_ordinary(kind):
                        holding = tensors.not_at(in_bulk, holding)
                    self.strays += (each for each in holding if id(each) not in survey.leads)
        finally:
            objects.clear()

    def find_leads(self, limit: TimeLimit) -> None:
        chunks = []
        for objects in self._chunks:
            limit.check()
            while objects:
                few = objects[-_FEW:]
                del objects[-_FEW:]
                self._small_chunks.append(few)
                chunks.append(Chunk(few, set(addresses(filter(gc.is_tracked, gc.get_referents(*few))))))
        self._survey.leads.update(map(id, self._accept(self.strays)))
        leads.follow_back(chunks, self._survey.leads, limit, self._accept)
        self._survey.is_complete = True

    def _accept(self, parents: list[Any]) -> list[Any]:
        """The way back ends at a namespace, a running function or a class, whose variables are roots."""
        survey, accepted = self._survey, []
        for parent in parents:
            role = self._kinds.of(parent).role
            # A class that was made for one model may be garbage along with it.
            if role is Role.CLASS and id(parent) in survey.seen:
                self.classes.append(parent)
            elif (
                role is not Role.BARRIER
                and id(parent) not in survey.fenced
                and id(parent) not in survey.leads
            ):
                accepted.append(parent)
        self.new_leads.update(zip(map(id, accepted), accepted))
        return accepted

    def close(self) -> None:
        for objects in (*self._chunks, *self._small_chunks, self.strays):
            objects.clear()
        self.new_leads.clear()


def without_modules(objects: list[Any]) -> list[Any]:
    """A module must never be asked what it refers to. Before Python 3.12.6, `_asyncio` answers with objects that it
    has freed, and they are then freed again, which hangs or crashes the job. A module's namespace is listed too."""
    return list(compress(objects, map(is_not, map(type, objects), repeat(ModuleType))))


def may_have_instance(cls: type) -> bool:
    """For a class whose instances the collector does not list, so that only their referrers show them."""
    if is_much_frozen():
        return True
    variables = [
        value for stack in frames.of_job() for frame in stack for _, value in frames.variables(frame)
    ]
    objects, wanted = [variables, *gc.get_objects()], id(cls)
    try:
        chunks = (
            gc.get_referents(*without_modules(objects[first : first + CHUNK]))
            for first in range(0, len(objects), CHUNK)
        )
        return any(wanted in addresses(map(type, chunk)) for chunk in chunks)
    finally:
        objects.clear()


def is_much_frozen() -> bool:
    """Whether `gc.freeze()` hides objects from the collector. Python 3.12 starts with a few hundred frozen."""
    return bool(gc.get_freeze_count() > _FROZEN_AT_START)
