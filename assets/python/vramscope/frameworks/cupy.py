"""The adapter for CuPy's memory pools.

Releasable is only a bound, and nothing is released once the job may have captured a graph.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from typing import Any, Callable

from ..agent.stdlib import gc
from . import captures, driver, fork_lock
from .adapter import Pool

# CuPy gives a graph no pool of its own, so a graph may point at any block in the cache.
_may_have_captured = False
# The ordinal of each part of a pool that has been seen. Arrays outlast their pool's turn as the allocator.
_parts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def on_first_use(cupy: Any, start: Callable[[], None]) -> None:
    """CuPy announces nothing, so its allocator is wrapped until the first allocation."""
    global _may_have_captured
    cuda = cupy.cuda
    with contextlib.suppress(AttributeError, TypeError):  # Old releases cannot capture.
        _follow_captures(cuda.stream._BaseStream)
    if parts := _device_pools(cupy):
        # A graph that was captured before now has left no trace, and may point at any of this memory.
        _may_have_captured = any(part.total_bytes() for _, part in parts)
        start()
        return
    set_allocator, waiting = cuda.set_allocator, True

    @functools.wraps(set_allocator)
    def set_and_wrap(allocator: Any = None) -> None:
        with contextlib.suppress(Exception):
            _device_pools(cupy)
        set_allocator(allocator)
        chosen = cuda.get_allocator()

        def allocate(size: int) -> Any:
            nonlocal waiting
            memory = chosen(size)
            # An empty array needs no CUDA.
            if size and cuda.get_allocator() is allocate:
                with contextlib.suppress(ValueError):  # Refused inside `using_allocator`.
                    set_allocator(chosen)
            if size and waiting:
                waiting = False
                start()
            return memory

        if waiting:
            # Jobs find their pool through this, and so does `_device_pools`.
            vars(allocate)["__self__"] = getattr(chosen, "__self__", None)
            set_allocator(allocate)

    set_and_wrap(cuda.get_allocator())
    cuda.set_allocator = set_and_wrap


def _follow_captures(stream_class: Any) -> None:
    original = stream_class.begin_capture

    @functools.wraps(original)
    def begin_capture(*arguments: Any, **keywords: Any) -> Any:
        global _may_have_captured
        with captures.lock:
            _may_have_captured = True
        return original(*arguments, **keywords)

    stream_class.begin_capture = begin_capture


def _device_pools(cupy: Any) -> list[tuple[int, Any]]:
    """Each ordinal's part of the pools in use.

    A pool's own methods serve the calling thread's device, and selecting a device creates a context
    on it. The parts need no CUDA call to read, but only the collector's view of a pool shows them.
    """
    default, chosen = cupy.get_default_memory_pool(), getattr(cupy.cuda.get_allocator(), "__self__", None)
    is_another = isinstance(chosen, cupy.cuda.MemoryPool) and chosen is not default
    found: list[tuple[int, Any]] = []
    for pool in [default, chosen] if is_another else [default]:
        fields = gc.get_referents(pool)
        # A pool on top of another allocator, such as PyTorch's, holds memory that is counted there.
        if any(field is cupy.cuda.memory._malloc for field in fields):
            for field in fields:
                if isinstance(field, (tuple, dict)):  # A dictionary before CuPy 14.
                    found += field.copy().items() if isinstance(field, dict) else enumerate(field)
    _parts.update(
        (part, ordinal)
        for ordinal, part in found
        if isinstance(part, cupy.cuda.memory.SingleDeviceMemoryPool)
    )
    return [
        (_parts[part], part) for part in (reference() for reference in _parts.keyrefs()) if part is not None
    ]


class Adapter:
    def __init__(self) -> None:
        self._cupy: Any = sys.modules["cupy"]

    def pools(self, watched: bool) -> list[Pool]:
        sizes: dict[int, tuple[int, int]] = {}
        for ordinal, part in _device_pools(self._cupy):
            live, held = sizes.get(ordinal, (0, 0))
            sizes[ordinal] = (live + part.used_bytes(), held + part.total_bytes())
        return [_pool(ordinal, live, max(held - live, 0)) for ordinal, (live, held) in sizes.items()]

    def predict(self) -> tuple[int, bool]:
        bound = sum(pool.releasable for pool in self.pools(watched=False))
        return bound, bound == 0

    def select(self, ordinal: int) -> None:
        self._cupy.cuda.runtime.setDevice(ordinal)

    def release(self) -> int:
        returned = 0
        for ordinal, part in _device_pools(self._cupy):
            before = part.total_bytes()
            if before and not _may_have_captured:
                self.select(ordinal)
                fork_lock.run(part.free_all_blocks)
                returned += max(before - part.total_bytes(), 0)
        return returned


def _pool(ordinal: int, live: int, cached: int) -> Pool:
    # Only blocks that are not split can go, and CuPy does not say which those are.
    bound = 0 if _may_have_captured else cached
    return Pool(
        device=driver.device_uuids()[ordinal],
        ordinal=ordinal,
        backend="cupy",
        live=live,
        cached=cached,
        releasable=bound,
        releasable_exact=bound == 0,
        can_release=True,
    )
