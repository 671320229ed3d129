"""Follows PyTorch's CUDA graphs: when one is being captured, and which pools they keep.

It reports captures to `captures`. It does not know the pools of graphs captured before the job attached.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import deque
from typing import Any, Callable, Iterator, Tuple

from . import captures

PoolId = Tuple[int, int]

_REMEMBERED_POOLS = 4096
# Stands for the `id` of a graph whose capture began before the job attached.
_EARLIER_GRAPH = 0


class Graphs:
    """One thread cannot see another's capture, so this wraps the calls that begin and end one."""

    def __init__(self, torch: Any) -> None:
        self._living: dict[int, tuple[PoolId, weakref.ref[Any]]] = {}
        self._seen: deque[PoolId] = deque(maxlen=_REMEMBERED_POOLS)
        # Only newer releases have the second class, and let a job end a capture in two steps.
        for graph_class in (
            torch.cuda.CUDAGraph,
            getattr(getattr(torch, "accelerator", None), "Graph", None),
        ):
            for name, around in (
                ("capture_begin", self._begin),
                ("capture_end", self._end),
                ("capture_end_pre", self._end),
                ("capture_end_post", self._end),
                ("reset", self._reset),
            ):
                if hasattr(graph_class, name):
                    setattr(graph_class, name, _wrapped(getattr(graph_class, name), around))
        # This raises while a blocking stream is capturing, which every release checks for itself.
        with contextlib.suppress(Exception):
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                captures.in_progress.add(_EARLIER_GRAPH)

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
        key = id(graph)
        try:
            yield
            with contextlib.suppress(Exception):
                pool = graph.pool()
                self._living[key] = (pool, weakref.ref(graph, lambda _: self._living.pop(key, None)))
                if not self._seen or self._seen[-1] != pool:
                    self._seen.append(pool)
        finally:
            captures.in_progress.discard(key if key in captures.in_progress else _EARLIER_GRAPH)

    @contextlib.contextmanager
    def _reset(self, graph: Any) -> Iterator[None]:
        yield
        self._living.pop(id(graph), None)

    def abandoned_pools(self) -> set[PoolId]:
        """Pools whose graphs have all gone. PyTorch releases these along with its own cache."""
        return set(self._seen) - {pool for pool, _ in self._living.copy().values()}


def _wrapped(
    method: Callable[..., Any], around: Callable[[Any], contextlib.AbstractContextManager[None]]
) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(graph: Any, *arguments: Any, **keywords: Any) -> Any:
        with around(graph):
            return method(graph, *arguments, **keywords)

    return wrapper
