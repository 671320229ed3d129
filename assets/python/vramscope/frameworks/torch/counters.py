"""PyTorch's memory counters, whichever allocator is behind them. They are cheap enough to poll."""

from __future__ import annotations

import sys
from typing import Any

from .. import driver


def is_in_use() -> bool:
    """Whether PyTorch has initialised CUDA."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def is_native_backend() -> bool:
    return bool(getattr(sys.modules["torch.cuda"], "get_allocator_backend", lambda: "native")() == "native")


def by_ordinal() -> list[Any]:
    ordinals = range(len(driver.device_uuids())) if is_in_use() else ()
    return [sys.modules["torch"]._C._cuda_memoryStats(ordinal) for ordinal in ordinals]


def total(name: str, figure: str = "current") -> int:
    return sum(stats[name]["all"][figure] for stats in by_ordinal())
