"""Empties the caches of all of a job's frameworks, under one set of rules.

It waits for graph captures to end, and leaves the moment to `sharded` if the job works on several GPUs. The
adapters in `frameworks` do the freeing. It runs on the agent's thread, or on the job's for `vramscope.tidy()`.
"""

from __future__ import annotations

import contextlib
from typing import ContextManager, NamedTuple

from ..frameworks import captures, cupy, driver, torch_graphs
from ..frameworks.adapter import Adapter, RefusedError
from ..holders import heap
from . import hold, sharded
from .pacer import Rest
from .stdlib import thread, time


def predict(adapters: list[Adapter]) -> dict[str, object]:
    plan = _plan(adapters)
    # Where this fails, the prediction is a bound.
    with contextlib.suppress(RefusedError):
        _examine_earlier_graphs(plan)
    return _prediction(plan.releasing)


def empty(adapters: list[Adapter], deadline: float, rest: Rest) -> dict[str, object]:
    while not _examine_earlier_graphs(_plan(adapters)):
        if time.time() > deadline - 0.2:
            raise RefusedError("it never paused, so its earlier CUDA graphs could not be checked; try again")
        rest(0.025)
    plan = _plan(adapters)
    if plan.is_kept_for_cupy:
        raise RefusedError(
            "a CuPy graph may point into PyTorch's cache, and would break if that were freed; capture CuPy's graphs "
            "on CuPy's own pool, in a job that is attached from its start"
        )
    if not plan.releasing:
        return {**_prediction([]), "returned": 0}
    if not plan.is_sharded:
        with _on_device(plan), captures.excluded(deadline, rest):
            # Again, because the job may have spread to another GPU while we waited.
            plan = _plan(adapters)
            if not plan.is_sharded:
                with _on_device(plan):
                    return _release(plan.releasing)
    return sharded.at_safe_moment(lambda: _release(plan.releasing), plan.ordinals, deadline, rest)


def _examine_earlier_graphs(plan: _Plan) -> bool:
    """Returns false if the job could not be held for it just now."""
    graphs = torch_graphs.followed
    if graphs is None or not plan.releasing:
        return True
    for found in (
        hold.run(lambda: any(map(heap.may_have_instance, cupy.unsearched))) if cupy.unsearched else ()
    ):
        cupy.note_search(found)
    if cupy.unsearched:
        return False
    graphs.find_earlier()
    return not graphs.has_unknown_objects() or bool(hold.run(graphs.examine_earlier))


def _on_device(plan: _Plan) -> ContextManager[None]:
    """A thread starts on device 0, where a free would create a context."""
    if plan.ordinals and not hold.is_agent(thread.get_ident()):
        return driver.on_device(plan.ordinals[0])
    # The agent's thread stays on the job's device afterwards, because switching back would create one too.
    for adapter in plan.releasing:
        adapter.select(plan.ordinals[0])
    return contextlib.nullcontext()


def _release(adapters: list[Adapter]) -> dict[str, object]:
    with driver.relaxed_capture_mode():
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
    # PyTorch has cache, which must stay for a CuPy graph's sake.
    is_kept_for_cupy: bool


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
    of_pytorch = any(pool.cached and pool.backend.startswith("pytorch") for pool in holding)
    return _Plan(releasing, ordinals, is_sharded, of_pytorch and cupy.may_point_into_pytorch())
