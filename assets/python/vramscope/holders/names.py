"""Extends a reference's path for its row: on to the last step that all of the row's memory lies behind.

So `history` becomes `history['loss']` when that is all of it, and a traceback goes on to the variable that
holds the most. `references` says which references a row has.
"""

from __future__ import annotations

from collections import Counter
from typing import Iterable, Mapping, NamedTuple, Tuple

from .kinds import Role
from .paths import Paths
from .references import Reference
from .roots import COMPILER
from .steps import ANY, BASE, GRAPH, LOCAL, UNNAMED, Path, Step, longer

_MOST_STEPS = 12
_ENDS = (Role.TENSOR, Role.ARRAY, Role.NODE, Role.MODULE, Role.OPTIMIZER)
_MOST_LOCALS = 40

# An exact path, and the node at its end.
_Member = Tuple[Path, int]


class Name(NamedTuple):
    reference: Reference
    # As a pattern, and exactly for each thing that it stands for, with that thing's node.
    pattern: Path
    members: tuple[_Member, ...]
    # The nodes along the first member's way, from its root.
    way: tuple[int, ...]

    def path(self) -> Path:
        """The exact one if there is only one, and otherwise the pattern up to the containers that it ends in."""
        pattern = self.pattern
        if len({exact for exact, _ in self.members}) == 1 and pattern[-1:] != (ANY,):
            return self.members[0][0]
        while pattern[-1:] == (ANY,):
            pattern = pattern[:-1]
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
        for _ in range(_MOST_STEPS if reference.root.path != COMPILER else 0):
            if any(paths.roles[node] is Role.STACK for _, node in members):
                members = self._largest_locals(members) or members
                if members[0][1] not in passed:
                    pattern = longer(pattern, members[0][0][-1])
                    way.append(members[0][1])
                break
            if any(paths.roles[node] in _ENDS for _, node in members):
                break
            edges = [(exact, node, *edge) for exact, node in members for edge in self._onward(node)]
            edges = [edge for edge in edges if edge[-1] not in passed]
            steps = {paths.general(node, step, child) for _, node, step, child in edges}
            # What an object written in C keeps inside, such as a cache, has no name that anyone would know.
            if len(steps) != 1 or (steps == {UNNAMED} and paths.roles[members[0][1]] is Role.OBJECT):
                break
            pattern = longer(pattern, steps.pop())
            members = [(longer(exact, step), child) for exact, _, step, child in edges]
            passed.update(node for _, node in members)
            way.append(members[0][1])
        return Name(reference, pattern, tuple(members), tuple(way))

    def _onward(self, node: int) -> list[tuple[Step, int]]:
        return [edge for edge in self._paths.children[node] if edge[1] in self._leading]

    def _locals(self, members: list[_Member]) -> list[_Member]:
        """The variables of all the frames that these exceptions and tracebacks keep, the outermost first."""
        found: list[_Member] = []
        seen = {node for _, node in members}
        waiting = [member for member in members if self._paths.roles[member[1]] is Role.STACK]
        for exact, node in waiting:
            for step, child in self._onward(node):
                if self._paths.roles[child] is not Role.STACK:
                    found += [(longer(exact, step), child)] if step.sort == LOCAL else []
                elif child not in seen:
                    seen.add(child)
                    waiting.append((exact, child))
        return [member for member in found if member[0][-1].sort == LOCAL]  # Not those that are cut short.

    def _largest_locals(self, members: list[_Member]) -> list[_Member]:
        by_name: dict[Step, list[_Member]] = {}
        for exact, node in self._locals(members):
            by_name.setdefault(exact[-1], []).append((exact, node))
        candidates = list(by_name.values())[:_MOST_LOCALS]
        # A variable that holds the error itself, as IPython's `result` does, would get the credit for every frame.
        roles, errors = self._paths.roles, [node for _, node in members]
        frames = self._paths.descendants(errors, lambda _, child: roles[child] is Role.STACK)
        return max(candidates, key=lambda alike: sum(self._divide(alike, frames).values()), default=[])

    def parts(self, names: list[Name]) -> Counter[Path]:
        """What the memory is made of: each member of a name, or each child of one that has a single member."""
        starts: list[_Member] = []
        for name in names:
            members = list(name.members)
            whole = [(exact, node) for exact, _, node in name.reference.members]
            if len(members) == 1 and members[0][1] not in self._sizes:
                exact, node = members[0]
                onward = (edge for edge in self._onward(node) if edge[0] not in (GRAPH, BASE))
                starts += [(longer(exact, step), child) for step, child in onward]
            starts += members + self._locals(whole) + whole
        return self._divide(starts)

    def _divide(self, starts: list[_Member], avoided: Iterable[int] = ()) -> Counter[Path]:
        """Gives each block to the first that reaches it."""
        parts: Counter[Path] = Counter()
        seen, counted = {*avoided, *(node for _, node in starts)}, set()
        for path, first in starts:
            waiting = [first]
            while waiting:
                node = waiting.pop()
                for block, size in self._sizes.get(node, {}).items():
                    if block not in counted:
                        counted.add(block)
                        parts[path] += size
                for _, child in self._onward(node):
                    if child not in seen:
                        seen.add(child)
                        waiting.append(child)
        return parts
