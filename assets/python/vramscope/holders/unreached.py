"""Tells what keeps alive the tensors that no root reaches.

It does what the collector would do, without freeing anything: an object whose references all come from
other unreached objects is garbage, unless one that is held from outside leads to it.
"""

from __future__ import annotations

import functools
import types
from collections import defaultdict
from typing import Any

from .._runtime.files import globals_of, is_library
from .._runtime.heap import is_much_frozen
from .._runtime.stdlib import atexit, gc, sys
from .._runtime.work import TimeLimit
from .full_search import FullSearch
from .kinds import CLASS_NAME, Kinds, Role, module_of
from .roots import Owner, Root
from .search import Search
from .steps import BASE, GRAD, GRAPH, Step, phrase
from .tensors import Tensors
from .walk import Walk, reachable

_CALLBACKS = (types.FunctionType, types.MethodType, functools.partial)


def add_roots(walk: Walk, full: FullSearch, search: Search, limit: TimeLimit) -> None:
    objects = [each for number, each in full.new_leads.items() if number not in walk.numbers]
    missed = set(map(id, full.missed))
    full.close()
    walk.names_coroutines = False  # One that nothing reaches may be garbage.
    try:
        _add_roots(walk, objects, missed, search, limit)
    finally:
        objects.clear()  # Our own frames are among them, and the cycle would keep them all.


def _add_roots(walk: Walk, objects: list[Any], missed: set[int], search: Search, limit: TimeLimit) -> None:
    kinds, tensors = search.kinds, search.tensors
    # The last has no reference but ours, which shows how many of the others' are ours too.
    objects.append([])
    counts = list(map(sys.getrefcount, objects))
    place_of = dict(zip(map(id, objects), range(len(objects))))
    parents: dict[int, list[int]] = defaultdict(list)
    for place, referents in enumerate(map(gc.get_referents, objects)):
        limit.check()
        for child in filter(place_of.__contains__, map(id, referents)):
            parents[place_of[child]].append(place)

    ancestors = reachable([place_of[number] for number in missed & place_of.keys()], parents.__getitem__)
    children: dict[int, list[int]] = defaultdict(list)
    for child in ancestors:
        for parent in parents[child]:
            children[parent].append(child)
    outside = {place for place in ancestors if counts[place] - counts[-1] > len(parents[place])}
    is_tensor = {place for place in ancestors if kinds.of(objects[place]).role is Role.TENSOR}
    kept = reachable(outside - is_tensor, children.__getitem__)
    for place in sorted(outside - is_tensor):
        walk.add_root(_held_from_c(objects[place], kinds, bool(children[place])), objects[place])
    for place in sorted(is_tensor - kept):
        limit.check()
        tensor, kind = objects[place], kinds.of(objects[place])
        # The collector spares a tensor that C++ holds, and so all that its attributes lead to.
        if place in outside or tensors.is_shared_with_cpp(tensor, kind):
            reached = reachable([place], children.__getitem__)
            kept |= reached
            cycle = _cycle_through_cpp(tensor, [objects[at] for at in reached & is_tensor], kinds, tensors)
            node = walk.add_root(cycle or Root(Owner.UNEXPLAINED), tensor)
            # A storage's Python object lasts as long as the storage, so it shows nothing about who holds that.
            if node is not None and not cycle and not tensors.is_storage(kind):
                walk.graph.held_from_outside.add(node)
    for place in sorted(ancestors - kept):
        walk.add_root(Root(Owner.GARBAGE), objects[place])


def _hidden(words: str, cause: str) -> Root:
    return Root(Owner.HIDDEN, phrase(words), cause)


def _cycle_through_cpp(tensor: object, reached: list[object], kinds: Kinds, tensors: Tensors) -> Root | None:
    """`reached` has the tensors that its attributes lead to."""

    def following(item: object, step: Step) -> object:
        return dict(tensors.hidden_edges(item, kinds.of(item))).get(step)

    if any(following(each, BASE) is tensor for each in reached):
        if "_is_flat_param" in kinds.of(tensor).instance_dict(tensor):
            return _hidden("the flat parameters of dropped FSDP models", "flat_parameters")
        return _hidden("a tensor whose attributes lead to a view of it", "view_cycle")
    # `backward(create_graph=True)` gives a leaf a gradient whose graph holds the leaf.
    gradient = following(tensor, GRAD)
    if gradient is not None and following(gradient, GRAPH) is not None:
        return _hidden("a tensor whose .grad refers back to it", "gradient_cycle")
    return None


def _held_from_c(item: Any, kinds: Kinds, has_leads: bool) -> Root:
    kind = kinds.of(item)
    if kind.role is Role.NODE:
        # Only a custom function has a `ctx` whose attributes can hold a tensor.
        is_custom = has_leads and "saved_tensors" in kind.attributes
        name = f"the ctx of {CLASS_NAME(kind.cls)}"
        return _hidden(name, "context") if is_custom else Root(Owner.UNEXPLAINED)
    holder = "C code or an object that gc.freeze() hides" if is_much_frozen() else "C code"
    if not any(kind.cls is cls for cls in _CALLBACKS):
        return _hidden(f"<{CLASS_NAME(kind.cls)} held by {holder}>", "c_code")
    function = item.func if type(item) is functools.partial else getattr(item, "__func__", item)
    name = function.__qualname__ if type(function) is types.FunctionType else CLASS_NAME(type(item))
    if _can_compare_callbacks(kinds) and id(item) in _exit_callbacks():
        return Root(Owner.HIDDEN, phrase("atexit") + phrase(name), "atexit")
    return _hidden(f"<callback {name} held by {holder}>", "c_code")


def _can_compare_callbacks(kinds: Kinds) -> bool:
    """Not if one of them could be an instance of a class of the user's that has its own `__eq__`."""
    callables = (kind for kind in list(kinds.by_id.values()) if "__call__" in kind.attributes)
    modules = {module_of(it.cls) for it in callables if type(it.attributes["__eq__"]) is types.FunctionType}
    return "__main__" not in modules and all(is_library(globals_of(name).get("__file__")) for name in modules)


def _exit_callbacks() -> set[int]:
    """`atexit` has no way to list them, but compares each with what it is asked to unregister."""
    found: set[int] = set()

    class EqualToNone:
        def __eq__(self, other: object) -> bool:
            found.add(id(other))
            return False

    atexit.unregister(EqualToNone())  # type: ignore[arg-type]
    return found
