"""One look at a job, all of it during one `standstill`: a `survey`, a `walk`, and then its `rows`.

The usual look leaves out the libraries' functions and classes, operators, FX graphs, and whatever no root reaches.
Those cost several times as much, so they are searched only if memory is still unaccounted for.
"""

from __future__ import annotations

import contextlib
import enum
from typing import Any, Iterable, Iterator

from ..agent.pacer import OutOfTimeError, TimeLimit
from ..agent.stdlib import time
from ..frameworks import torch_ipc
from . import leftovers, standstill, tensors, unreached
from .arrays import Arrays
from .heap import Heap
from .kinds import Kinds, Role
from .memory import LineOf, Memory
from .paths import Paths
from .roots import Owner, Root, Roots
from .rows import Rows
from .standstill import Standstill
from .survey import Survey, TooLargeError
from .tensors import BASE, Tensors
from .walk import Graph, Walk

# How far past its limit a look may go to write its answer.
_WRITING_SECONDS = 0.25
# The shares of the time that is left which the survey and the walk may take. Naming takes longer than walking.
_SURVEY_SHARE, _WALK_SHARE = 0.8, 0.35
# A job that is at work is searched further only if more than this share of its memory is missing.
_MISSING_SHARE = 0.03
# With more objects than this, there is seldom time for one more pass over all of them.
_MOST_FOR_ONE_PASS = 1_500_000
_OUT_OF_TIME = "there was no time to search everything, since a job is held for 3 s at most"
_TOO_LARGE = "the job has too many interlinked objects to search them all"
_UNREADABLE = "some objects could not be read"


class Search(enum.Enum):
    USUAL = enum.auto()
    AS_NEEDED = enum.auto()
    # As far as is quick, and as far as the time allows.
    FURTHER = enum.auto()
    ALL = enum.auto()


