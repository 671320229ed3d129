"""One look at a job: a `survey` while it runs, a `walk` while it stands still, and then its `rows`.

The usual look leaves out the libraries' functions and classes, operators, FX graphs, and whatever no root reaches.
Those cost several times as much, so they are searched only if memory is still unaccounted for.
"""

from __future__ import annotations

from typing import Callable, Iterable

from ..agent.pacer import OutOfTimeError, Pacer, Rest
from ..agent.stdlib import sys, time
from ..frameworks import torch_ipc
from ..frameworks.adapter import RefusedError
from . import leftovers, tensors, unreached
from .arrays import Arrays
from .kinds import Kinds
from .memory import Memory
from .paths import Paths
from .roots import Owner, Root, Roots
from .rows import Rows
from .standstill import Standstill
from .survey import Survey, TooLargeError
from .walk import Graph, Walk

# Shares of the time allowed, by which the survey, the walk and the naming must end.
_SURVEY_SHARE, _WALK_SHARE, _NAMING_SHARE = 0.5, 0.7, 0.85
# A job that is at work is searched further only if more than this share of its memory is missing.
_MISSING_SHARE = 0.03
# How often, and how far apart, such a job's missing blocks are checked for having been freed.
_CHECKS, _CHECK_SECONDS = 10, 0.017
# With more objects than this, one pass over all of them could stall the job for a second.
_MOST_FOR_ONE_PASS = 1_000_000
_OUT_OF_TIME = "the walk ran out of time; allow more with --timeout"
_TOO_LARGE = "the job has too many interlinked objects to walk them all"


class Look:
    def __init__(
        self,
        deadline: float,
        rest: Rest,
        garbage: bool | None = None,
        before: Callable[[], None] | None = None,
    ) -> None:
        """`deadline` is by the wall clock. `garbage` says whether to search further: always, never, or if need be.
        `before` is called just ahead of the standstill, and may wait for a good moment."""
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            raise RefusedError(
                "it runs without the GIL, where reading another thread's variables can crash it; "
                "start it with PYTHON_GIL=1 to name its holders"
            )
        self._started, self._allowed = time.monotonic(), deadline - time.time()
        self._pacer = Pacer(self._started, rest)
        self._before = before
        self._tensors, self._arrays = tensors.Tensors(), Arrays()
        self._kinds = Kinds({**self._tensors.roles, **self._arrays.roles})
        self._survey = Survey(self._kinds, self._tensors, self._arrays, self._pacer)
        self._survey.keeps_all = bool(garbage)
        self._roots = Roots(self._survey)
        self.gaps: list[str] = []
        self.searched_all = False
        try:
            with self._tensors.untouched():
                self._look(garbage)
        finally:
            self._survey.forget()
        self.graphs_are_opaque = self._tensors.graphs_are_opaque

    def _look(self, garbage: bool | None) -> None:
        self._run_survey(self._roots.survey_usual)
        if not garbage:
            self._walk_and_name()
            if garbage is False or self.gaps or not self._is_worth_more():
                return
        self._run_survey(self._roots.survey_the_rest)
        is_quick = len(self._survey.seen) + self._survey.passed_over <= _MOST_FOR_ONE_PASS
        self.searched_all = not self.gaps and (bool(garbage) or is_quick)
        self._walk_and_name()

    def _is_worth_more(self) -> bool:
        if tensors.DEVICE_TYPE != "cuda":
            return True  # No allocator says how much there is to find.
        missing = self.memory.live - self.size_of(self.rows.nodes)
        if not self._was_at_work:
            return missing > 0
        excess = missing - self.size_of(self.workspaces | self.sent) - _MISSING_SHARE * self.memory.live
        # What an expression has just made has no name yet, and no search would find one. It is soon freed.
        unnamed = self.unaccounted()
        for _ in range(_CHECKS if unnamed else 0):
            if self.size_of(self.temporaries) >= excess:
                break
            self._pacer.rest(_CHECK_SECONDS)
            self.temporaries |= self.memory.freed_since(unnamed)
        return self.size_of(self.temporaries) < excess

    def unaccounted(self) -> set[int]:
        """The live blocks that the walk did not reach, and that are neither workspaces nor sent to another process."""
        return self.memory.blocks.keys() - self.rows.nodes.keys() - self.workspaces - self.sent

    def size_of(self, blocks: Iterable[int]) -> int:
        return sum(map(self.memory.sizes.__getitem__, blocks))

    def _allow(self, share: float) -> None:
        """Whatever an earlier step has used up, each gets a little time, so that what was found is still named."""
        self._pacer.deadline = max(
            self._started + self._allowed * share, time.monotonic() + self._allowed / 20
        )

    def _note(self, gap: str) -> None:
        self.gaps += [] if gap in self.gaps else [gap]

    def _run_survey(self, survey: Callable[[], None]) -> None:
        self._allow(_SURVEY_SHARE)
        for step in (survey, self._survey.follow_back):
            try:
                step()
            except OutOfTimeError:
                self._note(_OUT_OF_TIME)
            except TooLargeError:
                self._note(_TOO_LARGE)
            self._pacer.deadline = max(self._pacer.deadline, time.monotonic() + self._allowed / 20)
        self._roots.choose()

    def _walk_and_name(self) -> None:
        self._allow(_WALK_SHARE)
        if self._before is not None:
            self._before()
        with Standstill(self._pacer) as still:
            walk = Walk(self._kinds, self._tensors, self._arrays, self._survey, still)
            try:
                self._walk(walk, still)
            except OutOfTimeError:
                self._note(_OUT_OF_TIME)
            except TooLargeError:
                self._note(_TOO_LARGE)
            # Read last, so that whatever the job has freed between two slices drops out.
            self.memory, self.taken_at = Memory(), time.monotonic()
        self.temporaries: set[int] = set()
        self._was_at_work = still.interrupted_work
        if walk.reader.missed_some:
            self._note("some objects changed meanwhile or could not be read")
        self._allow(_NAMING_SHARE)
        self.memory.index(storage for storages in walk.graph.storages.values() for storage in storages)
        try:
            self.rows = Rows(Paths(walk.graph, self._pacer), self.memory, self._pacer)
        except OutOfTimeError:
            self._note("there was no time to name everything; allow more with --timeout")
            self._pacer.deadline = float("inf")
            self.rows = Rows(Paths(Graph(), self._pacer), self.memory, self._pacer)
        self._pacer.deadline = float("inf")
        unnamed = self.memory.blocks.keys() - (self.rows.nodes.keys() - self.rows.unexplained)
        self.sent = {at for at in unnamed if torch_ipc.sent.get(at) == self.memory.blocks[at].asked}
        self.workspaces = self.memory.workspaces({*self.rows.nodes, *self.sent})

    def _walk(self, walk: Walk, still: Standstill) -> None:
        kept = leftovers.find()
        for root, value in self._roots.of_globals(kept):
            walk.add_root(root, value)
        for each in kept:
            for value in each.values():
                walk.add_root(Root(Owner.LEFTOVER, each.name, each.cause), value)
        if (shell := leftovers.shell()) is not None:
            walk.add_root(Root(Owner.SHELL, "get_ipython()"), shell)
        # Running functions' variables change fastest, so they are read in the same slice as the allocator.
        still.tick(share=0.4)
        calls = self._roots.of_calls()[::-1]
        while calls:
            walk.add_root(*calls.pop())
        if self.searched_all:
            still.tick(share=0.2)
            unreached.add_roots(walk, self._survey, self._kinds, self._tensors)
