"""Divides live memory into rows: for each cause, the blocks that go when its references do.

Rows never overlap. `names` extends their paths, and `advice` their remedies.
"""

from __future__ import annotations

from collections import Counter, deque
from typing import Any, Iterable

from .._runtime.work import TimeLimit
from . import purposes
from .kinds import Role, module_of
from .memory import Memory
from .names import Name, Namer
from .paths import Paths
from .purposes import ACTIVATIONS, GRADIENTS, OF_A_MODEL, PARAM_GROUPS, PURPOSES, STATE, TENSORS
from .references import Reference, References
from .roots import AUTOGRAD, PASSES, Owner, Root
from .steps import BASE, GRAD, Path, attribute, is_within, longer

MODEL, STEP, BUCKETS, PLAIN = "model", "step", "buckets", "plain"
# Only so many groups are considered for joining, and only so many models are told apart under one root.
_MOST_GROUPS = 240
# A group is negligible if deleting its references would free more than this many times its own bytes.
_NEGLIGIBLE_RATIO = 5
# Weights that are plain arrays have no module around them, so they are told apart only by the variables that reach them.
_PARAMETER_TREE = -2
_LASTING = (Owner.USER, Owner.SHELL, Owner.LIBRARY, Owner.LEFTOVER)


class Row:
    def __init__(self, sort: str, references: Iterable[Reference], key: frozenset[Any]) -> None:
        self.sort = sort
        self.references = list(references)
        # What the row is known by, also from one scan to the next.
        self.key = key
        self.blocks: set[int] = set()
        self.bytes = 0

    def take(self, other: Row) -> None:
        self.blocks |= other.blocks
        self.bytes += other.bytes
        if other.key == self.key or self.sort != MODEL:
            self.references += [each for each in other.references if each not in self.references]

    def covers(self, other: Row) -> bool:
        """Whether the other's memory goes too when this one's references do."""
        if other.sort != self.sort or self.sort not in (MODEL, PLAIN):
            return False
        if self.sort == PLAIN:
            return other.key <= self.key
        # Deleting `trainer` also deletes `trainer.optimizer`.
        return all(any(is_within(path, own) for own in self.key) for path in other.key)


