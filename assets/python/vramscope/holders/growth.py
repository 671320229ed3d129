"""What grew between two looks, and which lines allocated what stayed.

A training job's memory swings with every step, so both looks are taken when it is at its lowest. Gradients
and the step under way come and go whatever leaks, and are left out of the comparison.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import Counter
from typing import Any, Callable, Iterator

from ..agent import collector
from ..agent.pacer import Rest
from ..agent.stdlib import time
from ..frameworks.adapter import RefusedError
from . import memory, report
from .look import Look
from .purposes import GRADIENTS
from .roots import is_library
from .rows import MODEL, STEP, Row

# How long the swing is watched, and how long its low point is then waited for.
_SWING_SECONDS, _POLL_SECONDS = 0.6, 0.001
_LOW_SHARE = 0.05
_MOST_LINES = 20
_RECORDERS = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")


def explain(deadline: float, seconds: float, with_lines: bool, rest: Rest) -> dict[str, Any]:
    allowed = (deadline - time.time() - seconds) / 2

    def look() -> Look:
        ends = min(time.time() + allowed, deadline)
        with report.turn(ends), collector.without_full():
            return Look(ends, rest, before=functools.partial(_wait_for_low_point, rest))

    with _recording(rest) if with_lines else contextlib.nullcontext():
        first = look()
        earlier = [(row.key, _lasting(first, row)) for row in first.rows.rows]
        live, lines, gaps, began = first.memory.live, _lines(first), first.gaps, first.taken_at
        del first
        while (left := began + seconds - time.monotonic()) > 0:
            rest(min(left, 0.05))
        second = look()

    second.gaps += [gap for gap in gaps if gap not in second.gaps]
    grown = _grown(earlier, second)
    order = sorted(range(len(grown)), key=lambda place: -grown[place])[: report.MOST_ROWS]
    document = report.document(second, [second.rows.rows[place] for place in order])
    for row, place in zip(document["holders"], order):
        row["grown"] = grown[place]
    document.update(grown=second.memory.live - live, over_ms=int((second.taken_at - began) * 1000))
    if with_lines:
        document["lines"] = [
            {"file": file, "line": line, "function": function, "bytes": size}
            for (file, line, function), size in (_lines(second) - lines).most_common(_MOST_LINES)
        ]
    return document


def _wait_for_low_point(rest: Rest) -> None:
    readings, ends = [], time.monotonic() + _SWING_SECONDS
    while time.monotonic() < ends:
        readings.append(memory.torch_live())
        rest(_POLL_SECONDS)
    # A leak raises the floor meanwhile, so the later half gives the level.
    later = readings[len(readings) // 2 :]
    low = min(later) + _LOW_SHARE * (max(readings) - min(readings))
    while memory.torch_live() > low and time.monotonic() < ends + _SWING_SECONDS:
        rest(_POLL_SECONDS)


def _lasting(look: Look, row: Row) -> dict[int, int]:
    """The size of each of a row's blocks that does not simply come and go with the steps."""
    blocks = () if row.sort == STEP else row.blocks
    return {
        at: look.memory.sizes[at] for at in blocks if row.sort != MODEL or look.rows.purpose[at] != GRADIENTS
    }


def _grown(earlier: list[tuple[frozenset[object], dict[int, int]]], look: Look) -> list[int]:
    """For each row. Rows may have split or joined meanwhile, so it goes by their references and blocks."""
    rows = look.rows.rows
    now = [_lasting(look, row) for row in rows]
    grown = [sum(blocks.values()) for blocks in now]
    with_reference: dict[object, list[int]] = {}
    for place, row in enumerate(rows):
        for reference in row.key:
            with_reference.setdefault(reference, []).append(place)
    for key, blocks in earlier:
        heirs = sorted({place for reference in key for place in with_reference.get(reference, ())})
        # What has been freed was replaced by something, such as a longer tensor under the same name.
        closest = min(heirs, key=lambda place: len(key ^ rows[place].key), default=None)
        for at, size in blocks.items() if closest is not None else ():
            grown[next((place for place in heirs if now[place].get(at) == size), closest or 0)] -= size
    return grown


def _lines(look: Look) -> Counter[tuple[str, int, str]]:
    """The live bytes that each line allocated: the user's innermost, or failing that the first outside PyTorch."""
    sizes: Counter[tuple[str, int, str]] = Counter()
    for at, block in look.memory.blocks.items():
        if block.frames and look.rows.purpose.get(at) != GRADIENTS and at not in look.workspaces:
            python = [frame for frame in block.frames if frame["line"] > 0] or block.frames
            frame = min(
                python, key=lambda frame: (is_library(frame["filename"]), "/torch/" in frame["filename"])
            )
            sizes[frame["filename"], frame["line"], frame["name"]] += block.size
    return sizes


@contextlib.contextmanager
def _recording(rest: Rest) -> Iterator[None]:
    """Has PyTorch note where each block is allocated. A recording of the job's own is used, and left as it is."""
    torch: Any = sys.modules.get("torch")
    if not memory.has_snapshot() or not hasattr(torch._C, "_cuda_isHistoryEnabled"):
        raise RefusedError("only PyTorch's own allocator, from 2.1, can record lines; ask without --lines")
    if torch._C._cuda_isHistoryEnabled():
        yield
        return
    originals = {name: getattr(torch._C, name) for name in _RECORDERS if hasattr(torch._C, name)}
    taken_over: list[bool] = []

    def noticing(record: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments, **keywords: taken_over.append(True) or record(*arguments, **keywords)  # type: ignore[func-returns-value]

    torch.cuda.memory._record_memory_history("state", context="state", stacks="python")
    try:
        vars(torch._C).update({name: noticing(record) for name, record in originals.items()})
        # So that the first look finds the lines of a whole step, which the second will find again.
        ends = time.monotonic() + _SWING_SECONDS
        while time.monotonic() < ends:
            rest(0.05)
        yield
    finally:
        vars(torch._C).update(originals)
        if not taken_over:
            torch.cuda.memory._record_memory_history(None)
