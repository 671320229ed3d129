"""Drops the `leftovers` and the garbage that hold GPU memory, and nothing that a variable of the user's holds.

Dropping runs finalisers, so it is done on the job's main thread. Only if that is asleep outside an event
loop is it done here, during a standstill. The caller empties the cache afterwards.
"""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any, NamedTuple

from ..agent import main_thread
from ..agent.pacer import Pacer, Rest
from ..agent.stdlib import gc, time
from ..frameworks import captures, torch_segments
from ..frameworks.adapter import RefusedError
from . import frames, leftovers, report
from .kinds import Kind
from .look import Look
from .standstill import Standstill

GARBAGE = "garbage"
_MAIN_THREAD_SECONDS = 0.5


class Plan(NamedTuple):
    # The live bytes that each thing holds, the largest first. What two share counts for one.
    sizes: dict[str, int]
    # How much more an emptying of the cache would return once they are gone.
    releasable: int

    def reply(self, releasable_now: Any) -> dict[str, Any]:
        items = [{"name": name, "bytes": size} for name, size in self.sizes.items()]
        return {"predicted": releasable_now + self.releasable, "items": items}


def plan(deadline: float, rest: Rest) -> Plan:
    with report.turn(deadline):
        look = Look(deadline, rest)
    sizes: Counter[str] = Counter()
    for block, names in look.rows.droppable.items():
        for place, name in enumerate(names or [GARBAGE]):
            sizes[name] += 0 if place else look.memory.sizes[block]
    return Plan(dict(sizes.most_common()), _releasable(look))


def _releasable(look: Look) -> int:
    doomed = look.rows.droppable
    # Where there is no list of blocks, all of it is the best figure that there is.
    more = look.size_of(block for block in doomed if block not in look.memory.blocks)
    for segment in look.memory.segments or ():
        address, blocks = segment["address"], []
        for block in segment["blocks"]:
            blocks.append({**block, "state": "inactive"} if address in doomed else block)
            address += block["size"]
        live = sum(block["size"] for block in blocks if block["state"] == "active_allocated")
        after = {**segment, "blocks": blocks, "allocated_size": live}
        more += torch_segments.releasable(after, ()) - torch_segments.releasable(segment, ())
    return more


def drop(chosen: Plan, collects: bool = True) -> None:
    if captures.in_progress:
        raise RefusedError("it is capturing a CUDA graph, which a free could break; try again later")
    found = [each for each in leftovers.find() if each.name in chosen.sizes]
    while found:
        found.pop().drop()
    if collects:
        gc.collect()


def drop_from_agent(chosen: Plan, deadline: float, rest: Rest) -> None:
    def waking(seconds: float) -> None:
        _wake_event_loops()
        rest(seconds * 10)

    try:
        main_thread.run(lambda: drop(chosen), _MAIN_THREAD_SECONDS, waking)
    except main_thread.NotServedError:
        with report.turn(deadline), Standstill(Pacer(time.monotonic() + deadline - time.time(), rest)):
            # Tk aborts the process if another thread than its own frees one of its objects.
            drop(chosen, collects="_tkinter" not in sys.modules)


def _wake_event_loops() -> None:
    """An idle notebook's main thread waits in asyncio, and runs no bytecode until something happens there."""
    events: Any = sys.modules.get("asyncio.selector_events")
    for top in frames.of_other_threads().values() if events else ():
        for frame in frames.outwards(top):
            loop = dict(frames.variables(frame)).get("self") if frame.f_code.co_name == "_run_once" else None
            if loop is not None and id(events.BaseSelectorEventLoop) in Kind(type(loop), {}).bases:
                events.BaseSelectorEventLoop._write_to_self(loop)
