"""Works back from the objects that hold GPU memory to all that lead to them.

`search` and `full_search` note what a chunk of objects refers to, without saying which of them does. That is only
worked out for the few chunks that refer to a lead.
"""

from __future__ import annotations

from itertools import chain, compress, filterfalse, islice, repeat
from operator import not_
from typing import Any, Callable, Iterable, List

from .._runtime.capi import addresses
from .._runtime.stdlib import gc, struct
from .._runtime.work import TimeLimit

# Picks, among objects that refer to a lead, those that become leads themselves.
Accept = Callable[[List[Any]], List[Any]]


def _packed(numbers: Iterable[int]) -> memoryview:
    """A fifth of the size of a list."""
    listed = list(numbers)
    return memoryview(struct.pack(f"{len(listed)}Q", *listed)).cast("Q")


class Chunk:
    __slots__ = ("children", "parents")

    def __init__(self, parents: list[Any], children: Iterable[int]) -> None:
        """`children` has the `id` of what the parents refer to."""
        self.parents, self.children = parents, _packed(children)

    def _referents(self) -> list[set[int]]:
        each = list(map(gc.get_referents, self.parents))
        numbers = iter(addresses(chain.from_iterable(each)))
        return list(map(set, map(islice, repeat(numbers), map(len, each))))

    def add_leads(self, leads: set[int], accept: Accept) -> None:
        """Each reference to a lead is forgotten once it has been followed."""
        referents: list[set[int]] = []
        followed: set[int] = set()
        while found := leads.intersection(self.children) - followed:
            followed |= found
            if len(self.parents) == 1:
                leads.update(map(id, accept(self.parents)))
                continue
            referents = referents or self._referents()
            parents = compress(self.parents, map(not_, map(found.isdisjoint, referents)))
            leads.update(map(id, accept(list(parents))))
        if followed:
            self.children = _packed(filterfalse(followed.__contains__, self.children))


def follow_back(chunks: list[Chunk], leads: set[int], limit: TimeLimit, accept: Accept = list) -> None:
    """Adds to `leads` all that refers to one. Going to and fro finds most in the first few sweeps."""
    order, count = chunks[::-1], 0
    while count != len(leads):
        count = len(leads)
        for chunk in order:
            limit.check()
            chunk.add_leads(leads, accept)
        order.reverse()
