"""Finds the instances of a few classes on the job's heap, even those that `gc.freeze()` hides.

`find` is one C call that returns only weak references, since it meets objects that are half built, or that
the job is about to drop.
"""

from __future__ import annotations

import ctypes
import sys
from functools import partial
from itertools import chain, compress, repeat, takewhile
from operator import add, getitem, is_, itemgetter, lshift, ne, rshift, setitem
from typing import Any, Dict, Iterator
from weakref import ref

from . import frames, heap
from .atomic import identity, in_one_call, lazily
from .capi import addresses
from .stdlib import gc
from .work import TimeLimit

# By the `identity` of each object.
Found = Dict[int, "ref[Any]"]

# The collector's header comes before an object, and is the addresses of the next header and of the one before.
_HEADER_BYTES = 16
# The search stalls the job, for about two seconds at this many.
_MOST_FROZEN = 4_000_000


def may_exist(cls: type) -> bool:
    """For a class whose instances the collector does not track, so that only their referrers show them.

    No thread of the job may run meanwhile.
    """

    def has_one(objects: list[Any]) -> bool:
        return id(cls) in addresses(map(type, objects))

    values = [value for stack in frames.of_job() for frame in stack for _, value in frames.variables(frame)]
    if heap.is_much_frozen() or has_one(values):
        return True
    return heap.visit(lambda chunk: has_one(gc.get_referents(*chunk)), TimeLimit(float("inf")))


def find(classes: tuple[type, ...]) -> Found | None:
    """With their subclasses. `None` if some may be frozen, and cannot be searched for.

    The first class must be older than any of the instances.
    """
    family = heap.with_subclasses(*classes)
    # An instance refers to its class, and so does the class's `__mro__`.
    referrers: list[object] = []
    found: list[object] = []
    _, is_class_visible, _, visible, _, _ = in_one_call(
        partial(referrers.extend, chain.from_iterable(lazily(gc.get_referrers, *family))),
        partial(any, map(is_, referrers, repeat(classes[0].__mro__))),
        partial(found.extend, compress(referrers, map(set(family).__contains__, map(type, referrers)))),
        partial(dict, zip(map(identity, found), map(ref, found))),
        found.clear,
        referrers.clear,
    )
    if is_class_visible:
        return dict(visible)  # Nothing has been frozen since the class was made.
    # A free-threaded build has no header, and no list of frozen objects.
    if sys.getsizeof(()) - ().__sizeof__() != _HEADER_BYTES or gc.get_freeze_count() > _MOST_FROZEN:
        return None
    _, frozen, _ = in_one_call(
        partial(found.extend, _frozen_with(classes[0], family)),
        partial(dict, zip(map(identity, found), map(ref, found))),
        found.clear,
    )
    return {**visible, **frozen}


def _frozen_with(start: object, family: list[type]) -> Iterator[object]:
    """Goes once round the collector's circular list that `start` is in. It must be read within one C call."""
    # A header is known by its address in words, which also drops the flags in a link's lowest bits.
    first = (id(start) - _HEADER_BYTES) >> 3
    cursor = [first]
    current = map(getitem, repeat(cursor), repeat(0))
    # Indexed by a header, these give its link to the one before, and the class of its object.
    words = ctypes.POINTER(ctypes.c_size_t)
    links, classes = ctypes.cast(8, words), ctypes.cast(_HEADER_BYTES + 8, words)
    previous = map(rshift, map(getitem, repeat(links), current), repeat(3))
    steps = map(setitem, repeat(cursor), repeat(0), previous)
    headers = takewhile(partial(ne, first), map(itemgetter(1), zip(steps, current)))
    matches = filter(set(map(id, family)).__contains__, map(getitem, repeat(classes), headers))
    matching = map(itemgetter(1), zip(matches, current))
    addresses = map(add, map(lshift, matching, repeat(3)), repeat(_HEADER_BYTES))
    # An address becomes an object by being written to a word, and read back as one.
    word: Any = (ctypes.c_size_t * 1)()
    objects = map(getitem, repeat(ctypes.cast(word, ctypes.POINTER(ctypes.py_object))), repeat(0))
    return map(itemgetter(1), zip(map(setitem, repeat(word), repeat(0), addresses), objects))
