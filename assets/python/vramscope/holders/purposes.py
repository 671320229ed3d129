"""Tells what each tensor is for, from who refers to it: the `by_kind` of a report."""

from __future__ import annotations

from typing import Iterable

from .kinds import Role
from .objects import Member
from .paths import Paths
from .roots import FORWARD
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
_PLAIN = (Role.TENSOR, Role.CONTAINER)


def of_nodes(paths: Paths) -> dict[int, str]:
    """For those that are more than just tensors. One that serves two purposes has the first of `PURPOSES`."""
    roles, children, kinds = paths.roles, paths.children, paths.graph.kinds
    starts: dict[str, list[int]] = {purpose: [] for purpose in PURPOSES}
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
        elif role is Role.TENSOR:
            starts[GRADIENTS] += [child for label, child in edges if label == GRAD]
            if "torch.Parameter" in kinds[node].names:
                starts[WEIGHTS].append(node)
            elif any(label == GRAPH for label, _ in paths.graph.children[node]):
                starts[ACTIVATIONS].append(node)
        if node in paths.root_of and paths.root_of[node].cause == FORWARD and role is not Role.MODULE:
            starts[ACTIVATIONS].append(node)
    found: dict[int, str] = {}
    for purpose in PURPOSES:
        _spread(paths, starts[purpose], purpose, found)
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
