"""The adapter for JAX, whose pool can be read but never released.

Only XLA's default allocator reports a pool.
"""

from __future__ import annotations

import functools
import sys
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any, Callable

from ..agent.atomic import in_one_call, lazily
from . import driver
from .adapter import Pool, ReleasesNothing

_PLATFORM = "cuda"


def on_first_use(bridge: Any, start: Callable[[], None]) -> None:
    if _PLATFORM in bridge._backends:
        start()
        return
    initialise = bridge._init_backend

    @functools.wraps(initialise)
    def init_backend(platform: str, *arguments: Any, **keywords: Any) -> Any:
        backend = initialise(platform, *arguments, **keywords)
        if platform == _PLATFORM:
            start()
        return backend

    bridge._init_backend = init_backend


class Adapter(ReleasesNothing):
    def __init__(self) -> None:
        self._bridge: Any = sys.modules["jax._src.xla_bridge"]

    def pools(self, watched: bool) -> list[Pool]:
        # Not `jax.devices()`, which would initialise the backends anew after the job has cleared them.
        backend = filter(None, lazily(self._bridge._backends.get, _PLATFORM))
        devices: list[Any] = []
        figures = zip(
            map(attrgetter("local_hardware_id"), devices), map(methodcaller("memory_stats"), devices)
        )
        _, readings, _ = in_one_call(
            functools.partial(
                devices.extend, chain.from_iterable(map(methodcaller("local_devices"), backend))
            ),
            functools.partial(list, figures),
            devices.clear,
        )
        # XLA's other allocators report no pool.
        return [_pool(ordinal, stats) for ordinal, stats in readings if stats and "pool_bytes" in stats]


def _pool(ordinal: int, stats: dict[str, int]) -> Pool:
    return Pool(
        device=driver.device_uuids()[ordinal],
        ordinal=ordinal,
        backend="jax",
        live=stats["bytes_in_use"],
        cached=max(stats["pool_bytes"] - stats["bytes_in_use"], 0),
        releasable=0,
        releasable_exact=True,
        can_release=False,
        # XLA gives -1 for a figure that it does not keep.
        peak_live=max(stats.get("peak_bytes_in_use", 0), 0),
        peak_held=max(stats.get("peak_pool_bytes", 0), 0),
        allocations=max(stats.get("num_allocs", 0), 0),
    )
