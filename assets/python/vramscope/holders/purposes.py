"""Tells what each tensor is for, from who refers to it: the `by_kind` of a report."""

from __future__ import annotations

from typing import Iterable

from ..frameworks import registry
from ..frameworks.base import ParameterTrees
from .kinds import Role, module_of
from .paths import Paths
from .roots import PASSES
from .steps import GRAD, GRAPH, attribute

PURPOSES = ("weights", "gradients", "optimizer", "activations", "workspaces", "tensors")
WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, WORKSPACES, TENSORS = PURPOSES
OF_A_MODEL = (WEIGHTS, GRADIENTS, OPTIMIZER)
KV_CACHE = frozenset({"transformers.Cache", "transformers.CacheLayerMixin"})
# The scales of quantised weights.
_QUANTISATION = frozenset({"bitsandbytes.QuantState", "bitsandbytes.MatmulLtState"})
# The attributes of an optimizer.
PARAM_GROUPS, STATE = attribute("param_groups"), attribute("state")
_BRANCHES = (Role.CONTAINER, Role.OBJECT)
_PLAIN = (Role.TENSOR, Role.CONTAINER)


def of_nodes(paths: Paths) -> dict[int, str]:
    """For those that are more than just tensors. One that serves two purposes has the first of `PURPOSES`."""
    roles, children, kinds = paths.roles, paths.children, paths.graph.kinds
    starts: dict[str, list[int]] = {purpose: [] for purpose in PURPOSES}
    found: dict[int, str] = {}
    for name, framework in registry.ALL.items():
        found.update(_of_trees(paths, name, framework.parameter_trees) if framework.parameter_trees else {})
    for node, edges in children.items():
        role = roles[node]
        if role is Role.MODULE:
            starts[WEIGHTS] += [child for step, child in edges if step.is_member]
        elif role is Role.OPTIMIZER:
            starts[WEIGHTS] += [child for step, child in edges if step == PARAM_GROUPS]
            starts[OPTIMIZER] += [child for step, child in edges if step == STATE]
        elif role in (Role.NODE, Role.SAVED) or (role is Role.OBJECT and KV_CACHE & kinds[node].names):
            starts[ACTIVATIONS] += [child for _, child in edges]
        elif role is Role.OBJECT and not _QUANTISATION.isdisjoint(kinds[node].names):
            found[node] = WEIGHTS
            starts[WEIGHTS] += [child for _, child in edges]
        elif role is Role.TENSOR:
            starts[GRADIENTS] += [child for step, child in edges if step == GRAD]
            if "torch.Parameter" in kinds[node].names:
                starts[WEIGHTS].append(node)
                # A library's own class of parameter keeps its scales as attributes.
                if module_of(kinds[node].cls).partition(".")[0] != "torch":
                    starts[WEIGHTS] += [child for step, child in edges if step not in (GRAD, GRAPH)]
            elif any(step == GRAPH for step, _ in paths.graph.children[node]):
                starts[ACTIVATIONS].append(node)
        if node in paths.root_of and paths.root_of[node].cause in PASSES and role is not Role.MODULE:
            starts[ACTIVATIONS].append(node)
    for purpose in PURPOSES:
        _spread(paths, starts[purpose], purpose, found)
    return found


def _of_trees(paths: Paths, framework: str, trees: ParameterTrees) -> dict[int, str]:
    arrays = {node for node, found in paths.graph.storages.items() if found[0].framework == framework}
    if not arrays:
        return {}

    def arrays_in(tops: list[int]) -> set[int]:
        return arrays & paths.descendants(tops, lambda parent, _: paths.roles[parent] in _BRANCHES)

    classes = {node: paths.graph.kinds[node].names for node in paths.children}
    named = [(root.path[-1], node) for root, node in paths.roots if root.path]
    named += [edge for edges in paths.children.values() for edge in edges]
    weights = [node for step, node in named if trees.weight_name.search(str(step.name))]
    weights += [node for node, names in classes.items() if names & trees.weight_classes]
    prefixes = trees.optimizer_class_prefixes
    states = [node for node, names in classes.items() if any(name.startswith(prefixes) for name in names)]
    # An optimizer's state has the structure of the weights, and so their names and classes too.
    return {**dict.fromkeys(arrays_in(weights), WEIGHTS), **dict.fromkeys(arrays_in(states), OPTIMIZER)}


def _spread(paths: Paths, starts: Iterable[int], purpose: str, found: dict[int, str]) -> None:
    """Through containers, and into the tensors that a wrapper such as DTensor is made of."""
    waiting = list(starts)
    while waiting:
        node = waiting.pop()
        if node not in found and paths.roles[node] in _PLAIN:
            found[node] = purpose
            is_wrapper = paths.roles[node] is Role.TENSOR and node not in paths.graph.storages
            if paths.roles[node] is Role.CONTAINER or is_wrapper:
                waiting += [child for step, child in paths.children[node] if step not in (GRAD, GRAPH)]