class Look:
    """It holds the job's objects, and so must not outlast the standstill."""

    def __init__(
        self,
        still: Standstill,
        found_tensors: Tensors,
        limit: TimeLimit,
        search: Search,
        line_of: LineOf | None,
    ) -> None:
        self._still, self._tensors, self._line_of = still, found_tensors, line_of
        self.limit, self.taken_at = limit, time.monotonic()
        self._arrays = Arrays()
        self.kinds = Kinds({**self._tensors.roles, **self._arrays.roles})
        self._survey = Survey(self.kinds, self._tensors, self._arrays, limit)
        self._roots = Roots(self._survey)
        self.is_in_backward = any(
            standstill.runs_backward(frame.f_code.co_filename, frame.f_code.co_name)
            for frame in self._roots.frames
        )
        self.gaps: list[str] = []
        self.failure: Exception | None = None
        self.searched_all = False
        # Whether asking for garbage would search any further.
        self.could_search_further = search is not Search.ALL
        # First, so that the allocator's long list has been freed again before the survey grows.
        memory = Memory(line_of)
        for step, share in ((self._roots.survey, _SURVEY_SHARE), (self._survey.follow_back, 0.5)):
            self._survey.limit = limit.share(share)
            with self.cut_short():
                step()
        self._adopt(self._name(memory, None))
        if search is Search.AS_NEEDED and self._is_worth_more_now():
            search = Search.FURTHER
        if search in (Search.FURTHER, Search.ALL) and not self._is_cut_short():
            self._search_further(is_demanded=search is Search.ALL)
        self.rows.paths.limit = TimeLimit(limit.left() + _WRITING_SECONDS)
        self.graphs_are_opaque = self._tensors.graphs_are_opaque
        self.objects_seen = len(self._survey.seen) + self._survey.passed_over + len(memory.blocks)

    def _is_worth_more_now(self) -> bool:
        if tensors.DEVICE_TYPE != "cuda":
            return True  # No allocator says how much there is to find.
        return not self._still.interrupted_work and self.memory.live > self.size_of(self.rows.nodes)

    def excess(self) -> int:
        """How much more of a working job's memory is missing than its temporaries usually explain."""
        if self.gaps or not self._still.interrupted_work or tensors.DEVICE_TYPE != "cuda":
            return 0
        missing = self.memory.live - self.size_of(self.rows.nodes) - self.size_of(self.workspaces | self.sent)
        return missing - int(_MISSING_SHARE * self.memory.live)

    def unaccounted(self) -> set[int]:
        """The live blocks that the walk did not reach, and that are neither workspaces nor sent to another process."""
        return self.memory.blocks.keys() - self.rows.nodes.keys() - self.workspaces - self.sent

    def size_of(self, blocks: Iterable[int]) -> int:
        return sum(map(self.memory.sizes.__getitem__, blocks))

    def _search_further(self, is_demanded: bool) -> None:
        """If this is cut short, the usual look stands."""
        if not is_demanded and len(self._survey.seen) + self._survey.passed_over > _MOST_FOR_ONE_PASS:
            return
        with contextlib.closing(Heap(self._survey, self.kinds)) as heap, self.cut_short():
            heap.find_strays(self._tensors, self.limit.share(0.6))
            self.searched_all = not self._has_unnamed(heap.strays)
            # A library may hold a named tensor too, which is worth the time only while the job is idle.
            if not self.searched_all or is_demanded or not self._still.interrupted_work:
                heap.find_leads(self.limit.share(0.8))
                self._roots.widen(heap.classes)
                rows = self._name(Memory(self._line_of), heap)
                if not self._is_cut_short():
                    self.searched_all = True
                    self._adopt(rows)
        if self._is_cut_short() and (self.searched_all or not is_demanded):
            self.gaps.clear()

    def _is_cut_short(self) -> bool:
        return _OUT_OF_TIME in self.gaps or _TOO_LARGE in self.gaps

    def _has_unnamed(self, strays: list[Any]) -> bool:
        """Whether any of them may hold memory that is in no row yet."""
        walked = set(map(id, self.rows.paths.graph.objects))
        for item in (each for each in strays if id(each) not in walked):
            kind = self.kinds.of(item)
            if kind.role is not Role.TENSOR or any(
                other is not None for label, other in self._tensors.hidden_edges(item, kind) if label != BASE
            ):
                return True
            storages = self._tensors.storages(item, kind, self._still.is_all_trapped)
            if any(self.memory.block_of(storage) not in self.rows.nodes for storage in storages):
                return True
        return False

    def _name(self, memory: Memory, heap: Heap | None) -> Rows:
        walk = Walk(self.kinds, self._tensors, self._arrays, self._survey, self._still.is_all_trapped)
        with self.cut_short():
            self._add_roots(walk)
            walk.follow(self.limit.share(_WALK_SHARE))
            if heap is not None:
                unreached.add_roots(walk, heap, self.kinds, self._tensors, self.limit.share(0.5))
                walk.follow(self.limit.share(_WALK_SHARE))
        self.failure = walk.failure
        if walk.failure or self._tensors.missed_some:
            self._note(_UNREADABLE)
        memory.index(walk.graph.storages, walk.graph.bulks)
        with self.cut_short():
            return Rows(Paths(walk.graph, self.limit), memory, self.limit)
        endless = TimeLimit(float("inf"))
        return Rows(Paths(Graph(), endless), memory, endless)

    @contextlib.contextmanager
    def cut_short(self) -> Iterator[None]:
        try:
            yield
        except OutOfTimeError as error:
            error.__traceback__ = None
            self._note(_OUT_OF_TIME)
        except TooLargeError as error:
            error.__traceback__ = None
            self._note(_TOO_LARGE)

    def _note(self, gap: str) -> None:
        self.gaps += [] if gap in self.gaps else [gap]

    def _adopt(self, rows: Rows) -> None:
        self.memory, self.rows = rows.memory, rows
        unnamed = self.memory.blocks.keys() - (self.rows.nodes.keys() - self.rows.unexplained)
        self.sent = {at for at in unnamed if torch_ipc.sent.get(at) == self.memory.blocks[at].asked}
        self.workspaces = self.memory.workspaces({*self.rows.nodes, *self.sent})

    def _add_roots(self, walk: Walk) -> None:
        kept = leftovers.find()
        for root, value in self._roots.of_globals(kept):
            walk.add_root(root, value)
        for each in kept:
            for value in each.values():
                walk.add_root(Root(Owner.LEFTOVER, each.name, each.cause), value)
        if (shell := leftovers.shell()) is not None:
            walk.add_root(Root(Owner.SHELL, "get_ipython()"), shell)
        for root, value in self._roots.calls:
            walk.add_root(root, value)
