"""The adapter for a PyTorch that runs on our allocator.

The allocator publishes its pool and empties it through a channel of its own, so this only serves
the holders request.
"""

from __future__ import annotations

import sys
from typing import Any

from ..frameworks.adapter import Pool, ReleasesNothing
from ..frameworks.torch_graphs import Graphs


class AllocatorAdapter(ReleasesNothing):
    def __init__(self) -> None:
        self._torch: Any = sys.modules["torch"]
        # Another framework's cache must still not be emptied during one of PyTorch's captures.
        self._graphs = Graphs(self._torch)

    def pools(self, watched: bool) -> list[Pool]:
        return []
