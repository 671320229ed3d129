"""Writes a reference as it appears in a row: on to the last step that all of the row's memory lies behind.

So `history` becomes `history['loss']` when that is all of it, and a traceback goes on to the variable that
holds the most. `references` says which references a row has.
"""

from __future__ import annotations

from collections import Counter
from typing import Mapping, NamedTuple

from .kinds import Role
from .objects import Label
from .paths import ANY, Paths, longer, written
from .references import Reference
from .roots import COMPILER
from .tensors import BASE, GRAPH

_MOST_STEPS = 12
_ENDS = (Role.TENSOR, Role.ARRAY, Role.NODE, Role.MODULE, Role.OPTIMIZER)
_MOST_LOCALS = 40


class Name(NamedTuple):
    reference: Reference
    # As a pattern, and exactly for each thing that it stands for, with that thing's node.
    pattern: str
    members: tuple[tuple[str, int], ...]
    # The nodes along the first member's way, from its root.
    way: tuple[int, ...]

    def text(self) -> str:
        pattern = self.pattern
        if len({exact for exact, _ in self.members}) == 1 and not pattern.endswith(ANY):
            return self.members[0][0]
        while pattern.endswith(ANY):
            pattern = pattern[: -len(ANY)]
        return pattern


class Namer:
    def __init__(self, paths: Paths, sizes: Mapping[int, Mapping[int, int]]) -> None:
        """`sizes` has, for each tensor to be named, its blocks and the size of each."""
        self._paths, self._sizes = paths, sizes
        self._leading = paths.ancestors(sizes)

    def name(self, reference: Reference) -> Name:
        paths = self._paths
        chosen = [member for member in reference.members if member[2] in self._leading] or reference.members
        _, owner, first = chosen[0]
        way = [*reversed(list(paths.way_back(owner)) if owner is not None else ()), first]
        pattern, members = reference.pattern, [(exact, node) for exact, _, node in chosen]
        passed = {node for _, node in members}
        for _ in range(_MOST_STEPS if reference.root.name != COMPILER else 0):
            if any(paths.roles[node] is Role.STACK for _, node in members):
                members = self._largest_locals(members) or members
                if members[0][1] not in passed:
                    step = members[0][0][members[0][0].rindex(" → ") :]
                    pattern = longer(pattern, step)
                    way.append(members[0][1])
                break
            if any(paths.roles[node] in _ENDS for _, node in members):
                break
            edges = [
                (exact, node, *edge)
                for exact, node in members
                for edge in self._onward(node)
                if edge[1] not in passed
            ]
            steps = {paths.general(node, label, child) for _, node, label, child in edges}
            # What an object written in C keeps inside, such as a cache, has no name that anyone would know.
            if len(steps) != 1 or (steps == {""} and paths.roles[members[0][1]] is Role.OBJECT):
                break
            pattern = longer(pattern, steps.pop())
            members = [(longer(exact, written(label)), child) for exact, _, label, child in edges]
            passed.update(node for _, node in members)
            way.append(members[0][1])
        return Name(reference, pattern, tuple(members), tuple(way))

    def _onward(self, node: int) -> list[tuple[Label, int]]:
        return [edge for edge in self._paths.children[node] if edge[1] in self._leading]

    def _locals(self, members: list[tuple[str, int]]) -> list[tuple[str, int]]:
        """The variables of all the frames that these exceptions and tracebacks keep, the outermost first."""
        found: list[tuple[str, int]] = []
        seen = {node for _, node in members}
        waiting = [member for member in members if self._paths.roles[member[1]] is Role.STACK]
        for exact, node in waiting:
            for label, child in self._onward(node):
                if self._paths.roles[child] is not Role.STACK:
                    found += (
                        [(longer(exact, label), child)] if isinstance(label, str) and " → " in label else []
                    )
                elif child not in seen:
                    seen.add(child)
                    waiting.append((exact, child))
        return [member for member in found if " → " in member[0]]

    def _largest_locals(self, members: list[tuple[str, int]]) -> list[tuple[str, int]]:
        by_name: dict[str, list[tuple[str, int]]] = {}
        for exact, node in self._locals(members):
            by_name.setdefault(exact[exact.rindex(" → ") :], []).append((exact, node))
        candidates = list(by_name.values())[:_MOST_LOCALS]
        return max(candidates, key=lambda alike: sum(self._divide(alike).values()), default=[])

    def parts(self, names: list[Name]) -> Counter[str]:
        """What the memory is made of: each member of a name, or each child of one that has a single member."""
        starts: list[tuple[str, int]] = []
        for name in names:
            members = list(name.members)
            whole = [(exact, node) for exact, _, node in name.reference.members]
            if len(members) == 1 and members[0][1] not in self._sizes:
                exact, node = members[0]
                starts += [
                    (longer(exact, written(label)), child)
                    for label, child in self._onward(node)
                    if label not in (GRAPH, BASE)
                ]
            starts += members + self._locals(whole) + whole
        return self._divide(starts)

    def _divide(self, starts: list[tuple[str, int]]) -> Counter[str]:
        """Gives each block to the first that reaches it."""
        parts: Counter[str] = Counter()
        seen, counted = {node for _, node in starts}, set()
        for text, first in starts:
            waiting = [first]
            while waiting:
                node = waiting.pop()
                for block, size in self._sizes.get(node, {}).items():
                    if block not in counted:
                        counted.add(block)
                        parts[text] += size
                for _, child in self._onward(node):
                    if child not in seen:
                        seen.add(child)
                        waiting.append(child)
        return parts
