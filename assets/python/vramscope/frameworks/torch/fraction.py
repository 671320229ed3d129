"""Notes the share of a GPU that a job lets PyTorch's allocator take.

PyTorch is not asked, since some releases call CUDA to answer, which could wait with Python's lock held. So a fraction
from before the job was attached is unknown.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from .. import driver
from . import snapshots

_SETTING = re.compile(rb"per_process_memory_fraction\s*:\s*(\d*\.\d+)\s*(?:,|$)")

# What the job has set, by ordinal. Under `None` is what its environment sets for every GPU.
_fractions: dict[int | None, float] = {}


@functools.lru_cache(maxsize=None)
def follow(torch: Any) -> None:
    """However often this is called, PyTorch's function is wrapped once."""
    set_fraction: Any = getattr(torch._C, "_cuda_setMemoryFraction", None)

    def noting(fraction: float, ordinal: int) -> None:
        set_fraction(fraction, ordinal)
        _fractions[ordinal] = fraction

    if set_fraction is not None:
        torch._C._cuda_setMemoryFraction = noting
    # A job that already uses CUDA may have set another since.
    if not torch.cuda.is_initialized() and (setting := _SETTING.search(snapshots.settings())):
        _fractions[None] = float(setting[1])


def of(ordinal: int) -> float:
    return _fractions.get(ordinal, _fractions.get(None, 1.0))


def limit(ordinal: int) -> int | None:
    return int(of(ordinal) * driver.total_memory(ordinal)) if of(ordinal) < 1 else None
