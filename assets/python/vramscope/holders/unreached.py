"""Finds the tensors that no root reaches, and what keeps each alive.

It does what the collector would do, without freeing anything: an object whose references all come from
other unreached objects is garbage, unless one that is held from outside leads to it. That takes a pass
over every object, in one go and during a standstill, so `look` asks for it only when memory is missing.
"""

from __future__ import annotations

import functools
import types
from itertools import compress
from operator import not_
from typing import Any, Container, Iterable

from ..agent.stdlib import atexit, gc, sys
from .kinds import CLASS_NAME, Kinds, Role
from .roots import Owner, Root
from .survey import Survey
from .tensors import GRAD, GRAPH, Tensors
from .walk import Walk

_CALLBACKS = (types.FunctionType, types.MethodType, functools.partial)


def add_roots(walk: Walk, survey: Survey, kinds: Kinds, tensors: Tensors) -> None:
    objects = _unreached(survey.seen, walk.visited, survey.fenced)
    try:
        roots = _roots(objects, walk, survey, kinds, tensors)
    finally:
        # The list must not outlast this slice: a reference to a half-built tuple makes the job raise SystemError.
        objects.clear()
    for root, value, is_held in roots:
        node = walk.add_root(root, value)
        if is_held and node is not None:
            walk.graph.held_from_outside.add(node)


def _roots(
    objects: list[Any], walk: Walk, survey: Survey, kinds: Kinds, tensors: Tensors
) -> list[tuple[Root, object, bool]]:
    # The last has no reference but ours, which shows how many of the others' are ours too.
    objects.append([])
    counts = list(map(sys.getrefcount, objects))
    place_of = dict(zip(map(id, objects), range(len(objects))))
    parents: dict[int, list[int]] = {}
    holding = set(map(id, survey.holding_memory(objects, *kinds.among(objects))))
    untracked: list[tuple[int, Any]] = []
    for place, referents in enumerate(map(gc.get_referents, objects)):
        for referent in referents:
            if id(referent) in place_of:
                parents.setdefault(place_of[id(referent)], []).append(place)
            elif not gc.is_tracked(referent) and kinds.of(referent).role in (Role.ARRAY, Role.OPAQUE):
                untracked.append((place, referent))
    found = [place_of[number] for number in holding]
    found += [
        place for place, each in untracked if id(each) not in walk.visited and survey.probe([each]) is None
    ]

    ancestors = _closure(found, parents)
    children: dict[int, list[int]] = {}
    for child in ancestors:
        for parent in parents.get(child, ()):
            children.setdefault(parent, []).append(child)
    outside = {place for place in ancestors if counts[place] - counts[-1] > len(parents.get(place, ()))}
    is_tensor = {place for place in ancestors if kinds.of(objects[place]).role is Role.TENSOR}
    kept = _closure(outside - is_tensor, children)
    # The survey never came here, so it must not be taken to have found nothing.
    survey.leads.update(id(objects[place]) for place in ancestors)

    roots: list[tuple[Root, object, bool]] = []
    for place in sorted(outside - is_tensor):
        roots.append((_held_from_c(objects[place], kinds), objects[place], False))
    for place in sorted(ancestors - kept):
        item, kind = objects[place], kinds.of(objects[place])
        if place not in is_tensor:
            roots.append((Root(Owner.GARBAGE, ""), item, False))
        elif _is_in_gradient_cycle(item, kinds, tensors):
            roots.append(
                (Root(Owner.HIDDEN, "a tensor whose .grad refers back to it", "gradient_cycle"), item, False)
            )
        elif place in outside or tensors.is_shared_with_cpp(item, kind):
            # A storage's Python object lasts as long as the storage, so it shows nothing about who holds that.
            roots.append((Root(Owner.UNEXPLAINED, ""), item, not tensors.is_storage(kind)))
        else:
            roots.append((Root(Owner.GARBAGE, ""), item, False))
    return roots


def _unreached(*reached: Container[int]) -> list[Any]:
    objects = gc.get_objects()
    for numbers in reached:
        objects[:] = compress(objects, map(not_, map(numbers.__contains__, map(id, objects))))
    return objects


def _closure(starts: Iterable[int], edges: dict[int, list[int]]) -> set[int]:
    found, waiting = set(starts), list(starts)
    while waiting:
        for other in edges.get(waiting.pop(), ()):
            if other not in found:
                found.add(other)
                waiting.append(other)
    return found


def _is_in_gradient_cycle(tensor: object, kinds: Kinds, tensors: Tensors) -> bool:
    """`backward(create_graph=True)` gives a leaf a gradient whose graph holds the leaf, all in C++."""
    gradient = dict(tensors.hidden_edges(tensor, kinds.of(tensor))).get(GRAD)
    if gradient is None or not tensors.is_shared_with_cpp(tensor, kinds.of(tensor)):
        return False
    return dict(tensors.hidden_edges(gradient, kinds.of(gradient))).get(GRAPH) is not None


def _held_from_c(item: Any, kinds: Kinds) -> Root:
    if not any(type(item) is cls for cls in _CALLBACKS):
        if kinds.of(item).role is Role.NODE:
            return Root(Owner.HIDDEN, f"the ctx of {CLASS_NAME(type(item))}", "context")
        return Root(Owner.HIDDEN, f"<{CLASS_NAME(type(item))} held by C code>", "c_code")
    function = item.func if type(item) is functools.partial else getattr(item, "__func__", item)
    name = function.__qualname__ if type(function) is types.FunctionType else CLASS_NAME(type(item))
    if id(item) in _exit_callbacks():
        return Root(Owner.HIDDEN, f"atexit → {name}", "atexit")
    return Root(Owner.HIDDEN, f"<callback {name} held by C code>", "c_code")


def _exit_callbacks() -> set[int]:
    """`atexit` has no way to list them, but compares each with what it is asked to unregister."""
    found: set[int] = set()

    class EqualToNone:
        def __eq__(self, other: object) -> bool:
            found.add(id(other))
            return False

    atexit.unregister(EqualToNone())  # type: ignore[arg-type]
    return found
