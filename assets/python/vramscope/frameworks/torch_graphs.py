"""Follows PyTorch's CUDA graphs: when one is being captured, and which pools they keep.

It reports captures to `captures`. Graphs from before the job attached are looked for at the first release.
Those that `gc.freeze` has hidden are not found.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import deque
from itertools import chain, compress, starmap, tee
from typing import Any, Callable, Iterator, Tuple

from ..agent.stdlib import gc
from . import captures

PoolId = Tuple[int, int]

_REMEMBERED_POOLS = 4096


class Graphs:
    """One thread cannot see another's capture, so this wraps the calls that begin and end one."""

    def __init__(self, torch: Any) -> None:
        self._living: dict[int, tuple[PoolId, weakref.ref[Any]]] = {}
        self._seen: deque[PoolId] = deque(maxlen=_REMEMBERED_POOLS)
        # Only newer releases have the second class, and let a job end a capture in two steps.
        classes = (torch.cuda.CUDAGraph, getattr(getattr(torch, "accelerator", None), "Graph", None))
        self._classes = tuple(filter(None, classes))
        # Graphs that are not known to have finished a capture, by `id`. `None` until they have been looked for.
        self._earlier: weakref.WeakValueDictionary[int, Any] | None = None
        # Graphs that were seen to end a capture or be reset. Their next capture will be seen to begin.
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()
        for graph_class in self._classes:
            for name, around in (
                ("capture_begin", self._begin),
                ("capture_end", self._end),
                ("capture_end_pre", self._end),
                ("capture_end_post", self._end),
                ("reset", self._reset),
            ):
                if hasattr(graph_class, name):
                    setattr(graph_class, name, _wrapped(getattr(graph_class, name), around))
        if torch.cuda.is_initialized():
            captures.earlier.append(self._may_have_earlier_capture)

    def _may_have_earlier_capture(self) -> bool:
        """A graph has no pool to tell of until its capture has ended, so one without is assumed to be capturing."""
        if self._earlier is None:
            self._earlier = weakref.WeakValueDictionary(
                {id(graph): graph for graph in _instances(self._classes)}
            )
        for key, graph in list(self._earlier.items()):
            if graph in self._followed or self._remember(graph):
                self._earlier.pop(key, None)
        return bool(self._earlier)

    def _remember(self, graph: Any) -> bool:
        key = id(graph)
        try:
            pool = graph.pool()
        except Exception:
            return False
        self._living[key] = (pool, weakref.ref(graph, lambda _: self._living.pop(key, None)))
        if not self._seen or self._seen[-1] != pool:
            self._seen.append(pool)
        return True

    @contextlib.contextmanager
    def _begin(self, graph: Any) -> Iterator[None]:
        with captures.lock:
            repeated = id(graph) in captures.in_progress
            captures.in_progress.add(id(graph))
        try:
            yield
        except Exception:
            if not repeated:
                captures.in_progress.discard(id(graph))
            raise

    @contextlib.contextmanager
    def _end(self, graph: Any) -> Iterator[None]:
        try:
            yield
            self._remember(graph)
        finally:
            captures.in_progress.discard(id(graph))
            self._followed.add(graph)

    @contextlib.contextmanager
    def _reset(self, graph: Any) -> Iterator[None]:
        yield
        self._living.pop(id(graph), None)
        self._followed.add(graph)

    def abandoned_pools(self) -> set[PoolId]:
        """Pools whose graphs have all gone. PyTorch releases these along with its own cache."""
        return set(self._seen) - {pool for pool, _ in self._living.copy().values()}


def _instances(classes: tuple[type, ...]) -> list[Any]:
    """One pass over the job's heap. It is filtered within one C call, since it can meet half-built objects."""
    family = list(classes)
    for member in family:
        family += type.__subclasses__(member)
    referrers = chain.from_iterable(starmap(gc.get_referrers, [family]))
    objects, again = tee(referrers)
    return list(compress(objects, map(set(family).__contains__, map(type, again))))


def _wrapped(
    method: Callable[..., Any], around: Callable[[Any], contextlib.AbstractContextManager[None]]
) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(graph: Any, *arguments: Any, **keywords: Any) -> Any:
        with around(graph):
            return method(graph, *arguments, **keywords)

    return wrapper