class Rows:
    def __init__(self, paths: Paths, memory: Memory, limit: TimeLimit) -> None:
        self.paths, self.memory, self._limit = paths, memory, limit
        self._references = References(paths, limit)
        self._purposes = purposes.of_nodes(paths)
        self._order = {root: place for place, (root, _) in reversed(list(enumerate(paths.roots)))}
        self._variables = {node for _, node in paths.roots}
        # The tensors in each block, and what each block is for.
        self.nodes: dict[int, list[int]] = {}
        self.viewed: Counter[int] = Counter()
        self.purpose: dict[int, str] = {}
        for node, storages in paths.graph.storages.items():
            limit.check()
            for storage in storages if node in paths.root_of else ():
                block = memory.block_of(storage)
                if block is not None:
                    self.nodes.setdefault(block, []).append(node)
                    self.viewed[block] += storage.viewed if self._is_shown(node) else 0
        self.garbage: set[int] = set()
        self.unexplained: set[int] = set()
        # For each block that only leftovers and garbage hold, the paths of the leftovers.
        self.droppable: dict[int, tuple[Path, ...]] = {}
        self.rows = self._joined([*self._groups(), *self._buckets()])

    def _is_shown(self, node: int) -> bool:
        """The base of a view is not, if that is all that it is."""
        steps = [step for step, _ in self.paths.parents[node]]
        is_more_than_base = node in self._variables or steps.count(BASE) < len(steps)
        return is_more_than_base and self.paths.root_of[node].owner < Owner.GARBAGE

    def namer(self, blocks: Iterable[int]) -> Namer:
        sizes: dict[int, dict[int, int]] = {}
        for block in blocks:
            for node in self.nodes[block]:
                sizes.setdefault(node, {})[block] = self.memory.sizes[block]
        return Namer(self.paths, sizes)

    def _groups(self) -> list[Row]:
        alike: dict[tuple[str, int, int], list[int]] = {}
        for block, nodes in self.nodes.items():
            self._limit.check()
            node = min(nodes, key=lambda node: PURPOSES.index(self._purposes.get(node, TENSORS)))
            purpose = self.purpose[block] = self._purposes.get(node, TENSORS)
            unit = self._unit(node) if purpose in OF_A_MODEL else None
            bits = 0
            for each in nodes:
                bits |= self._references.nearest(each) if unit is None else self._references.reaching(each)
            sort = MODEL if unit is not None else STEP if purpose == ACTIVATIONS else PLAIN
            alike.setdefault((sort, bits, -1 if unit is None else unit), []).append(block)

        rows: dict[tuple[str, frozenset[Any]], Row] = {}
        largest = sorted(alike.items(), key=lambda item: -self.memory.size_of(item[1]))
        for place, ((sort, bits, _), blocks) in enumerate(largest):
            self._limit.check()
            row = self._row(sort, self._references.listed(bits), blocks, is_large=place < _MOST_GROUPS)
            if row is not None and rows.setdefault((row.sort, row.key), row) is not row:
                rows[row.sort, row.key].take(row)
        return list(rows.values())

    def _unit(self, node: int) -> int | None:
        """The whole model or the optimizer that a tensor is part of, if any."""
        if self.paths.roles[node] is Role.ARRAY:
            return _PARAMETER_TREE
        paths, unit, waiting, seen = self.paths, None, [node], {node}
        while waiting:
            node = waiting.pop()
            for step, parent in paths.parents[node]:
                role = paths.roles[parent]
                is_state = role is Role.MODULE and paths.roles[node] is Role.OBJECT
                if (step.is_member or is_state) and parent not in seen:
                    unit, waiting = parent, [parent]
                    seen.add(parent)
                    break
                if role is Role.OPTIMIZER and step in (STATE, PARAM_GROUPS) and unit is None:
                    unit = parent
                is_inside = parent in self._purposes and self._purposes[parent] != ACTIVATIONS
                if is_inside and parent not in seen and paths.roles[node] is not Role.MODULE:
                    seen.add(parent)
                    # A parameter's module is tried before the lists of its optimizer.
                    waiting.insert(len(waiting) if role is Role.TENSOR else 0, parent)
        return unit

    def _row(self, sort: str, found: list[Reference], blocks: list[int], is_large: bool) -> Row | None:
        owners = {each.root.owner for each in found}
        is_held = any(self._is_held_from_outside(node) for block in blocks for node in self.nodes[block])
        if min(owners, default=None) == Owner.LEFTOVER and Owner.HIDDEN not in owners and not is_held:
            leftovers = tuple(each.root.path for each in found if each.root.path)
            self.droppable.update(dict.fromkeys(blocks, leftovers))
        chosen = [each for each in found if each.root.owner in _LASTING]
        if owners.isdisjoint(_LASTING[:-1]) and Owner.CALL not in owners:
            sort = PLAIN  # A traceback is one cause, whether it holds a model or its activations.
        if not chosen and Owner.CALL in owners:
            chosen = [min((each for each in found if each.root.owner == Owner.CALL), key=self._depth)]
            sort = PLAIN if sort == STEP and self._is_kept(chosen[0]) else sort
        elif sort == STEP:
            sort = PLAIN
        chosen = chosen or [each for each in found if each.root.owner == Owner.HIDDEN]
        if not chosen:
            for block in blocks:
                is_held = any(map(self._is_held_from_outside, self.nodes[block]))
                is_garbage = Owner.GARBAGE in owners and not is_held
                (self.garbage if is_garbage else self.unexplained).add(block)
                if is_garbage:
                    self.droppable[block] = ()
            return None
        if sort == MODEL:
            if any(each.root.owner == Owner.USER and not each.root.is_local for each in chosen):
                chosen = [each for each in chosen if not self._is_keywords(each)]
            namer = self.namer(blocks) if is_large else None
            key: frozenset[Any] = frozenset((namer.name(each) if namer else each).pattern for each in chosen)
        else:
            key = frozenset(() if sort == STEP else (each.family for each in chosen))
        row = Row(sort, chosen, key)
        row.blocks, row.bytes = set(blocks), self.memory.size_of(blocks)
        return row

    def _depth(self, reference: Reference) -> int:
        """Outer functions' variables come first, as their names stay the same for longer."""
        return self._order.get(reference.root, 0)

    def _is_keywords(self, reference: Reference) -> bool:
        """A callback's `**kwargs`, which has a whole model in it and goes when the callback returns."""
        node = reference.members[0][2]
        values = (self.paths.roles[child] for _, child in self.paths.children[node])
        is_dict = reference.root.is_local and self.paths.graph.kinds[node].cls is dict
        return is_dict and {Role.MODULE, Role.OPTIMIZER} <= set(values)

    def _is_kept(self, reference: Reference) -> bool:
        """Whether a running function has put it somewhere that outlasts the step, such as a cache or a list."""
        _, owner, node = reference.members[0]
        cls = self.paths.graph.kinds[node].cls
        if owner is not None:
            return reference.root.cause != AUTOGRAD and not self._is_checkpoints(owner)
        return reference.root.cause not in PASSES and (cls is list or cls is deque)

    def _is_checkpoints(self, node: int) -> bool:
        return module_of(self.paths.graph.kinds[node].cls) == "torch.utils.checkpoint"

    def _is_held_from_outside(self, node: int) -> bool:
        """A reference from C++ is accounted for if it is a graph's, a view's or a gradient's that we saw."""
        paths = self.paths
        seen = (step in (GRAD, BASE) or paths.roles[at] is Role.NODE for step, at in paths.parents[node])
        return node in paths.graph.held_from_outside and not any(seen)

    def _buckets(self) -> list[Row]:
        """DistributedDataParallel's: the blocks of just their sizes that nothing else accounts for."""
        rows, memory = [], self.memory
        for node, sizes in self.paths.graph.buckets.items():
            if node not in self.paths.root_of:
                continue
            path, _ = self.paths.path_and_pattern(node)
            reference = Reference(Root(Owner.USER, path), longer(path, attribute("reducer")), path, 0)
            reference.members.append((reference.pattern, None, node))
            row = Row(BUCKETS, [reference], frozenset([reference.pattern]))
            for size in sizes:
                block = memory.claim(size, self.nodes)
                if block is not None:
                    self.nodes[block], self.purpose[block] = [node], GRADIENTS
                    row.blocks.add(block)
            row.bytes = self.memory.size_of(row.blocks)
            if self.paths.root_of[node].owner == Owner.GARBAGE:
                self.garbage |= row.blocks
            elif row.blocks:
                rows.append(row)
        return rows

    def _joined(self, groups: list[Row]) -> list[Row]:
        """Gives a row whatever else deleting its references would free, such as an optimizer's state
        along with the parameters. A negligible group that two large holders share does not join them."""
        groups.sort(key=lambda row: -row.bytes)
        large = groups[:_MOST_GROUPS]
        offers = []
        for row in large:
            self._limit.check()
            within = [other for other in large if other is not row and row.covers(other)]
            freed = row.bytes + sum(other.bytes for other in within)
            if freed <= _NEGLIGIBLE_RATIO * row.bytes or all(other.bytes <= row.bytes for other in within):
                offers.append((freed, row, within))
        taken: set[int] = set()
        settled: set[int] = set()
        for _, row, within in sorted(offers, key=lambda offer: -offer[0]):
            if id(row) not in taken:
                settled.add(id(row))
                for other in within:
                    if id(other) not in taken and id(other) not in settled:
                        taken.add(id(other))
                        row.take(other)
        return sorted((row for row in groups if id(row) not in taken), key=lambda row: -row.bytes)

    def names(self, row: Row) -> tuple[list[Name], Counter[Path]]:
        """A row's references with their full paths, the user's first, and what it is made of."""
        namer = self.namer(row.blocks)
        references = sorted(row.references, key=lambda it: (it.root.owner, self._depth(it), it.number))
        names = [namer.name(each) for each in references]
        if row.sort == MODEL:
            # A callback's arguments lead to the user's own variables again, and go when it returns.
            bound = {node for each in references if not each.root.is_local for _, _, node in each.members}
            names = [name for name in names if not _is_local_alias(name, bound)]
        else:
            # Deleting `out` also deletes `out.cache`.
            wholes = [name.path() for name in names if name.path() == name.reference.root.path]
            names = [name for name in names if not any(_is_part(name.path(), whole) for whole in wholes)]
        return names, namer.parts(names)


def _is_local_alias(name: Name, bound: set[int]) -> bool:
    return name.reference.root.is_local and {node for _, node in name.members} <= bound


def _is_part(path: Path, whole: Path) -> bool:
    return len(path) > len(whole) and is_within(path, whole) and path[len(whole)].is_code
