"""Takes a look at the holders for a report, on the agent's thread, while `handoff` holds the one that failed."""

from __future__ import annotations

from types import FrameType
from typing import Any

from .. import log
from ..agent import collector
from ..agent.stdlib import time
from ..holders import leftovers, report, standstill
from ..holders.look import Look
from ..holders.purposes import ACTIVATIONS, PURPOSES
from ..holders.rows import STEP
from ..holders.scan import Scan
from . import activations, stacks

_MOST_ROWS = 12


def inspect(thread: int, frames: list[FrameType], seconds: float, is_late: bool) -> dict[str, Any]:
    """The report's `holders` and `activations`, or nothing if the job cannot be looked at now.

    A look `is_late` once the error has been raised. It may then search further, and take longer.
    """

    def read(look: Look) -> dict[str, Any]:
        holders = report.document(look, look.rows.rows[:_MOST_ROWS])
        for row in holders["holders"] if is_late else ():
            # This error's own traceback stands for the functions that were running.
            is_caught = row["cause"] == "exception" and row["by_kind"][ACTIVATIONS] * 2 > row["bytes"]
            if row["cause"] == leftovers.TRACEBACK or is_caught:
                row.update(cause=STEP, advice=[])
        running = frames if is_late else frames + stacks.frames_of_caller(thread)
        if not is_late and stacks.phase(running) == "backward":
            _add_gradients_in_flight(look, holders)
        return {**holders, "activations": activations.describe(look, running)}

    # The report is worth having without them.
    with log.Attempt("name the holders for an out-of-memory report"), standstill.held(thread):
        scan = Scan(read, time.time() + seconds, collector.sleep, garbage=None if is_late else False)
        holders = report.finished(scan)
        return {"activations": holders.pop("activations"), "holders": holders}
    return {}


def _add_gradients_in_flight(look: Look, holders: dict[str, Any]) -> None:
    """Only autograd's engine holds the gradients that it is passing back, so no name reaches them.

    Each has the shape of an activation, in the same type or one of half or twice its width.
    """
    blocks, rows = look.memory.blocks, look.rows
    sizes = {
        blocks[at].asked for at, purpose in rows.purpose.items() if purpose == ACTIVATIONS and at in blocks
    }
    unnamed = look.unaccounted()
    found = [at for at in unnamed if {blocks[at].asked // 2, blocks[at].asked, blocks[at].asked * 2} & sizes]
    total = look.size_of(found)
    if not total:
        return
    row = {
        "paths": ["gradients in flight, going by their sizes"],
        "more_paths": 0,
        "bytes": total,
        "storages": len(found),
    }
    row.update(by_kind={**dict.fromkeys(PURPOSES, 0), ACTIVATIONS: total}, cause=STEP, advice=[])
    row.update(autograd=total, pinned_by_views=0, parts=[])
    holders["holders"] = sorted([*holders["holders"], row], key=lambda each: -each["bytes"])
    holders["named"] += total
    holders["by_kind"][ACTIVATIONS] += total
    holders["notes"] = [
        {**note, "bytes": note["bytes"] - total} if note["cause"] == "unknown" else note
        for note in holders["notes"]
    ]
