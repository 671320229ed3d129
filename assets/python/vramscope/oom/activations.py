"""Tells which module saved each activation, and how far through the model a forward pass had come.

No hook was there to see it, so it is worked out from a `Scan`'s graph. A node that uses a parameter ran in
that parameter's module. Any other, such as a softmax, ran between two that did, and so is charged to the
smallest module that contains both. A compiled model's graph is one node, which is charged to the whole model.
"""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from types import CellType, FrameType
from typing import Any, Iterator, Tuple

from .._runtime import frames as variables
from .._runtime.files import is_library
from ..holders.kinds import Role, bases_of, fields_of
from ..holders.purposes import ACTIVATIONS
from ..holders.scan import Scan
from ..holders.steps import ANY_LAYER, ATTRIBUTE, INDEX, KEY, LOCAL, VARIABLE, Path, Step
from ..holders.walk import children_first
from . import secrets, stacks

# A module's node after those of the modules around it, outermost first.
Place = Tuple[int, ...]

_MOST_MODULES = 12
# A weight reaches its operation through a few nodes that save nothing, such as a cast and a transposition.
_MOST_STEPS_FROM_WEIGHT = 3
# Logits are copied to a wider type, and again by the loss.
_LAST_LAYER_COPIES = 3
# A running module that spans more than this share of the model says little about how far the pass has come.
_WIDE_SHARE = 0.15


def describe(scan: Scan, frames: list[FrameType]) -> dict[str, Any]:
    savers = _Savers(scan)
    modules = [{"module": name, "bytes": size} for name, size in savers.sizes().most_common(_MOST_MODULES)]
    if not savers.order:
        # With no graph, nothing piles up as the pass goes on, and no gradients are to come.
        return {"modules": modules, "progress_percent": 100, "trainable": 0}
    progress = _progress(frames, savers.share_reached()) if stacks.phase(frames) == "forward" else 1
    percent = None if progress is None else max(round(100 * progress), 1)
    return {"modules": modules, "progress_percent": percent, "trainable": _trainable(frames)}


class _Savers:
    def __init__(self, scan: Scan) -> None:
        self._scan, self._paths = scan, scan.rows.paths
        self._blocks = {node: block for block, nodes in scan.rows.nodes.items() for node in nodes}
        # Every module in the order of registration, and the module that has each parameter's block.
        self._places: dict[int, Place] = {}
        self._owners: dict[int, Place] = {}
        modules = [node for node in self._paths.root_of if self._paths.roles[node] is Role.MODULE]
        inner = {child for node in modules for child in self._members(node)}
        for node in modules:
            if node not in inner:
                self._enter(node, ())
        # For each of the graph's nodes, the length of the longest way from it to a leaf.
        self._depths: dict[int, int] = {}
        nodes = (node for node in self._paths.root_of if self._paths.roles[node] is Role.NODE)
        for node in children_first(nodes, self._inputs):
            self._depths[node] = 1 + max(
                (self._depths.get(each, 0) for each in self._inputs(node)), default=0
            )
        self.order = sorted(self._depths, key=self._depths.__getitem__)
        self._anchors = {node: place for node in self.order if (place := self._anchor(node))}

    def _members(self, module: int) -> list[int]:
        return [child for step, child in self._paths.children[module] if step.is_member]

    def _enter(self, module: int, around: Place) -> None:
        place = self._places[module] = (*around, module)
        for child in self._members(module):
            if child in self._blocks:
                self._owners.setdefault(self._blocks[child], place)
            elif self._paths.roles[child] is Role.MODULE and child not in self._places:
                self._enter(child, place)

    def _inputs(self, node: int) -> list[int]:
        return [child for _, child in self._paths.children[node] if self._paths.roles[child] is Role.NODE]

    def _kept(self, node: int) -> list[int]:
        return [self._blocks[child] for _, child in self._paths.children[node] if child in self._blocks]

    def _weights(self, node: int, steps: int) -> Iterator[Place]:
        yield from (self._owners[block] for block in self._kept(node) if block in self._owners)
        for each in self._inputs(node) if steps else ():
            saves_nothing = all(block in self._owners for block in self._kept(each))
            if self._depths[each] <= _MOST_STEPS_FROM_WEIGHT and saves_nothing:
                yield from self._weights(each, steps - 1)

    def _anchor(self, node: int) -> Place:
        return _around(list(self._weights(node, _MOST_STEPS_FROM_WEIGHT)))

    def sizes(self) -> Counter[str]:
        """By module, with the layers of a stack taken together. A block counts for the first node that saved it."""
        before, after = dict(self._anchors), dict(self._anchors)
        for node in self.order:
            latest = max(self._inputs(node), key=self._depths.__getitem__, default=None)
            before.setdefault(node, before.get(latest, ()) if latest is not None else ())
        for node in reversed(self.order):
            # The nearest use comes last.
            for each in self._inputs(node):
                if each not in self._anchors and after.get(node):
                    after[each] = after[node]
        savers: dict[int, Place] = {}
        for node in self.order:
            # What follows the last module, such as the loss, is in none that is known.
            place = _around([before[node] or after[node], after[node]]) if after.get(node) else ()
            for block in self._kept(node):
                savers.setdefault(block, place)
        sizes: Counter[str] = Counter()
        for block, place in savers.items():
            if self._scan.rows.purpose[block] == ACTIVATIONS:
                sizes[self._name(place)] += self._scan.memory.sizes[block]
        return sizes

    def _name(self, place: Place) -> str:
        """As in `model.layers.*.mlp`. Whatever is inside such a part of a layer counts for the part."""
        if not place:
            return "(after the last layer that ran)"
        return secrets.mask_path(_layer_pattern(self._paths.path_and_pattern(place[-1])[0]))

    def share_reached(self) -> float:
        """Of the modules of the largest model, the share up to the last that the graph has used."""
        used = {place[-1] for place in self._anchors.values()}
        roots = Counter(place[0] for place in self._anchors.values()).most_common(1)
        modules = [node for node, place in self._places.items() if roots and place[0] == roots[0][0]]
        return max((count / len(modules) for count, node in enumerate(modules, 1) if node in used), default=0)


