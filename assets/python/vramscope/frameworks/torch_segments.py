"""Reads `memory_snapshot()` for what `empty_cache()` would return.

It works on plain data and calls nothing in PyTorch. `torch` takes the snapshots.
"""

from __future__ import annotations

import re
from typing import Any, Collection, Mapping

from ..agent.stdlib import environ

_MIB = 1 << 20
_DEFAULT_POOL = (0, 0)
_LARGE_PAGE_SETTING = re.compile(rb"large_segment_size_mb\s*:\s*(\d+)")


def is_in_graph_pool(segment: Mapping[str, Any]) -> bool:
    return tuple(segment.get("segment_pool_id", _DEFAULT_POOL)) != _DEFAULT_POOL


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
