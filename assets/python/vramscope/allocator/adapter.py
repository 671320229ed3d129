"""The adapter for a PyTorch that runs on our allocator.

The allocator publishes its pool and empties it through a channel of its own, so this only serves
the holders request and the reports of errors.
"""

from __future__ import annotations

import sys
from typing import Any, Callable

from ..frameworks import cupy, driver, torch_graphs, watch
from ..frameworks.adapter import Pool, ReleasesNothing
from . import library


class AllocatorAdapter(ReleasesNothing):
    def __init__(self) -> None:
        self._torch: Any = sys.modules["torch"]
        # Another framework's cache must still not be emptied during one of PyTorch's captures.
        torch_graphs.follow(self._torch)
        cupy.tell_of_graphs(lambda keep: library.load(str(watch.allocator_path)).keep_cache(keep))

    def pools(self, watched: bool) -> list[Pool]:
        return []

    def observe_errors(self, observer: Callable[[int, int, int, int], object]) -> None:
        library.load(str(watch.allocator_path)).observe_errors(observer)

    def unpublished_pools(self) -> list[Pool]:
        """The allocator's figures at this moment, for the report of an error."""
        pools = []
        for ordinal, device in enumerate(driver.device_uuids()):
            stats = self._torch._C._cuda_memoryStats(ordinal)
            live, held = (stats[name]["all"]["current"] for name in ("allocated_bytes", "reserved_bytes"))
            pool = Pool(device, ordinal, "vramscope", live, held - live, 0, False, False)
            pools.append(pool._replace(allocations=stats["allocation"]["all"]["allocated"]))
        return pools


class CacheOfOurAllocator(AllocatorAdapter):
    """For `vramscope.tidy()`. A monitor asks the allocator itself, through its own channel."""

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def pools(self, watched: bool) -> list[Pool]:
        can_release = not cupy.may_point_into_pytorch()
        return [pool._replace(can_release=can_release) for pool in self.unpublished_pools()]

    def predict(self) -> tuple[int, bool]:
        return sum(pool.cached for pool in self.unpublished_pools()), False

    def release(self) -> int:
        before, _ = self.predict()
        self._torch.cuda.empty_cache()
        return max(before - self.predict()[0], 0)
