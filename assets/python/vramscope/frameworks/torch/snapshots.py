"""Reads `memory_snapshot()` for what `empty_cache()` would return.

Only the first few functions call PyTorch. The rest works on plain data.
"""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any, Collection, Iterator, Mapping, Tuple

from ..._runtime.stdlib import environ, thread
from . import counters, swap

_MIB = 1 << 20
_DEFAULT_POOL = (0, 0)
# A snapshot takes about 2 µs and 400 bytes for each block.
_MOST_BLOCKS = 250_000
_EXPANDABLE_SETTING = re.compile(rb"expandable_segments\s*:\s*True")
_LARGE_PAGE_SETTING = re.compile(rb"large_segment_size_mb\s*:\s*(\d+)")


# Whether what is being recorded is ours, and so has no C++ frames. `history` keeps this.
is_own_recording = False


def are_available() -> bool:
    """Only PyTorch's own allocator has them."""
    return counters.is_in_use() and not swap.plugged and counters.is_native_backend()


def take(with_frames: bool = False) -> list[dict[str, Any]] | None:
    """None where there are none, or taking one would stall the job, which it does for as long as it takes.

    While allocations are being recorded, it looks up the names of their C++ frames, which can take minutes.
    """
    if not are_available():
        return None
    is_recording = getattr(sys.modules["torch"]._C, "_cuda_isHistoryEnabled", bool)()
    if counters.total("allocation") > _MOST_BLOCKS or (is_recording and not with_frames):
        return None
    read = sys.modules["torch.cuda"].memory_snapshot
    can_skip_traces = "include_traces" in getattr(getattr(read, "__code__", None), "co_varnames", ())
    with without_lazy_imports():
        segments: list[dict[str, Any]] = read(include_traces=False) if can_skip_traces else read()
    return segments


@contextlib.contextmanager
def without_lazy_imports() -> Iterator[None]:
    """To name a recorded block's frames, PyTorch asks itself for `_inductor`, which imports 800 modules.

    Meanwhile, on this thread alone, it has no attribute that it would first have to import.
    """
    names, asking = vars(sys.modules["torch"]), [thread.get_ident()]
    lazily = names.get("__getattr__")

    def refusing(name: str) -> Any:
        if lazily is None or thread.get_ident() in asking:
            raise AttributeError(name)
        return lazily(name)

    if lazily is not None:
        names["__getattr__"] = refusing
    try:
        yield
    finally:
        asking.clear()
        if names.get("__getattr__") is refusing:
            names["__getattr__"] = lazily


PoolId = Tuple[int, int]


def private_pool(segment: Mapping[str, Any]) -> PoolId | None:
    """The pool of a CUDA graph or of a `torch.cuda.MemPool`, if the segment is in one."""
    first, second = segment.get("segment_pool_id", _DEFAULT_POOL)
    return None if (first, second) == _DEFAULT_POOL else (first, second)


def releasable(segment: Mapping[str, Any], abandoned_pools: Collection[PoolId]) -> int:
    pool = private_pool(segment)
    if pool is not None and pool not in abandoned_pools:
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


def gained_by_freeing(segment: Mapping[str, Any], addresses: Collection[int]) -> int:
    """How much more of it would be releasable, were the blocks at these addresses freed."""
    address, after = segment["address"], []
    for block in segment["blocks"]:
        after.append({**block, "state": "inactive"} if address in addresses else block)
        address += block["size"]
    live = sum(block["size"] for block in after if block["state"] == "active_allocated")
    return releasable({**segment, "blocks": after, "allocated_size": live}, ()) - releasable(segment, ())


def _whole_pages(start: int, end: int, page: int) -> int:
    return max(end // page * page - (start + page - 1) // page * page, 0)


def asks_for_expandable() -> bool:
    return bool(_EXPANDABLE_SETTING.search(settings()))


def settings() -> bytes:
    return environ.get(b"PYTORCH_CUDA_ALLOC_CONF") or environ.get(b"PYTORCH_ALLOC_CONF", b"")


def _large_page() -> int:
    chosen = _LARGE_PAGE_SETTING.search(settings())
    return (int(chosen[1]) if chosen else 20) * _MIB
