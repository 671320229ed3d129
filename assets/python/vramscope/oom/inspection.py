"""Scans the holders for a report, on the agent's thread, while `handoff` holds the one that failed."""

from __future__ import annotations

from types import FrameType
from typing import Any

from .._runtime import collector, log, pause
from .._runtime.stdlib import posix, time
from ..holders import leftovers, report
from ..holders.purposes import ACTIVATIONS, PURPOSES
from ..holders.rows import STEP
from ..holders.scan import Scan
from ..holders.scanner import Scanner
from ..holders.steps import Path, phrase
from . import activations, secrets, stacks

_MOST_ROWS = 12


class _ForAReport(report.Wording):
    """A report is kept and passed on, so its paths are masked, and its commands name the job."""

    def path(self, path: Path) -> str:
        return secrets.mask_path(path)

    def paths(self, paths: list[Path]) -> dict[str, Any]:
        return {**super().paths(paths), "is_code": all(step.is_code for path in paths[:1] for step in path)}


def inspect(thread: int, frames: list[FrameType], seconds: float, is_late: bool) -> dict[str, Any]:
    """The report's `holders` and `activations`, or nothing if the job cannot be scanned now.

    A scan `is_late` once the error has been raised. It may then search further, and take longer.
    """
    wording = _ForAReport(tidy=f"vramscope tidy {posix.getpid()}")

    def read(scan: Scan) -> dict[str, Any]:
        holders = report.document(scan, scan.rows.rows[:_MOST_ROWS], wording)
        for row in holders["holders"] if is_late else ():
            # This error's own traceback stands for the functions that were running.
            is_caught = row["cause"] == "exception" and row["by_kind"][ACTIVATIONS] * 2 > row["bytes"]
            if row["cause"] == leftovers.TRACEBACK or is_caught:
                row.update(cause=STEP, advice=[])
        running = frames if is_late else frames + stacks.frames_of_caller(thread)
        if not is_late and stacks.phase(running) == "backward":
            _add_gradients_in_flight(scan, holders, wording)
        return {**holders, "activations": activations.describe(scan, running)}

    # The report is worth having without them.
    with log.Attempt("name the holders for an out-of-memory report"), pause.held(thread):
        scanner = Scanner(read, time.time() + seconds, collector.sleep, garbage=None if is_late else False)
        holders = report.finished(scanner)
        return {"activations": holders.pop("activations"), "holders": holders}
    return {}


def _add_gradients_in_flight(scan: Scan, holders: dict[str, Any], wording: report.Wording) -> None:
    """Only autograd's engine holds the gradients that it is passing back, so no name reaches them.

    Each has the shape of an activation, in the same type or one of half or twice its width.
    """
    blocks, rows = scan.memory.blocks, scan.rows
    sizes = {blocks[at].asked for at in blocks if rows.purpose.get(at) == ACTIVATIONS}
    unnamed = scan.unaccounted()
    found = [at for at in unnamed if {blocks[at].asked // 2, blocks[at].asked, blocks[at].asked * 2} & sizes]
    total = scan.size_of(found)
    if not total:
        return
    row = wording.paths([phrase("gradients in flight, going by their sizes")])
    row.update(bytes=total, storages=len(found))
    row.update(by_kind={**dict.fromkeys(PURPOSES, 0), ACTIVATIONS: total}, cause=STEP, advice=[])
    row.update(autograd=total, pinned_by_views=0, parts=[])
    holders["holders"] = sorted([*holders["holders"], row], key=lambda each: -each["bytes"])
    holders["named"] += total
    holders["by_kind"][ACTIVATIONS] += total
    for note in holders["notes"]:
        note["bytes"] -= total if note["cause"] == "unknown" else 0
