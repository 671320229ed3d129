"""Tells what each tensor is for, from who refers to it: the `by_kind` of a report."""

from __future__ import annotations

import re
from typing import Iterable

from .kinds import Role, module_of
from .objects import Member
from .paths import Paths
from .roots import PASSES
from .tensors import GRAD, GRAPH

WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, WORKSPACES, TENSORS = PURPOSES = (
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "workspaces",
    "tensors",
)
OF_A_MODEL = (WEIGHTS, GRADIENTS, OPTIMIZER)
KV_CACHE = frozenset({"transformers.Cache", "transformers.CacheLayerMixin"})
# The scales of quantised weights.
_QUANTISATION = frozenset({"bitsandbytes.QuantState", "bitsandbytes.MatmulLtState"})
_JAX_WEIGHTS = frozenset({"flax.Param", "equinox.Module"})
_JAX_OPTIMIZERS = ("optax.", "flax.OptState", "jax.OptimizerState")
# JAX's weights are mostly plain dicts, which only their name tells from others.
_JAX_WEIGHTS_NAME = re.compile(r"(?<![a-z])(params|parameters|weights)\W*$")
_PLAIN = (Role.TENSOR, Role.CONTAINER)


def of_nodes(paths: Paths) -> dict[int, str]:
    """For those that are more than just tensors. One that serves two purposes has the first of `PURPOSES`."""
    roles, children, kinds = paths.roles, paths.children, paths.graph.kinds
    starts: dict[str, list[int]] = {purpose: [] for purpose in PURPOSES}
    found = _of_jax(paths)
    for node, edges in children.items():
        role = roles[node]
        if role is Role.MODULE:
            starts[WEIGHTS] += [child for label, child in edges if isinstance(label, Member)]
        elif role is Role.OPTIMIZER:
            starts[WEIGHTS] += [child for label, child in edges if label == ".param_groups"]
            starts[OPTIMIZER] += [child for label, child in edges if label == ".state"]
        elif role in (Role.NODE, Role.SAVED) or not KV_CACHE.isdisjoint(
            kinds[node].names if role is Role.OBJECT else ()
        ):
            starts[ACTIVATIONS] += [child for _, child in edges]
        elif role is Role.OBJECT and not _QUANTISATION.isdisjoint(kinds[node].names):
            found[node] = WEIGHTS
            starts[WEIGHTS] += [child for _, child in edges]
        elif role is Role.TENSOR:
            starts[GRADIENTS] += [child for label, child in edges if label == GRAD]
            if "torch.Parameter" in kinds[node].names:
                starts[WEIGHTS].append(node)
                # A library's own class of parameter keeps its scales as attributes.
                if module_of(kinds[node].cls).partition(".")[0] != "torch":
                    starts[WEIGHTS] += [child for label, child in edges if label not in (GRAD, GRAPH)]
            elif any(label == GRAPH for label, _ in paths.graph.children[node]):
                starts[ACTIVATIONS].append(node)
        if node in paths.root_of and paths.root_of[node].cause in PASSES and role is not Role.MODULE:
            starts[ACTIVATIONS].append(node)
    for purpose in PURPOSES:
        _spread(paths, starts[purpose], purpose, found)
    return found


def _of_jax(paths: Paths) -> dict[int, str]:
    arrays = {node for node, found in paths.graph.storages.items() if found[0].library == "jax"}
    if not arrays:
        return {}
    kinds = paths.graph.kinds
    named = [(root.name, node) for root, node in paths.roots]
    named += [(str(label), child) for edges in paths.children.values() for label, child in edges]
    weights = [node for name, node in named if _JAX_WEIGHTS_NAME.search(name)]
    weights += [node for node in paths.children if not _JAX_WEIGHTS.isdisjoint(kinds[node].names)]
    states = [
        node for node in paths.children if any(name.startswith(_JAX_OPTIMIZERS) for name in kinds[node].names)
    ]
    # An optimizer's state has the structure of the weights, and so their names and classes too.
    return {
        **dict.fromkeys(arrays & _inside(paths, weights), WEIGHTS),
        **dict.fromkeys(arrays & _inside(paths, states), OPTIMIZER),
    }


def _inside(paths: Paths, trees: list[int]) -> set[int]:
    found, waiting = set(trees), list(trees)
    while waiting:
        node = waiting.pop()
        if paths.roles[node] in (Role.CONTAINER, Role.OBJECT):
            new = {child for _, child in paths.children[node]} - found
            found |= new
            waiting += new
    return found


def _spread(paths: Paths, starts: Iterable[int], purpose: str, found: dict[int, str]) -> None:
    """Through containers, and into the tensors that a wrapper such as DTensor is made of."""
    waiting = list(starts)
    while waiting:
        node = waiting.pop()
        if node not in found and paths.roles[node] in _PLAIN:
            found[node] = purpose
            is_wrapper = paths.roles[node] is Role.TENSOR and node not in paths.graph.storages
            if paths.roles[node] is Role.CONTAINER or is_wrapper:
                waiting += [child for label, child in paths.children[node] if label not in (GRAD, GRAPH)]
