"""The adapter for a PyTorch that runs on our allocator.

The allocator publishes its pool and empties it through a channel of its own, so this only serves
the holders request.
"""

from __future__ import annotations

import sys
from typing import Any

from ..frameworks import driver
from ..frameworks.adapter import Pool, ReleasesNothing
from ..frameworks.torch_graphs import Graphs
from ..frameworks.torch_segments import Blocks


class AllocatorAdapter(ReleasesNothing):
    def __init__(self) -> None:
        self._torch: Any = sys.modules["torch"]
        # Another framework's cache must still not be emptied during one of PyTorch's captures.
        self._graphs = Graphs(self._torch)

    def pools(self, watched: bool) -> list[Pool]:
        return []

    def live_blocks(self) -> Blocks:
        each = map(self._torch._C._cuda_memoryStats, range(len(driver.device_uuids())))
        return Blocks(None, sum(stats["allocated_bytes"]["all"]["current"] for stats in each))
