"""Works out from `memory_snapshot()` exactly what `empty_cache()` would return."""

from __future__ import annotations

import os
import re
from typing import Any, Collection, Mapping

_MIB = 1 << 20
_DEFAULT_POOL = (0, 0)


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
    first = -(-start // page)
    return max(end // page - first, 0) * page


def _large_page() -> int:
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    chosen = re.search(r"large_segment_size_mb\s*:\s*(\d+)", settings)
    return (int(chosen[1]) if chosen else 20) * _MIB
