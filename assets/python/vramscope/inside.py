"""The work behind the package's functions and `%vramscope`, which runs on the caller's own thread.

It needs no agent and no channel. The package imports it only when one of them is called.
"""

from __future__ import annotations

import json
import subprocess
import sys
from typing import Any

from .agent.stdlib import time
from .executable import find
from .frameworks import cupy, torch_segments
from .frameworks.adapter import RefusedError
from .holders import memory, report, tidy
from .results import Holders, Sample, Tidied

_SECONDS = 60
_USAGE = "usage: %vramscope [holders [--garbage] | tidy [--dry-run] | sample]"


def holders(garbage: bool) -> Holders:
    try:
        return Holders._of(report.explain_here(_SECONDS, garbage or None))
    except RefusedError as refusal:
        raise RuntimeError(f"cannot name the holders in this process: {refusal}") from None


def tidy_up(dry_run: bool) -> Tidied:
    try:
        with report.on_this_thread(_SECONDS) as deadline:
            plan = tidy.plan(deadline, lambda _: time.sleep(0))
        predicted, held = plan.releasable + _releasable(), _held()
        if not dry_run:
            tidy.drop(plan)
            _empty_caches()
    except RefusedError as refusal:
        raise RuntimeError(f"cannot tidy this process: {refusal}") from None
    return Tidied(list(plan.sizes), plan.sizes, predicted, None if dry_run else max(held - _held(), 0))


def _cupy_pools() -> list[Any]:
    return cupy.Adapter().pools(watched=False) if "cupy" in sys.modules else []


def _releasable() -> int:
    segments = memory.Memory().segments
    of_torch = memory.torch_held() - memory.torch_live() if segments is None else 0
    of_torch += sum(torch_segments.releasable(segment, ()) for segment in segments or ())
    return of_torch + sum(pool.releasable for pool in _cupy_pools())


def _held() -> int:
    return memory.torch_held() + sum(pool.live + pool.cached for pool in _cupy_pools())


def _empty_caches() -> None:
    if memory.torch_held():
        sys.modules["torch.cuda"].empty_cache()
    if any(pool.releasable for pool in _cupy_pools()):
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()


def sample() -> Sample:
    executable = find()
    if executable is None:
        raise RuntimeError("the vramscope executable is not installed here; add its folder to PATH")
    ran = subprocess.run(
        [executable, "--json"], stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8"
    )
    if ran.returncode != 0:
        raise RuntimeError(ran.stderr.strip() or f"{executable} ended with status {ran.returncode}")
    return Sample._of(json.loads(ran.stdout))


def magic(line: str) -> object:
    words = line.split()
    if words in ([], ["holders"], ["--garbage"], ["holders", "--garbage"]):
        return holders("--garbage" in words)
    if words in (["tidy"], ["tidy", "--dry-run"]):
        return tidy_up("--dry-run" in words)
    if words == ["sample"]:
        return sample()
    raise sys.modules["IPython.core.error"].UsageError(_USAGE)
