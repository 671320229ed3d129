"""Empties the caches of all of a job's frameworks, under one set of rules.

It waits for graph captures to end, and leaves the moment to `sharded` if the job works on several GPUs. The
adapters in `frameworks` do the freeing.
"""

from __future__ import annotations

from typing import NamedTuple

from ..frameworks import captures
from ..frameworks.adapter import Adapter
from . import sharded
from .pacer import Rest


def predict(adapters: list[Adapter]) -> dict[str, object]:
    return _prediction(_plan(adapters).releasing)


def empty(adapters: list[Adapter], deadline: float, rest: Rest) -> dict[str, object]:
    plan = _plan(adapters)
    if not plan.releasing:
        return _release([])
    if not plan.is_sharded:
        # This thread starts on device 0, where a free would create a context. It stays on the job's
        # device afterwards, because switching back would create one too.
        plan.releasing[0].select(plan.ordinals[0])
        with captures.excluded(deadline, rest):
            # Again, because the job may have spread to another GPU while we waited.
            plan = _plan(adapters)
            if not plan.is_sharded:
                for adapter in plan.releasing:
                    adapter.select(plan.ordinals[0])
                return _release(plan.releasing)
    return sharded.at_safe_moment(lambda: _release(plan.releasing), plan.ordinals, deadline, rest)


def _release(adapters: list[Adapter]) -> dict[str, object]:
    return {**_prediction(adapters), "returned": sum(adapter.release() for adapter in adapters)}


def _prediction(adapters: list[Adapter]) -> dict[str, object]:
    each = [adapter.predict() for adapter in adapters]
    return {"predicted": sum(size for size, _ in each), "exact": all(exact for _, exact in each)}


class _Plan(NamedTuple):
    # The adapters that may have something to release.
    releasing: list[Adapter]
    # The devices where the job holds memory, starting with the one to free from.
    ordinals: list[int]
    is_sharded: bool


def _plan(adapters: list[Adapter]) -> _Plan:
    releasing, holding = [], []
    for adapter in adapters:
        pools = [pool for pool in adapter.pools(watched=False) if pool.live + pool.cached]
        holding += pools
        if any(pool.can_release for pool in pools):
            releasing.append(adapter)
    holding.sort(key=lambda pool: (pool.live, pool.cached), reverse=True)
    ordinals = list(dict.fromkeys(pool.ordinal for pool in holding))
    is_sharded = any(pool.ordinal != ordinals[0] and (pool.live or pool.expandable) for pool in holding)
    return _Plan(releasing, ordinals, is_sharded)