def _layer_pattern(path: Path) -> Path:
    """From the last local variable on, with every number as `*`, and to one step after the last of those."""
    steps: list[Step] = []
    for step in path:
        if step.sort == LOCAL:
            steps = [Step(VARIABLE, step.name)]
        else:
            is_number = step.sort in (INDEX, KEY, ATTRIBUTE) and str(step.name).isdigit()
            steps.append(ANY_LAYER if is_number else step)
    ends = [place + 2 for place, step in enumerate(steps[:-1]) if step == ANY_LAYER]
    return tuple(steps[: max(ends, default=None)])


def _around(places: list[Place]) -> Place:
    """The smallest module that contains all of these."""
    shared = [steps[0] for steps in zip(*places) if len(set(steps)) == 1]
    return tuple(shared) if places and tuple(shared) == places[0][: len(shared)] else ()


def _variables(frame: FrameType) -> dict[str, object]:
    found = {}
    for name, value in variables.variables(frame):
        with contextlib.suppress(ValueError):  # An empty cell.
            found[name] = value.cell_contents if type(value) is CellType else value
    return found


def _is_module(value: object) -> bool:
    return any(base is sys.modules["torch"].nn.Module for base in bases_of(type(value)))


def _parameters_of(module: object) -> list[Any]:
    return [each for each in list(fields_of(module).get("_parameters", {}).values()) if each is not None]


def _modules_in(module: object, seen: set[int]) -> Iterator[object]:
    if id(module) not in seen:
        seen.add(id(module))
        yield module
        for child in filter(_is_module, list(fields_of(module).get("_modules", {}).values())):
            yield from _modules_in(child, seen)


def _progress(frames: list[FrameType], share_reached: float) -> float | None:
    """The share of a whole pass's activations that have been made, going by the widths of the layers so far."""
    calls = [frame for frame in frames if frame.f_code.co_name == "_call_impl"]
    running = list(filter(_is_module, (_variables(frame).get("self") for frame in calls)))
    if not running:
        return None
    modules = list(_modules_in(running[-1], set()))
    widths = _widths(modules)
    start = next((place for place, module in enumerate(modules) if module is running[0]), 0)
    own = sum(widths[start : start + len(list(_modules_in(running[0], set())))])
    if not any(widths):
        return 1  # A loss is a module too, and runs after the model.
    if len(modules) == 1:
        return None  # The job calls its layers one by one.
    if own > _WIDE_SHARE * sum(widths) and fields_of(running[0]).get("_modules"):
        return max(sum(widths[:start]) / sum(widths), share_reached) or None
    return (sum(widths[:start]) + own / 2) / sum(widths) or None


def _widths(modules: list[object]) -> list[int]:
    """What each module's output costs for one token. A convolution's depends on its input, so those count alike."""
    fields = list(map(fields_of, modules))
    # The second is Hugging Face's name, in GPT-2.
    widths = [n if type(n := each.get("out_features", each.get("nf"))) is int else 0 for each in fields]
    if sum("kernel_size" in each for each in fields) >= sum(map(bool, widths)):
        return [int(bool(_parameters_of(module))) for module in modules]
    widths[max(place for place, width in enumerate(widths) if width)] *= _LAST_LAYER_COPIES
    return widths


def _trainable(frames: list[FrameType]) -> int:
    """The bytes of the parameters that will have gradients, in the models that the running functions can name."""
    values = [value for frame in frames for value in _variables(frame).values()]
    for frame in frames:
        values += [] if is_library(frame.f_code.co_filename) else list(frame.f_globals.values())
    seen: set[int] = set()
    modules = [module for root in filter(_is_module, values) for module in _modules_in(root, seen)]
    parameters = {id(each): each for module in modules for each in _parameters_of(module)}
    base = sys.modules["torch"].Tensor
    training = [each for each in parameters.values() if base.requires_grad.__get__(each)]
    return sum(base.numel(each) * base.element_size(each) for each in training)
