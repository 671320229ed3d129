"""Writes a `look` as the reply to the holders request. `docs/holders.md` describes the fields."""

from __future__ import annotations

import contextlib
import gc
import sys
from typing import Any, Iterable, Iterator

from ..agent.pacer import Rest
from ..agent.stdlib import time
from . import advice
from .look import Look
from .purposes import OF_A_MODEL, PURPOSES, TENSORS, WORKSPACES
from .rows import Row
from .scan import Scan

# These keep a reply well inside its frame.
MOST_ROWS, _MOST_PATHS, _MOST_PARTS = 60, 24, 12
# One entry for each thread that has turned the collector off only for as long as it looks.
_pausing: list[int] = []


def collector_is_on() -> bool:
    """A job that has turned it off may count on that."""
    return (gc.isenabled() or bool(_pausing)) and gc.get_threshold()[0] > 0


@contextlib.contextmanager
def on_this_thread(seconds: float) -> Iterator[float]:
    """For a look from one of the job's own threads. Yields its deadline."""
    deadline, was_enabled = time.time() + seconds, gc.isenabled()
    # Our own allocations would bring on a collection, which frees the very garbage that is asked about.
    _pausing.extend([1] * was_enabled)
    gc.disable()
    try:
        yield deadline
    finally:
        if was_enabled:
            gc.enable()
            _pausing.pop()


def explain(deadline: float, garbage: bool | None, rest: Rest) -> dict[str, Any]:
    return finished(Scan(lambda look: document(look, look.rows.rows[:MOST_ROWS]), deadline, rest, garbage))


def explain_here(seconds: float, garbage: bool | None = None) -> dict[str, Any]:
    """The same, at once and on the calling thread, whose own variables count too.

    It may be called in the middle of a forward or a backward pass, as from PyTorch's out-of-memory observer.
    `garbage=False` keeps to the usual look, which is the quickest.
    """
    with on_this_thread(seconds) as deadline:
        return explain(deadline, garbage, time.sleep)


def finished(scan: Scan[dict[str, Any]]) -> dict[str, Any]:
    """The `document` that a look gave, with what is known only once the job runs again."""
    found, (ordinary, pooled) = scan.answer, scan.temporaries
    changes = {"temporaries": ordinary + pooled, "unknown": -ordinary, "graph_pool": -pooled}
    notes = [{**note, "bytes": note["bytes"] + changes.get(note["cause"], 0)} for note in found["notes"]]
    return {
        **found,
        "notes": [note for note in notes if note["bytes"] > 0],
        "held_ms": round(scan.held_seconds * 1000),
    }


def document(look: Look, rows: list[Row]) -> dict[str, Any]:
    garbage = look.size_of(look.rows.garbage)
    named = sum(row.bytes for row in look.rows.rows)
    by_kind = _by_kind(look, look.rows.nodes.keys() - look.rows.unexplained)
    by_kind[WORKSPACES] = look.size_of(look.workspaces)
    live = max(look.memory.live, named + garbage)
    holders = []
    with look.cut_short():
        for row in rows:
            holders.append(_row(look, row))
    return {
        "live": live,
        "named": named,
        "by_kind": by_kind,
        "holders": holders,
        "garbage": garbage if look.searched_all and not look.gaps else None,
        "workspaces": by_kind[WORKSPACES],
        "graph_pools": look.memory.graph_pools,
        "notes": _notes(look, live - named),
        "partial": "; ".join(look.gaps) or None,
        "opaque_graphs": look.graphs_are_opaque,
    }


def _by_kind(look: Look, blocks: Iterable[int]) -> dict[str, int]:
    sizes = dict.fromkeys(PURPOSES, 0)
    for block in blocks:
        purpose, size = look.rows.purpose[block], look.memory.sizes[block]
        # A model's figures are compared with its count of parameters, so they leave out the blocks' padding.
        own = look.memory.asked(block) if purpose in OF_A_MODEL else size
        sizes[purpose] += own
        sizes[TENSORS] += size - own
    return sizes


def _row(look: Look, row: Row) -> dict[str, Any]:
    names, parts = look.rows.names(row)
    verdict = advice.judge(look.rows, row, names, look.is_in_backward)
    paths = advice.texts(row, names, verdict.cause)
    return {
        "paths": paths[:_MOST_PATHS],
        "more_paths": max(len(paths) - _MOST_PATHS, 0),
        "bytes": row.bytes,
        "storages": look.rows.memory.count(row.blocks),
        "by_kind": _by_kind(look, row.blocks),
        **verdict._asdict(),
        "parts": [{"path": path, "bytes": size} for path, size in parts.most_common(_MOST_PARTS)],
    }


def _notes(look: Look, unnamed: int) -> list[dict[str, Any]]:
    """What the rows leave out, with a cause wherever there is evidence for one."""
    from_cpp = look.rows.unexplained - look.sent
    others = look.unaccounted()
    streams = len({look.memory.blocks[at].stream for at in look.workspaces})
    notes = [
        (
            "garbage",
            look.size_of(look.rows.garbage),
            advice.GARBAGE if collector_is_on() else advice.GARBAGE_UNCOLLECTED,
        ),
        ("sent", look.size_of(look.sent), advice.SENT),
        ("workspaces", look.size_of(look.workspaces), advice.workspaces(streams)),
        ("cpp", look.size_of(from_cpp), advice.HELD_FROM_CPP),
        ("temporaries", 0, advice.TEMPORARIES),
        (
            "graph_pool",
            look.size_of(at for at in others if look.memory.blocks[at].is_in_graph_pool),
            advice.IN_GRAPH_POOLS,
        ),
    ]
    rest = unnamed - sum(size for _, size, _ in notes)
    words = (
        advice.OPAQUE_GRAPHS
        if look.graphs_are_opaque
        else advice.UNNAMED
        if look.searched_all or look.gaps or not look.could_search_further
        else advice.UNSEARCHED
    )
    is_compilers = "torch._inductor.cudagraph_trees" in sys.modules
    notes += [
        ("unknown", rest, words),
        ("graph_pool_cache", look.memory.graph_pools, advice.graph_pools(is_compilers)),
        ("private_pool_cache", look.memory.private_pools, advice.PRIVATE_POOLS),
    ]
    return [{"cause": cause, "bytes": size, "text": text} for cause, size, text in notes]
