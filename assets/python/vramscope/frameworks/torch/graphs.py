"""Follows PyTorch's CUDA graphs: when one is being captured, and which private pools they keep.

It reports captures to `captures`. A `torch.cuda.MemPool` keeps a private pool too, and only the objects tell the
two kinds apart. Those from before the job attached are looked for when a release is first asked about.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import deque
from itertools import repeat
from operator import is_not, methodcaller
from typing import Any, Iterator

from ..._runtime import instances, log
from ..._runtime.atomic import identity
from ..._runtime.stdlib import thread
from ..._runtime.work import RefusedError
from .. import captures
from ..base import Hold, wrap_method
from .snapshots import PoolId

_REMEMBERED_POOLS = 4096


class _Owners:
    """The living objects of one kind, each with its pool."""

    def __init__(self) -> None:
        self._living: dict[int, tuple[PoolId, weakref.ref[Any]]] = {}

    def add(self, owner: object, pool: PoolId) -> None:
        self._living[id(owner)] = (pool, weakref.ref(owner, functools.partial(self._living.pop, id(owner))))

    def discard(self, owner: object) -> None:
        self._living.pop(id(owner), None)

    def pools(self) -> set[PoolId]:
        return {pool for pool, _ in self._living.copy().values()}


class Graphs:
    """One thread cannot see another's capture, so this wraps the calls that begin and end one. `follow` makes it."""

    def __init__(self, torch: Any) -> None:
        self._graphs, self._mem_pools = _Owners(), _Owners()
        self._seen: deque[PoolId] = deque(maxlen=_REMEMBERED_POOLS)
        # Only newer releases have the second class, and let a job end a capture in two steps.
        classes = (torch.cuda.CUDAGraph, getattr(getattr(torch, "accelerator", None), "Graph", None))
        self._classes: tuple[Any, ...] = tuple(filter(None, classes))
        self._mem_pool_class = vars(torch.cuda).get("MemPool")
        # CUDA was in use before this was made.
        self.is_late = bool(torch.cuda.is_initialized())
        # The objects from before then whose pools are not known. `None` until they have been looked for.
        self._earlier: instances.Found | None = None if self.is_late else {}
        # Graphs that were seen to end a capture or be reset. Their next capture will be seen to begin.
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()
        for graph_class in self._classes:
            wrap_method(graph_class, "capture_begin", captures.beginning)
            for name in ("capture_end", "capture_end_pre", "capture_end_post"):
                wrap_method(graph_class, name, self._end)
            wrap_method(graph_class, "reset", self._reset)
        if self._mem_pool_class is not None:
            wrap_method(self._mem_pool_class, "__init__", self._make_mem_pool)
        captures.add_unseen_check(self.has_unknown_objects)

    def examine_earlier(self, hold: Hold) -> bool:
        """Returns false if the job could not be held for it just now."""
        if self._earlier is None:
            self._earlier = instances.find((*self._classes, *filter(None, [self._mem_pool_class])))
        if self._earlier is None:
            raise RefusedError(
                "it called gc.freeze() before it was attached, which may hide a CUDA graph that it is capturing; "
                "start it with `vramscope run`, or call torch.cuda.empty_cache() in the job itself"
            )
        return not self.has_unknown_objects() or bool(hold(self._ask_earlier))

    def has_unknown_objects(self) -> bool:
        """A graph has no pool to tell of until its capture has ended, so one without is assumed to be capturing."""
        if self._earlier is None:
            return True
        return any(map(is_not, map(methodcaller("__call__"), self._earlier.copy().values()), repeat(None)))

    def _ask_earlier(self) -> None:
        """Asks each earlier object for its pool. No thread of the job may run, or it could drop one meanwhile."""
        earlier = self._earlier or {}
        for key, reference in list(earlier.items()):
            owner = reference()
            if owner is not None and not issubclass(type(owner), self._classes):
                self._remember_mem_pool(owner)
            elif owner is not None and owner not in self._followed and not self._remember(owner):
                continue
            earlier.pop(key, None)

    def _remember(self, graph: Any) -> bool:
        base = next(each for each in self._classes if issubclass(type(graph), each))
        try:
            pool = base.pool(graph)
        except (RuntimeError, TypeError):  # It has not been captured, or not even been initialised.
            return False
        self._graphs.add(graph, pool)
        if not self._seen or self._seen[-1] != pool:
            self._seen.append(pool)
        return True

    def _remember_mem_pool(self, mem_pool: Any) -> None:
        with log.Attempt("note a MemPool"):
            self._mem_pools.add(mem_pool, tuple(mem_pool.id))

    @contextlib.contextmanager
    def _make_mem_pool(self, mem_pool: Any) -> Iterator[None]:
        yield
        self._remember_mem_pool(mem_pool)

    @contextlib.contextmanager
    def _end(self, graph: Any) -> Iterator[None]:
        try:
            yield
            with log.Attempt("note a graph's pool"):
                self._remember(graph)
        finally:
            captures.note_end(graph)
            self._follow(graph)

    @contextlib.contextmanager
    def _reset(self, graph: Any) -> Iterator[None]:
        yield
        self._graphs.discard(graph)
        self._follow(graph)

    def _follow(self, graph: Any) -> None:
        self._followed.add(graph)
        (self._earlier or {}).pop(identity(graph), None)

    def kept_pools(self) -> set[PoolId]:
        """Those of the graphs and the `MemPool`s that are known to be alive."""
        return self._graphs.pools() | self._mem_pools.pools()

    def abandoned_pools(self) -> set[PoolId]:
        """Pools whose graphs have all gone. PyTorch releases these along with its own cache."""
        return set(self._seen) - self.kept_pools()

    def pools_of_graphs(self) -> set[PoolId]:
        return self._graphs.pools() | self.abandoned_pools()


followed: Graphs | None = None
_starting = thread.allocate_lock()


def follow(torch: Any) -> Graphs:
    """However often this is called, PyTorch's methods are wrapped once."""
    global followed
    with _starting:
        followed = followed or Graphs(torch)
        return followed


def pools_of_graphs() -> set[PoolId]:
    """The private pools that a graph was seen to own. Any other may be a `torch.cuda.MemPool`'s."""
    return followed.pools_of_graphs() if followed else set()
