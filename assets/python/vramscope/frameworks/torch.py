"""The adapter for PyTorch's own allocator.

The counters are cheap to read, and give a bound on releasable. The exact figure needs a snapshot, which
`torch_segments` reads, and which is taken only when a monitor wants it.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any, Callable

from ..agent import collector
from ..agent.stdlib import time
from . import driver, fork_lock, torch_ipc, torch_segments
from .adapter import Pool
from .torch_graphs import Graphs

# A job that allocates nothing for this long is not short of the interpreter's time.
_QUIET_SECONDS = 0.002
# The most of the job's time that unrequested snapshots may take.
_SNAPSHOT_SHARE = 0.02


class Adapter:
    def __init__(self) -> None:
        self._cuda: Any = sys.modules["torch.cuda"]
        self._graphs = Graphs(sys.modules["torch"])
        torch_ipc.follow(sys.modules["torch"])
        self._native = getattr(self._cuda, "get_allocator_backend", lambda: "native")() == "native"
        # Traces are of no use here, and resolving their stacks can take seconds.
        can_skip = "include_traces" in inspect.signature(self._cuda.memory_snapshot).parameters
        self._snapshot_options = {"include_traces": False} if can_skip else {}
        # The last snapshot: the state that it was taken in, and releasable for each ordinal.
        self._exact: tuple[object, dict[int, int]] = (None, {})
        self._next_snapshot = 0.0
        # For each ordinal, the cache that the last snapshot showed to be stuck in the pools of CUDA graphs.
        self._in_graph_pools: dict[int, int] = {}

    def pools(self, watched: bool) -> list[Pool]:
        pools = self._counters()
        if not self._native or all(pool.releasable_exact for pool in pools):
            return pools
        if watched and self._exact[0] != self._key(pools) and time.monotonic() >= self._next_snapshot:
            collector.sleep(_QUIET_SECONDS)
            before, pools = pools, self._counters()
            if pools == before:
                self._snapshot()
        key, exact = self._exact
        if key != self._key(pools):
            return pools
        return [self._exactly(pool, exact.get(pool.ordinal, 0)) for pool in pools]

    def _exactly(self, pool: Pool, releasable: int) -> Pool:
        is_graphs = 2 * self._in_graph_pools.get(pool.ordinal, 0) > pool.cached - releasable
        return pool._replace(releasable=releasable, releasable_exact=True, mostly_graph_pools=is_graphs)

    def predict(self) -> tuple[int, bool]:
        return self._releasable(), self._native

    def select(self, ordinal: int) -> None:
        self._cuda.set_device(ordinal)

    def release(self) -> int:
        before = self._released_so_far()
        fork_lock.run(self._cuda.empty_cache)
        return max(self._released_so_far() - before, 0)

    def observe_errors(self, observer: Callable[[int, int, int, int], object]) -> None:
        # The other backends refuse observers, and PyTorch 1 has none.
        attach = getattr(sys.modules["torch"]._C, "_cuda_attach_out_of_memory_observer", None)
        if self._native and attach is not None:
            attach(observer)

    def _stats(self) -> list[tuple[int, bytes, Any]]:
        if not self._cuda.is_initialized():
            return []
        read = self._cuda.memory_stats_as_nested_dict
        return [(ordinal, uuid, read(ordinal)) for ordinal, uuid in enumerate(driver.device_uuids())]

    def _counters(self) -> list[Pool]:
        return [self._pool(*device) for device in self._stats()]

    def _pool(self, ordinal: int, device: bytes, stats: Any) -> Pool:
        live, held = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        cached = max(held["current"] - live["current"], 0)
        # Blocks that wait for another stream can complete a split segment, and so free all of it.
        settled = stats["active_bytes"]["all"]["current"] == live["current"]
        bound = max(cached - stats["inactive_split_bytes"]["all"]["current"], 0) if settled else cached
        return Pool(
            device=device,
            ordinal=ordinal,
            backend="pytorch" if self._native else "pytorch-async",
            live=live["current"],
            cached=cached,
            releasable=bound,
            releasable_exact=bound == 0,
            can_release=True,
            # PyTorch leaves expandable segments out of its count of segments.
            expandable=self._native and held["current"] > 0 and stats["segment"]["all"]["current"] == 0,
            peak_live=live["peak"],
            peak_held=held["peak"],
            retries=stats["num_alloc_retries"],
            ooms=stats["num_ooms"],
            allocations=stats["allocation"]["all"]["allocated"],
        )

    def _key(self, pools: list[Pool]) -> object:
        # Deleting a graph makes its pool releasable without moving any counter.
        return pools, self._graphs.abandoned_pools()

    def _snapshot(self) -> dict[int, int]:
        started = time.monotonic()
        key = self._key(self._counters())
        exact = self._releasable_by_device()
        if key == self._key(self._counters()):
            self._exact = (key, exact)
        self._next_snapshot = started + (time.monotonic() - started) / _SNAPSHOT_SHARE
        return exact

    def _releasable_by_device(self) -> dict[int, int]:
        abandoned = self._graphs.abandoned_pools()
        sizes: dict[int, int] = {}
        stuck: dict[int, int] = {}
        self._in_graph_pools = stuck
        for segment in self._cuda.memory_snapshot(**self._snapshot_options):
            size = torch_segments.releasable(segment, abandoned)
            sizes[segment["device"]] = sizes.get(segment["device"], 0) + size
            if torch_segments.is_in_graph_pool(segment):
                cached = segment["total_size"] - segment["allocated_size"]
                stuck[segment["device"]] = stuck.get(segment["device"], 0) + cached - size
        return sizes

    def _releasable(self) -> int:
        if self._native:
            return sum(self._snapshot().values())
        return sum(pool.releasable for pool in self._counters())

    def _released_so_far(self) -> int:
        """A figure that rises by what is released. A running job refills its cache at once."""
        held = [stats["reserved_bytes"]["all"] for _, _, stats in self._stats()]
        return sum(each["freed"] if self._native else -each["current"] for each in held)
