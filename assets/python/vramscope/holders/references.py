"""Works out, for each tensor, the references that must go before it is freed.

A reference is something that the job's author can delete: a variable, or an object's attribute. Lists,
closures, tracebacks and autograd graphs only pass a reference on. So the way to a tensor is traced back to
the last variable or attribute, and no further: `model.outs` is one reference however many names `model` has.

A model's own tensors are different, since they go only with the model. For those it is every root that
reaches them.
"""

from __future__ import annotations

from collections import deque
from typing import Callable, Iterator

from .._runtime.work import TimeLimit
from .kinds import Role
from .paths import Paths
from .purposes import KV_CACHE
from .roots import COMPILER, Owner, Root
from .steps import ANY, ATTRIBUTE, Path, Step, longer
from .walk import children_first

METRIC = "torchmetrics.Metric"
_HAVE_ATTRIBUTES = (Role.OBJECT, Role.MODULE, Role.OPTIMIZER)


class Reference:
    """One variable or attribute, or the like ones of many objects: `results[*].logits`."""

    def __init__(self, root: Root, pattern: Path, family: object, number: int) -> None:
        self.root, self.pattern, self.number = root, pattern, number
        # References of one family are one cause, and share a row: a metric's states, or a record's fields.
        self.family = family
        # Each one's exact path, the object that has it as an attribute if any, and what it refers to.
        self.members: list[tuple[Path, int | None, int]] = []


class References:
    def __init__(self, paths: Paths, limit: TimeLimit) -> None:
        self._paths, self._limit = paths, limit
        self._all: dict[tuple[Owner, Path], int] = {}
        self._list: list[Reference] = []
        variables: dict[int, int] = {}
        for root, node in self._variables():
            bit = self._bit(root, root.path, root.path, (root.path, None, node))
            variables[node] = variables.get(node, 0) | bit
        # Each set of references is a number, with one bit for each.
        self._reaching = self._spread(variables, lambda *_: True)
        self._nearest = self._spread(self._with_attributes(variables), self._passes_on)

    def nearest(self, node: int) -> int:
        return self._nearest.get(node, 0)

    def reaching(self, node: int) -> int:
        return self._reaching.get(node, 0)

    def listed(self, bits: int) -> list[Reference]:
        found = []
        while bits:
            lowest = bits & -bits
            found.append(self._list[lowest.bit_length() - 1])
            bits ^= lowest
        return found

    def _variables(self) -> Iterator[tuple[Root, int]]:
        """Leaves out a function's parameter that is only its caller's variable again."""
        named: set[int] = set()
        for root, node in self._paths.roots:
            if not (root.is_local and node in named):
                yield root, node
            if root.owner == Owner.USER or root.is_local:
                named.add(node)

    def _bit(self, root: Root, pattern: Path, family: object, member: tuple[Path, int | None, int]) -> int:
        place = self._all.setdefault((root.owner, pattern), len(self._list))
        if place == len(self._list):
            self._list.append(Reference(root, pattern, family, place))
        self._list[place].members.append(member)
        return 1 << place

    def _is_attribute(self, parent: int, step: Step) -> bool:
        paths = self._paths
        if paths.roles[parent] not in _HAVE_ATTRIBUTES or parent in paths.inner:
            return False
        root = paths.root_of.get(parent)
        is_named = root is not None and root.owner < Owner.LEFTOVER and root.path != COMPILER
        return is_named and (step.sort == ATTRIBUTE or step.is_member)

    def _with_attributes(self, variables: dict[int, int]) -> dict[int, int]:
        paths, seeds = self._paths, dict(variables)
        for parent, edges in paths.children.items():
            self._limit.check()
            for step, child in edges:
                if self._is_attribute(parent, step):
                    exact, owner = paths.path_and_pattern(parent)
                    pattern = longer(owner, paths.general(parent, step, child))
                    kind = paths.graph.kinds[parent]
                    is_record = owner[-1:] == (ANY,) and kind.role is Role.OBJECT
                    is_whole = is_record or METRIC in kind.names or not KV_CACHE.isdisjoint(kind.names)
                    family = (owner, id(kind.cls)) if is_whole else pattern
                    root, member = paths.root_of[parent], (longer(exact, step), parent, child)
                    seeds[child] = seeds.get(child, 0) | self._bit(root, pattern, family, member)
        users = sum(1 << place for place, each in enumerate(self._list) if each.root.owner == Owner.USER)
        # A list that the user has a name for can be emptied, whatever else can reach it, such as a hook's closure.
        containers = (node for node in seeds if paths.graph.kinds[node].container in (list, dict, deque))
        self._clearable = {node for node in containers if seeds[node] & users}
        for node in self._clearable:
            seeds[node] &= users
        return seeds

    def _passes_on(self, parent: int, step: Step, child: int) -> bool:
        if child in self._clearable and self._paths.roles[parent] is not Role.CONTAINER:
            return False
        return not self._is_attribute(parent, step)

    def _spread(self, seeds: dict[int, int], passes: Callable[[int, Step, int], bool]) -> dict[int, int]:
        """Hands each reference on from parent to child, in an order that visits few nodes twice."""
        onward = {}
        for node, edges in self._paths.children.items():
            self._limit.check()
            onward[node] = [child for step, child in edges if passes(node, step, child)]
        bits, order = dict(seeds), children_first(seeds, onward.__getitem__)[::-1]
        changed = set(seeds)
        while changed:
            for node in order:
                if node in changed:
                    self._limit.check()
                    changed.remove(node)
                    for child in onward[node]:
                        before = bits.get(child, 0)
                        if before | bits[node] != before:
                            bits[child] = before | bits[node]
                            changed.add(child)
        return bits
