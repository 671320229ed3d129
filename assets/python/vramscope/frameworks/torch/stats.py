"""Answers PyTorch's questions about memory, which raise under any plugged-in allocator.

The functions replaced are those of `torch._C`. Every public name, under whatever alias a job
imported it, looks one of them up at each call.
"""

from __future__ import annotations

from typing import Any

from .library import Library

# We keep no such figures. They read 0, as under PyTorch's own cudaMallocAsync backend.
_EMPTY_GROUPS = ("active", "segment", "inactive_split")
_EMPTY_COUNTERS = ("oversize_allocations", "oversize_segments")
_EMPTY_COUNTS = ("num_sync_all_streams", "num_device_alloc", "num_device_free")


def _counter(current: int = 0, peak: int = 0, allocated: int = 0) -> dict[str, int]:
    return {"current": current, "peak": peak, "allocated": allocated, "freed": 0}


def _group(current: int = 0, peak: int = 0, allocated: int = 0) -> dict[str, dict[str, int]]:
    return {"all": _counter(current, peak, allocated), "small_pool": _counter(), "large_pool": _counter()}


class _Figures:
    def __init__(self, library: Library) -> None:
        self._library = library
        # For each device: allocations, retries and failures when the job last reset them.
        self._bases: dict[int, tuple[int, int, int]] = {}

    def read(self, device: int) -> dict[str, Any]:
        stats = self._library.stats(device)
        allocations, retries, ooms = self._bases.get(device, (0, 0, 0))
        live = ("allocated_bytes", "active_bytes", "requested_bytes")
        return {
            **{name: _group() for name in _EMPTY_GROUPS},
            **{name: _counter() for name in _EMPTY_COUNTERS},
            **dict.fromkeys(_EMPTY_COUNTS, 0),
            **{name: _group(stats.live, stats.peak_live) for name in live},
            "reserved_bytes": _group(stats.live + stats.cached, stats.peak_held),
            "inactive_split_bytes": _group(stats.cached - stats.releasable),
            "allocation": _group(allocated=stats.allocations - allocations),
            "num_alloc_retries": stats.retries - retries,
            "num_ooms": stats.ooms - ooms,
            "max_split_size": -1,
        }

    def reset_totals(self, device: int) -> None:
        stats = self._library.stats(device)
        self._bases[device] = (stats.allocations, stats.retries, stats.ooms)


def install(torch: Any, library: Library) -> None:
    figures = _Figures(library)
    replacements = {
        "_cuda_memoryStats": figures.read,
        "_cuda_resetPeakMemoryStats": library.reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": figures.reset_totals,
        # `torch.accelerator` would go on asking the allocator that was replaced.
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_accelerator_getDeviceStats": figures.read,
        "_accelerator_resetPeakStats": library.reset_peaks,
        "_accelerator_resetAccumulatedStats": figures.reset_totals,
        "_accelerator_emptyCache": torch.cuda.empty_cache,
    }
    for name, replacement in replacements.items():
        if hasattr(torch._C, name):
            setattr(torch._C, name, replacement)
