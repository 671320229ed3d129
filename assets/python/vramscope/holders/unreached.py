"""Tells what keeps alive the tensors that no root reaches.

It does what the collector would do, without freeing anything: an object whose references all come from
other unreached objects is garbage, unless one that is held from outside leads to it.
"""

from __future__ import annotations

import functools
import types
from sys import modules
from typing import Any, Iterable

from ..agent.pacer import TimeLimit
from ..agent.stdlib import atexit, gc, sys
from .heap import Heap, is_much_frozen
from .kinds import CLASS_NAME, MODULE_DICT, Kinds, Role, module_of
from .roots import Owner, Root, is_library
from .tensors import BASE, GRAD, GRAPH, Tensors
from .walk import Walk

_CALLBACKS = (types.FunctionType, types.MethodType, functools.partial)


def add_roots(walk: Walk, heap: Heap, kinds: Kinds, tensors: Tensors, limit: TimeLimit) -> None:
    objects = [each for number, each in heap.new_leads.items() if number not in walk.numbers]
    strays = set(map(id, heap.strays))
    heap.close()
    try:
        roots = _roots(objects, strays, kinds, tensors, limit)
    finally:
        objects.clear()  # Our own frames are among them, and the cycle would keep them all.
    walk.names_coroutines = False  # One that nothing reaches may be garbage.
    for root, value, is_held in roots:
        node = walk.add_root(root, value)
        if is_held and node is not None:
            walk.graph.held_from_outside.add(node)


def _roots(
    objects: list[Any], strays: set[int], kinds: Kinds, tensors: Tensors, limit: TimeLimit
) -> list[tuple[Root, object, bool]]:
    # The last has no reference but ours, which shows how many of the others' are ours too.
    objects.append([])
    counts = list(map(sys.getrefcount, objects))
    place_of = dict(zip(map(id, objects), range(len(objects))))
    parents: dict[int, list[int]] = {}
    for place, referents in enumerate(map(gc.get_referents, objects)):
        limit.check()
        for child in filter(place_of.__contains__, map(id, referents)):
            parents.setdefault(place_of[child], []).append(place)

    ancestors = _closure([place_of[number] for number in strays & place_of.keys()], parents)
    children: dict[int, list[int]] = {}
    for child in ancestors:
        for parent in parents.get(child, ()):
            children.setdefault(parent, []).append(child)
    outside = {place for place in ancestors if counts[place] - counts[-1] > len(parents.get(place, ()))}
    is_tensor = {place for place in ancestors if kinds.of(objects[place]).role is Role.TENSOR}
    kept = _closure(outside - is_tensor, children)
    roots = [
        (_held_from_c(objects[place], kinds, place in children), objects[place], False)
        for place in sorted(outside - is_tensor)
    ]
    # The collector spares a tensor that C++ holds, and so all that its attributes lead to.
    shared = [
        place
        for place in sorted(is_tensor - kept)
        if place in outside or tensors.is_shared_with_cpp(objects[place], kinds.of(objects[place]))
    ]
    cycles, unexplained = [], []
    for place in shared:
        limit.check()
        reached = _closure([place], children)
        root = _cycle_through_cpp(
            objects[place], [objects[each] for each in reached & is_tensor], kinds, tensors
        )
        cycles += [(root, objects[place], False)] if root else []
        unexplained += [] if root else [place]
        kept |= reached
    for place in unexplained:
        # A storage's Python object lasts as long as the storage, so it shows nothing about who holds that.
        is_held = not tensors.is_storage(kinds.of(objects[place]))
        roots.append((Root(Owner.UNEXPLAINED, ""), objects[place], is_held))
    return (
        roots
        + cycles
        + [(Root(Owner.GARBAGE, ""), objects[place], False) for place in sorted(ancestors - kept)]
    )


def _closure(starts: Iterable[int], edges: dict[int, list[int]]) -> set[int]:
    found, waiting = set(starts), list(starts)
    while waiting:
        for other in edges.get(waiting.pop(), ()):
            if other not in found:
                found.add(other)
                waiting.append(other)
    return found


def _cycle_through_cpp(tensor: object, reached: list[object], kinds: Kinds, tensors: Tensors) -> Root | None:
    """`reached` has the tensors that its attributes lead to."""

    def hidden(item: object, label: str) -> object:
        return dict(tensors.hidden_edges(item, kinds.of(item))).get(label)

    if any(hidden(each, BASE) is tensor for each in reached):
        if "_is_flat_param" in kinds.of(tensor).instance_dict(tensor):
            return Root(Owner.HIDDEN, "the flat parameters of dropped FSDP models", "flat_parameters")
        return Root(Owner.HIDDEN, "a tensor whose attributes lead to a view of it", "view_cycle")
    # `backward(create_graph=True)` gives a leaf a gradient whose graph holds the leaf.
    gradient = hidden(tensor, GRAD)
    if gradient is not None and hidden(gradient, GRAPH) is not None:
        return Root(Owner.HIDDEN, "a tensor whose .grad refers back to it", "gradient_cycle")
    return None


def _held_from_c(item: Any, kinds: Kinds, has_leads: bool) -> Root:
    kind = kinds.of(item)
    if kind.role is Role.NODE:
        # Only a custom function has a `ctx` whose attributes can hold a tensor.
        is_custom = has_leads and "saved_tensors" in kind.attributes
        name = f"the ctx of {CLASS_NAME(kind.cls)}"
        return Root(Owner.HIDDEN, name, "context") if is_custom else Root(Owner.UNEXPLAINED, "")
    holder = "C code or an object that gc.freeze() hides" if is_much_frozen() else "C code"
    if not any(kind.cls is cls for cls in _CALLBACKS):
        return Root(Owner.HIDDEN, f"<{CLASS_NAME(kind.cls)} held by {holder}>", "c_code")
    function = item.func if type(item) is functools.partial else getattr(item, "__func__", item)
    name = function.__qualname__ if type(function) is types.FunctionType else CLASS_NAME(type(item))
    if _can_compare_callbacks(kinds) and id(item) in _exit_callbacks():
        return Root(Owner.HIDDEN, f"atexit → {name}", "atexit")
    return Root(Owner.HIDDEN, f"<callback {name} held by {holder}>", "c_code")


def _can_compare_callbacks(kinds: Kinds) -> bool:
    """Not if one of them could be an instance of a class of the user's that has its own `__eq__`."""
    return not any(
        "__call__" in kind.attributes
        and type(kind.attributes["__eq__"]) is types.FunctionType
        and (module_of(kind.cls) == "__main__" or not is_library(_file_of(kind.cls)))
        for kind in list(kinds.by_id.values())
    )


def _file_of(cls: type) -> object:
    module = modules.get(module_of(cls))
    return MODULE_DICT(module).get("__file__") if type(module) is types.ModuleType else None


def _exit_callbacks() -> set[int]:
    """`atexit` has no way to list them, but compares each with what it is asked to unregister."""
    found: set[int] = set()

    class EqualToNone:
        def __eq__(self, other: object) -> bool:
            found.add(id(other))
            return False

    atexit.unregister(EqualToNone())  # type: ignore[arg-type]
    return found
