"""The adapter for PyTorch's own allocator.

The counters are cheap to read, and give a bound on releasable. The exact figure needs a snapshot, which
`snapshots` reads, and which is taken only when a monitor wants it.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from ..._runtime import collector, malloc
from ..._runtime.stdlib import time
from .. import driver, fork_lock
from ..base import Adapter, Observer, Pool
from . import counters, fraction, graphs, ipc, snapshots
from .foreign_graphs import reason_to_keep_cache
from .snapshots import PoolId

# A job that allocates nothing for this long is not short of the interpreter's time.
_QUIET_SECONDS = 0.002
# The most of the job's time that unrequested snapshots may take.
_SNAPSHOT_SHARE = 0.02
_MOST_BLOCKS_WITHOUT_TRIM = 20_000

# The private pools from before the job attached that may have been abandoned. `None` until a snapshot lists them.
_earlier_pools: set[PoolId] | None = None
# Whether a snapshot has shown an expandable segment.
_has_expandable = False


class Cache(NamedTuple):
    """What a snapshot shows of one device's cache, in bytes."""

    releasable: int = 0
    # Releasable too, if nothing owns the private pools that it is in.
    in_doubt: int = 0
    # Stuck in the pools of CUDA graphs, and in other private pools.
    in_graph_pools: int = 0
    in_private_pools: int = 0


class TorchAdapter(Adapter):
    def __init__(self) -> None:
        self._cuda: Any = sys.modules["torch.cuda"]
        self._graphs = graphs.follow(sys.modules["torch"])
        ipc.follow(sys.modules["torch"])
        fraction.follow(sys.modules["torch"])
        self.is_late = self._graphs.is_late
        self._native = counters.is_native_backend()
        # The last snapshot: the state that it was taken in, and what it showed of each ordinal.
        self._last: tuple[object, dict[int, Cache]] = (None, {})
        self._next_snapshot = 0.0

    def pools(self, watched: bool) -> list[Pool]:
        pools = self._counters()
        if reason_to_keep_cache():
            return [pool._replace(releasable=0, releasable_exact=True, can_release=False) for pool in pools]
        if not self._native or not any(pool.cached for pool in pools):
            return pools
        if watched and self._last[0] != self._key(pools) and time.monotonic() >= self._next_snapshot:
            collector.sleep(_QUIET_SECONDS)
            before, pools = pools, self._counters()
            if pools == before:
                self.snapshot()
                pools = self._counters()
        key, caches = self._last
        if key != self._key(pools):
            return pools
        return [_refined(pool, caches.get(pool.ordinal, Cache())) for pool in pools]

    def predict(self) -> tuple[int, bool]:
        if reason_to_keep_cache():
            return 0, True
        found = self.snapshot() if self._native else None
        if found is None:
            return sum(pool.releasable for pool in self._counters()), False
        in_doubt = sum(each.in_doubt for each in found.values())
        return sum(each.releasable for each in found.values()) + in_doubt, not in_doubt

    def select(self, ordinal: int) -> None:
        self._cuda.set_device(ordinal)

    def release(self) -> int:
        if reason_to_keep_cache():
            return 0
        before = self._released_so_far()
        fork_lock.run(self._cuda.empty_cache)
        returned = max(self._released_so_far() - before, 0)
        if _earlier_pools:
            # Those that still have something to release are owned by an object that we cannot see.
            segments = snapshots.take() or ()
            kept = [each for each in segments if snapshots.releasable(each, _earlier_pools)]
            _earlier_pools.difference_update(map(snapshots.private_pool, kept))
        return returned

    def observe_errors(self, observer: Observer) -> None:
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
        # PyTorch leaves expandable segments out of its count of segments, but a private pool's may be in it.
        is_all_expandable = held["current"] > 0 and stats["segment"]["all"]["current"] == 0
        expandable = is_all_expandable or _has_expandable or snapshots.asks_for_expandable()
        return Pool(
            device=device,
            ordinal=ordinal,
            backend="pytorch" if self._native else "pytorch-async",
            live=live["current"],
            cached=cached,
            releasable=bound,
            releasable_exact=bound == 0,
            can_release=True,
            expandable=self._native and expandable,
            peak_live=live["peak"],
            peak_held=held["peak"],
            retries=stats["num_alloc_retries"],
            ooms=stats["num_ooms"],
            allocations=stats["allocation"]["all"]["allocated"],
            limit=fraction.limit(ordinal),
        )

    def _key(self, pools: list[Pool]) -> object:
        # Deleting a graph makes its pool releasable without moving any counter.
        owners = (self._graphs.abandoned_pools(), self._graphs.kept_pools(), set(_earlier_pools or ()))
        return [pool._replace(expandable=False) for pool in pools], owners, self._graphs.has_unknown_objects()

    def snapshot(self) -> dict[int, Cache] | None:
        """By ordinal, or None if taking one would stall the job. Only PyTorch's own allocator has snapshots."""
        global _earlier_pools, _has_expandable
        started = time.monotonic()
        if _earlier_pools is None:
            earlier = snapshots.take() if self._graphs.is_late else []
            if earlier is None:
                return None
            _earlier_pools = set(filter(None, map(snapshots.private_pool, earlier)))
        key = self._key(self._counters())
        segments = snapshots.take()
        if segments is None:
            return None
        _has_expandable = _has_expandable or any(each.get("is_expandable") for each in segments)
        caches = self._divide(segments, _earlier_pools)
        if sum(len(each["blocks"]) for each in segments) > _MOST_BLOCKS_WITHOUT_TRIM:
            segments.clear()
            malloc.trim()
        if key == self._key(self._counters()):
            self._last = (key, caches)
        self._next_snapshot = started + (time.monotonic() - started) / _SNAPSHOT_SHARE
        return caches

    def _divide(self, segments: list[dict[str, Any]], earlier: set[PoolId]) -> dict[int, Cache]:
        abandoned, of_graphs = self._graphs.abandoned_pools(), self._graphs.pools_of_graphs()
        if self._graphs.has_unknown_objects():
            abandoned -= earlier  # One of those may share the pool.
        unowned = earlier - self._graphs.kept_pools() - abandoned
        caches: dict[int, Cache] = {}
        for segment in segments:
            pool = snapshots.private_pool(segment)
            sure = snapshots.releasable(segment, abandoned)
            in_doubt = snapshots.releasable(segment, unowned) if pool in unowned else 0
            stuck = segment["total_size"] - segment["allocated_size"] - sure - in_doubt if pool else 0
            parts = (sure, in_doubt, stuck, 0) if pool in of_graphs else (sure, in_doubt, 0, stuck)
            caches[segment["device"]] = Cache(*map(sum, zip(caches.get(segment["device"], Cache()), parts)))
        return caches

    def _released_so_far(self) -> int:
        """A figure that rises by what is released. A running job refills its cache at once."""
        held = [stats["reserved_bytes"]["all"] for _, _, stats in self._stats()]
        return sum(each["freed"] if self._native else -each["current"] for each in held)


def _refined(pool: Pool, cache: Cache) -> Pool:
    releasable = cache.releasable + cache.in_doubt
    stuck = pool.cached - releasable
    is_graphs = 2 * cache.in_graph_pools > stuck
    return pool._replace(
        releasable=releasable,
        releasable_exact=not cache.in_doubt,
        mostly_graph_pools=is_graphs,
        mostly_private_pools=not is_graphs and 2 * (cache.in_graph_pools + cache.in_private_pools) > stuck,
    )
