"""Reads the autograd graphs of a scan: what lies behind a tensor, and what sorts of operation made it."""

from __future__ import annotations

from collections import Counter
from typing import Iterable

from ..frameworks.base import Form
from ..holders.kinds import CLASS_NAME, Role, module_of
from ..holders.purposes import KV_CACHE
from ..holders.scan import Scan
from ..holders.steps import GRAPH
from .modules import Parameter

_PRODUCTS = ("AddmmBackward", "MmBackward", "ConvolutionBackward")
_SOFTMAXES = ("SoftmaxBackward", "SafeSoftmaxBackward")
# What a layer does to its weights before it uses them, in this order.
_ON_WEIGHTS = ("ToCopyBackward", "TBackward")
# A softmax over fewer rows or columns than this is no attention matrix.
_SHORTEST_ATTENTION = 32
# The operations between the two scale, mask and reshape.
_MOST_BEFORE_SOFTMAX = 12
_MOST_BRANCHES = 32


class Graph:
    """Its sets are of the nodes of the scan's own graph, which has the job's tensors and objects too."""

    def __init__(self, scan: Scan) -> None:
        self._scan, self._paths = scan, scan.rows.paths
        self._graph = self._paths.graph
        self.numbers = {id(self._graph.objects[node]): node for node in self._paths.root_of}
        self.block_of = {node: block for block, nodes in scan.rows.nodes.items() for node in nodes}
        self.operations = {node for node in self._paths.root_of if self._paths.roles[node] is Role.NODE}

    def behind(self, items: Iterable[object]) -> set[int]:
        """All that these objects lead to, but not through a module or an optimizer."""
        roles, ends = self._paths.roles, (Role.MODULE, Role.OPTIMIZER)
        starts = [node for node in map(self.numbers.get, map(id, items)) if node is not None]
        return self._paths.descendants(starts, lambda parent, _: roles[parent] not in ends)

    def owners(self) -> list[object]:
        """The tensors that have a graph."""
        children = self._paths.children.items()
        return [
            self._graph.objects[node] for node, edges in children if any(step == GRAPH for step, _ in edges)
        ]

    def branches_off(self, nodes: set[int]) -> set[int]:
        """What lies behind the other tensors that were computed from these. All graphs end in the same parameters."""
        inner = (nodes & self.operations).difference(self._named(nodes, ("AccumulateGrad",)))
        others = [each for each in self.owners() if self.numbers[id(each)] not in nodes]
        graphs = (self.behind([each]) for each in others) if len(others) <= _MOST_BRANCHES else ()
        return {node for each in graphs if not inner.isdisjoint(each) for node in each}

    def caches(self) -> set[int]:
        """The blocks in caches of keys and values."""
        kinds = self._graph.kinds
        objects = (node for node in self._paths.root_of if self._paths.roles[node] is Role.OBJECT)
        return self.blocks(
            self.behind(self._graph.objects[node] for node in objects if KV_CACHE & kinds[node].names)
        )

    def first_form(self, items: Iterable[object]) -> Form | None:
        return next(filter(None, map(self._scan.form_of, items)), None)

    def uses_any(self, nodes: set[int], parameters: Iterable[Parameter]) -> bool:
        return any(self.numbers.get(id(each.tensor)) in nodes for each in parameters)

    def blocks(self, nodes: Iterable[int]) -> set[int]:
        return {self.block_of[node] for node in nodes if node in self.block_of}

    def saved_tensors(self) -> set[int]:
        """The `id` of every tensor whose memory an operation has saved."""
        blocks = self.blocks(child for node in self.operations for _, child in self._paths.children[node])
        return {id(self._graph.objects[node]) for block in blocks for node in self._scan.rows.nodes[block]}

    def first_saved(self, nodes: set[int]) -> list[object]:
        """What was saved by the operations that have nothing but weights behind them. A model's inputs are among it."""

        def earlier(node: int) -> set[int]:
            return {child for _, child in self._paths.children[node]} & self.operations

        of_weights = set(self._named(nodes, ("AccumulateGrad",)))
        for beginning in _ON_WEIGHTS:
            of_weights.update(
                [node for node in self._named(nodes, (beginning,)) if earlier(node) <= of_weights]
            )
        first = (node for node in sorted(nodes & self.operations - of_weights) if earlier(node) <= of_weights)
        return [self._graph.objects[child] for node in first for _, child in self._paths.children[node]]

    def _named(self, nodes: set[int], beginnings: tuple[str, ...]) -> list[int]:
        kinds = self._graph.kinds
        return [
            node for node in nodes & self.operations if CLASS_NAME(kinds[node].cls).startswith(beginnings)
        ]

    def _outputs(self, nodes: set[int], beginnings: tuple[str, ...]) -> list[Form]:
        objects, kinds, read = self._graph.objects, self._graph.kinds, self._scan.tensors.output_of
        return list(
            filter(None, (read(objects[node], kinds[node]) for node in self._named(nodes, beginnings)))
        )

    def products(self, nodes: set[int]) -> list[Form]:
        """The outputs of the matrix products and the convolutions."""
        return self._outputs(nodes, _PRODUCTS)

    def attention(self, nodes: set[int]) -> Form | None:
        """The largest softmax that closely follows a batched product, and so is not one over classes or channels."""
        softmaxes = {node for node in self._named(nodes, _SOFTMAXES) if self._follows_product(node)}
        forms = self._outputs(softmaxes, _SOFTMAXES)
        return max(filter(is_like_attention, forms), key=lambda form: form.elements, default=None)

    def _follows_product(self, node: int) -> bool:
        near = {node}
        for _ in range(_MOST_BEFORE_SOFTMAX):
            near = {child for each in near for _, child in self._paths.children[each]} & self.operations
            if self._named(near, ("BmmBackward", "BaddbmmBackward")):
                return True
        return False

    def has(self, nodes: set[int], beginning: str) -> bool:
        return bool(self._named(nodes, (beginning,)))

    def is_checkpointed(self, nodes: set[int]) -> bool:
        modules = {module_of(self._graph.kinds[node].cls) for node in nodes}
        return "torch.utils.checkpoint" in modules or self.has(nodes, "CheckpointFunctionBackward")

    def uses(self, nodes: set[int], parameters: Iterable[int]) -> int:
        """How many times the graph uses most of the parameters that it does, which are given by `id`."""
        wanted = set(map(self.numbers.get, parameters))
        counts = Counter(
            child
            for node in nodes & self.operations
            for child in {child for _, child in self._paths.children[node]}
            if child in wanted
            and len(getattr(self._scan.form_of(self._graph.objects[child]), "shape", ())) == 1
        )
        return sorted(counts.values())[len(counts) // 2] if counts else 1


def is_like_attention(form: Form) -> bool:
    return form.is_float and len(form.shape) >= 3 and min(form.shape[-2:]) >= _SHORTEST_ATTENTION
