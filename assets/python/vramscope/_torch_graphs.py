"""Follows PyTorch's CUDA graphs: when one is being captured, and which pools they keep."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import deque
from typing import Any, Callable, Iterator, Tuple

from . import _captures

PoolId = Tuple[int, int]

_REMEMBERED_POOLS = 4096


class Graphs:
    """One thread cannot see another's capture, so this wraps the calls that begin and end one."""

    def __init__(self, graph_class: Any) -> None:
        self._living: dict[int, tuple[PoolId, weakref.ref[Any]]] = {}
        self._seen: deque[PoolId] = deque(maxlen=_REMEMBERED_POOLS)
        for name, around in (
            ("capture_begin", self._begin),
            ("capture_end", self._end),
            ("reset", self._reset),
        ):
            setattr(graph_class, name, _wrapped(getattr(graph_class, name), around))

    @contextlib.contextmanager
    def _begin(self, graph: Any) -> Iterator[None]:
        with _captures.gate:
            repeated = id(graph) in _captures.under_way
            _captures.under_way.add(id(graph))
        try:
            yield
        except Exception:
            if not repeated:
                _captures.under_way.discard(id(graph))
            raise

    @contextlib.contextmanager
    def _end(self, graph: Any) -> Iterator[None]:
        key = id(graph)
        try:
            yield
            with contextlib.suppress(Exception):
                pool = graph.pool()
                self._living[key] = (pool, weakref.ref(graph, lambda _: self._living.pop(key, None)))
                self._seen.append(pool)
        finally:
            _captures.under_way.discard(key)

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
