"""What the frameworks' allocators say is live at one moment, and which block an address lies in.

Only PyTorch's own allocator lists its blocks. For the others there is a total, and the arrays that the
walk found stand for their blocks.
"""

from __future__ import annotations

import inspect
import re
import sys
from bisect import bisect_right
from collections import Counter
from typing import Any, Collection, Iterable, NamedTuple

from ..agent.stdlib import environ
from ..frameworks import cupy, driver, jax, torch_segments, watch
from .tensors import Storage

_MIB = 1 << 20
# cuBLAS's on Hopper and before it, and cuBLASLt's.
_WORKSPACE_SIZES = (32 * _MIB, 8 * _MIB + (128 << 10), _MIB)
# A stream gets one of each size for the job's thread, and one for autograd's.
_WORKSPACES_PER_STREAM = 2
_BLOCK_UNIT = {"torch": 512, "cupy": 512, "jax": 256}


class Block(NamedTuple):
    size: int
    asked: int
    stream: int
    is_in_graph_pool: bool
    # Where it was allocated, innermost first, if that was being recorded.
    frames: list[dict[str, Any]]


def _cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda is not None and cuda.is_initialized() else None


def has_snapshot() -> bool:
    cuda = _cuda()
    return (
        bool(cuda)
        and not watch.allocator_path
        and getattr(cuda, "get_allocator_backend", lambda: "native")() == "native"
    )


def torch_live() -> int:
    """Cheap enough to poll."""
    return _torch_total("allocated_bytes")


def torch_held() -> int:
    return _torch_total("reserved_bytes")


def _torch_total(counter: str) -> int:
    if not _cuda():
        return 0
    each = map(sys.modules["torch"]._C._cuda_memoryStats, range(len(driver.device_uuids())))
    return sum(stats[counter]["all"]["current"] for stats in each)


def _others_live() -> int:
    pools = cupy.Adapter().pools(watched=False) if "cupy" in sys.modules else []
    pools += jax.Adapter().pools(watched=False) if "jax._src.xla_bridge" in sys.modules else []
    return sum(pool.live for pool in pools)


class Memory:
    def __init__(self) -> None:
        self.segments: list[dict[str, Any]] | None = None
        if has_snapshot():
            # Traces are of no use here, and resolving their stacks can take seconds.
            snapshot = _cuda().memory_snapshot
            can_skip = "include_traces" in inspect.signature(snapshot).parameters
            self.segments = snapshot(include_traces=False) if can_skip else snapshot()
        self.live = _others_live() + (torch_live() if self.segments is None else 0)
        self.blocks: dict[int, Block] = {}
        # What the pools of CUDA graphs hold beyond their live blocks.
        self.graph_pools = 0
        self.sizes: dict[int, int] = {}
        self._starts: list[int] = []

    def index(self, storages: Iterable[Storage]) -> None:
        """Call this once, with all that the walk found. It may take a while, so not during a standstill."""
        for segment in self.segments or ():
            address, is_pooled = (segment["address"], torch_segments.is_in_graph_pool(segment))
            self.graph_pools += segment["total_size"] - segment["allocated_size"] if is_pooled else 0
            for block in segment["blocks"]:
                size = block["size"]
                if block["state"] == "active_allocated":
                    asked, stream = block.get("requested_size", size), segment.get("stream", 0)
                    self.blocks[address] = Block(size, asked, stream, is_pooled, block.get("frames", []))
                    self.live += size
                address += size
        extents = [(address, block.size, block.size) for address, block in self.blocks.items()]
        for address, size, _, library in storages:
            if library and (library != "torch" or self.segments is None):
                extents.append((address, size, -(-size // _BLOCK_UNIT[library]) * _BLOCK_UNIT[library]))
        end = None
        for address, size, rounded in sorted(extents, key=lambda extent: (extent[0], -extent[1])):
            # One library's array may lie inside a block of another's.
            if end is None or address >= end:
                self.sizes[address], end = rounded, address + size
        self._starts = list(self.sizes)

    def freed_since(self, blocks: Iterable[int]) -> set[int]:
        """Those of these blocks that the allocator no longer has as they were."""
        now = Memory()
        now.index(())
        return {at for at in blocks if at not in now.blocks or now.asked(at) != self.asked(at)}

    def block_of(self, storage: Storage) -> int | None:
        """The address of its block. None if it is gone, or is not an allocator's."""
        place = bisect_right(self._starts, storage.address) - 1
        start = self._starts[place] if place >= 0 else None
        return (
            start
            if start is not None and storage.address + storage.size <= start + self.sizes[start]
            else None
        )

    def asked(self, block: int) -> int:
        """The bytes that were asked for, which PyTorch's allocator may exceed by up to 1 MiB."""
        return self.blocks[block].asked if block in self.blocks else self.sizes[block]

    def claim(self, size: int, explained: Collection[int]) -> int | None:
        """A block of just that size that nothing else accounts for. Where none are listed, it is taken on trust."""
        if self.segments is None:
            made_up = -len(self.sizes) - 1
            self.sizes[made_up] = size
            return made_up
        return next(
            (at for at, block in self.blocks.items() if block.asked == size and at not in explained), None
        )

    def workspaces(self, explained: Collection[int]) -> set[int]:
        """The other blocks that have just the size of a workspace, unless there are too many of them to be so."""
        sizes = _workspace_sizes()
        found = {
            at: (block.stream, block.asked)
            for at, block in self.blocks.items()
            if block.asked in sizes and at not in explained
        }
        counts = Counter(found.values())
        return {at for at, sort in found.items() if counts[sort] <= _WORKSPACES_PER_STREAM}


def _workspace_sizes() -> tuple[int, ...]:
    chosen = re.findall(rb":(\d+):(\d+)", environ.get(b"CUBLAS_WORKSPACE_CONFIG", b""))
    return (*_WORKSPACE_SIZES, sum(int(kib) * int(count) << 10 for kib, count in chosen))
