"""Reads `memory_snapshot()`: what `empty_cache()` would return, and which blocks are live.

It works on plain data and calls nothing in PyTorch. `torch` takes the snapshots.
"""

from __future__ import annotations

import re
from typing import Any, Collection, Iterable, Mapping

from ..agent.stdlib import environ

_MIB = 1 << 20
_DEFAULT_POOL = (0, 0)
# cuBLAS's on Hopper and before it, and cuBLASLt's.
_WORKSPACE_SIZES = (32 * _MIB, 8 * _MIB + (128 << 10), _MIB)
_BLOCK_UNIT = 512
_LARGE_PAGE_SETTING = re.compile(rb"large_segment_size_mb\s*:\s*(\d+)")


class Blocks:
    """The live blocks at one moment. Backends that have no snapshot give only their total."""

    def __init__(self, segments: Iterable[Mapping[str, Any]] | None, live: int = 0) -> None:
        self._is_known = segments is not None
        # By address: the size that counts as live, and the size that was asked for.
        self._blocks: dict[int, tuple[int, int]] = {}
        for segment in segments or ():
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    self._blocks[address] = (block["size"], block.get("requested_size", block["size"]))
                address += block["size"]
        self.live = live + sum(size for size, _ in self._blocks.values())

    def size_of(self, address: int, asked: int) -> int:
        """What a storage adds to live memory: nothing, if it is gone or is not the allocator's."""
        if not self._is_known:
            return _round_up(asked, _BLOCK_UNIT)
        size, _ = self._blocks.get(address, (0, 0))
        return size if asked <= size else 0

    def workspaces(self, named: Collection[int]) -> int:
        """The unnamed bytes that are probably libraries' workspaces, going by their sizes."""
        unnamed = (block for address, block in self._blocks.items() if address not in named)
        return sum(size for size, asked in unnamed if asked in _WORKSPACE_SIZES)


def releasable(segment: Mapping[str, Any], abandoned_pools: Collection[tuple[int, int]]) -> int:
    pool = tuple(segment.get("segment_pool_id", _DEFAULT_POOL))
    if pool != _DEFAULT_POOL and pool not in abandoned_pools:
        return 0
    # A block that only waits for another stream counts as free: `empty_cache` waits for it.
    if not segment.get("is_expandable"):
        return int(segment["total_size"]) if segment["allocated_size"] == 0 else 0
    page = 2 * _MIB if segment["segment_type"] == "small" else _large_page()
    total = gap_start = offset = 0
    for block in segment["blocks"]:
        if block["state"] == "active_allocated":
            total += _whole_pages(gap_start, offset, page)
            gap_start = offset + block["size"]
        offset += block["size"]
    return total + _whole_pages(gap_start, offset, page)


def _whole_pages(start: int, end: int, page: int) -> int:
    return max(end // page * page - _round_up(start, page), 0)


def _round_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit


def _large_page() -> int:
    settings = environ.get(b"PYTORCH_CUDA_ALLOC_CONF") or environ.get(b"PYTORCH_ALLOC_CONF", b"")
    chosen = _LARGE_PAGE_SETTING.search(settings)
    return (int(chosen[1]) if chosen else 20) * _MIB
