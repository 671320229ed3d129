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

from ..agent.pacer import Rest
from ..agent.stdlib import time
from ..frameworks.adapter import RefusedError
from . import memory, report
from .frames import OUR_FILES
from .look import Look
from .purposes import GRADIENTS
from .roots import is_library
from .rows import MODEL, STEP, Row
from .scan import Scan

# How long the swing is watched, and how long its low point is then waited for.
_SWING_SECONDS, _POLL_SECONDS = 0.6, 0.001
_LOW_SHARE = 0.05
_MOST_LINES = 20
_RECORDERS = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")


def explain(deadline: float, seconds: float, with_lines: bool, rest: Rest) -> dict[str, Any]:
    allowed = (deadline - time.time() - seconds) / 2

    def look(read: Callable[[Look], dict[str, Any]]) -> Scan[dict[str, Any]]:
        ends = min(time.time() + allowed, deadline)
        _wait_for_low_point(rest)
        return Scan(read, ends, rest, line_of=_line_of if with_lines else None)

    with _recording(rest) if with_lines else contextlib.nullcontext():
        first = look(_baseline)
        while (left := first.answer["taken_at"] + seconds - time.monotonic()) > 0:
            rest(min(left, 0.05))
        second = look(functools.partial(_compared, first.answer, with_lines))
    second.held_seconds += first.held_seconds
    return report.finished(second)


def _baseline(look: Look) -> dict[str, Any]:
    return {
        "rows": [(row.key, _lasting(look, row)) for row in look.rows.rows],
        "live": look.memory.live,
        "lines": dict(_lines(look)),
        "notes": {note["cause"]: note["bytes"] for note in report.document(look, [])["notes"]},
        "gaps": look.gaps,
        "taken_at": look.taken_at,
    }


def _compared(baseline: dict[str, Any], with_lines: bool, look: Look) -> dict[str, Any]:
    look.gaps += [gap for gap in baseline["gaps"] if gap not in look.gaps]
    grown = _grown(baseline["rows"], look)
    order = sorted(range(len(grown)), key=lambda place: -grown[place])[: report.MOST_ROWS]
    document = report.document(look, [look.rows.rows[place] for place in order])
    for row, place in zip(document["holders"], order):
        row["grown"] = grown[place]
    for note in document["notes"]:
        # One look may have searched further than the other, so the other notes cannot be compared.
        if note["cause"] in ("workspaces", "sent"):
            note["grown"] = note["bytes"] - baseline["notes"][note["cause"]]
    document["grown"] = look.memory.live - baseline["live"]
    document["over_ms"] = int((look.taken_at - baseline["taken_at"]) * 1000)
    if with_lines:
        stayed = _lines(look) - Counter(baseline["lines"])
        document["lines"] = [
            {"file": file, "line": line, "function": function, "bytes": size}
            for (file, line, function), size in stayed.most_common(_MOST_LINES)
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


def _line_of(frames: list[dict[str, Any]]) -> tuple[str, int, str]:
    """The user's innermost line, or failing that the first outside PyTorch."""
    python = [
        frame for frame in frames if frame["line"] > 0 and not frame["filename"].startswith(OUR_FILES)
    ] or frames
    frame = min(python, key=lambda frame: (is_library(frame["filename"]), "/torch/" in frame["filename"]))
    return frame["filename"], frame["line"], frame["name"]


def _lines(look: Look) -> Counter[Any]:
    """The live bytes that each line allocated, but for gradients."""
    sizes = look.memory.lines.copy()
    for at, block in look.memory.blocks.items():
        if block.line and look.rows.purpose.get(at) == GRADIENTS:
            sizes[block.line] -= block.size
    return +sizes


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
