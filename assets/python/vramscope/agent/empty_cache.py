"""Empties the caches of all of a job's frameworks, under one set of rules.

It waits for graph captures to end, and refuses a job that works on several GPUs. The adapters in
`frameworks` do the freeing.
"""

from __future__ import annotations

from ..frameworks import captures
from ..frameworks.adapter import Adapter, RefusedError
from .pacer import Rest


def predict(adapters: list[Adapter]) -> dict[str, object]:
    return _prediction(_plan(adapters)[0])


def empty(adapters: list[Adapter], deadline: float, rest: Rest) -> dict[str, object]:
    # This thread starts on device 0, where a free would create a context. It stays on the job's
    # device afterwards, because switching back would create one too.
    releasing, ordinal = _plan(adapters)
    if not releasing:
        return {**_prediction([]), "returned": 0}
    releasing[0].select(ordinal)
    with captures.excluded(deadline, rest):
        # Again, because the job may have spread to another GPU while we waited.
        releasing, ordinal = _plan(adapters)
        answer, returned = _prediction(releasing), 0
        for adapter in releasing:
            adapter.select(ordinal)
            returned += adapter.release()
        return {**answer, "returned": returned}


def _prediction(adapters: list[Adapter]) -> dict[str, object]:
    each = [adapter.predict() for adapter in adapters]
    return {"predicted": sum(size for size, _ in each), "exact": all(exact for _, exact in each)}


def _plan(adapters: list[Adapter]) -> tuple[list[Adapter], int]:
    """The adapters that may have something to release, and the device to do it from."""
    releasing, holding = [], []
    for adapter in adapters:
        pools = [pool for pool in adapter.pools(watched=False) if pool.live + pool.cached]
        holding += pools
        if any(pool.can_release for pool in pools):
            releasing.append(adapter)
    if not releasing:
        return [], 0
    ordinal = max(holding, key=lambda pool: (pool.live, pool.cached)).ordinal
    if any(pool.ordinal != ordinal and (pool.live or pool.expandable) for pool in holding):
        raise RefusedError(
            "it works on several GPUs, where a free from another thread can deadlock NCCL or unmap memory "
            "in use; call torch.cuda.empty_cache() or CuPy's free_all_blocks() in the job itself"
        )
    return releasing, ordinal
