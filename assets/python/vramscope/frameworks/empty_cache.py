"""Empties the caches of all of a job's frameworks, under one set of rules.

It waits for graph captures to end, and leaves the moment to `sharded` if the job works on several GPUs. The
adapters do the freeing. It runs on the agent's thread, or on the job's for `vramscope.tidy()`.
"""

from __future__ import annotations

import contextlib
from typing import ContextManager, NamedTuple

from .._runtime import hold, pause
from .._runtime.stdlib import thread, time
from .._runtime.work import RefusedError, Rest
from . import captures, driver, registry, sharded
from .base import Adapter
from .torch import foreign_graphs


def predict(adapters: list[Adapter]) -> dict[str, object]:
    plan = _plan(adapters)
    # Where this fails, the prediction is a bound.
    with contextlib.suppress(RefusedError):
        _examine_earlier_graphs(plan)
    return _prediction(plan.releasing)


def empty(adapters: list[Adapter], deadline: float, rest: Rest) -> dict[str, object]:
    try:
        return _empty(adapters, deadline, rest)
    except hold.CannotHoldError as refusal:
        raise RefusedError(f"{refusal}; {registry.release_remedy()}") from None


def _empty(adapters: list[Adapter], deadline: float, rest: Rest) -> dict[str, object]:
    while not _examine_earlier_graphs(_plan(adapters)):
        if time.time() > deadline - 0.2:
            raise RefusedError("it never paused, so its earlier CUDA graphs could not be checked; try again")
        rest(0.025)
    plan = _plan(adapters)
    if plan.refusal:
        raise RefusedError(plan.refusal)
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
    return not plan.releasing or all(each.examine_earlier_graphs(hold.run) for each in registry.ALL.values())


def _on_device(plan: _Plan) -> ContextManager[None]:
    """A thread starts on device 0, where a free would create a context."""
    if plan.ordinals and not pause.is_exempt(thread.get_ident()):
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
    # Why PyTorch's cache must stay, if it has some that must.
    refusal: str | None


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
    refusal = foreign_graphs.reason_to_keep_cache() if of_pytorch else None
    return _Plan(releasing, ordinals, is_sharded, refusal)
