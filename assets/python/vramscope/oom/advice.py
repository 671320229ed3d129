"""Says what to change, for the cause that `causes` found. Each remedy is offered only on its own figures.

It reads a report and nothing else.
"""

from __future__ import annotations

from typing import Any

from .._runtime.units import size, span
from ..holders.leftovers import OUTPUT, TRACEBACK
from ..holders.purposes import OF_A_MODEL
from ..holders.rows import MODEL, STEP
from .causes import Figures, Report

# Part of the room is always lost between blocks.
_USABLE_PERCENT = 85
_FRACTIONS = {2: "half", 3: "a third of", 4: "a quarter of"}
_FRACTIONS.update({parts: f"1/{parts} of" for parts in (6, 8, 12, 16, 24, 32, 64)})
_THIS_STEP = (STEP, MODEL, "activations", "variable")


def advice_for(report: Report) -> str:
    advice = _for_cause(report)
    has_traceback = report.get("ended_cell") and covers_one_gpu(report)
    if has_traceback and _in_this_step(report) * 10 >= Figures(report).room:
        return f"{advice} First, `vramscope tidy {report['pid']}` frees what this cell's traceback keeps."
    return advice


def _for_cause(report: Report) -> str:
    it, cause = Figures(report), report["cause"]
    if cause == "request":
        pieces = -(-it.requested * 100 // (max(it.room - it.live, it.total // 100) * _USABLE_PERCENT))
        return (
            f"One request for {size(it.requested)} cannot fit in {size(it.total)}, whatever else is freed. Check its "
            f"shape, or do that work in at least {pieces} pieces."
        )
    if cause == "fragmented":
        return _fragmented(report, it)
    own = _own_memory(report, it)
    if cause == "live":
        return own or _unnamed(report, it)
    first = _limit(report, it) if cause == "limit" else _neighbours(report, it)
    if cause == "limit" and not own and it.rise * 4 >= it.live > 0:
        return f"{first} {_rising(report, it)}"
    return f"{first} Otherwise: {own}" if own and it.live >= it.short else first


def _who(neighbour: dict[str, Any]) -> str:
    return f"{neighbour['pid']} ({neighbour['user']})" if neighbour["user"] else str(neighbour["pid"])


def holds(neighbour: dict[str, Any]) -> str:
    return f"{_who(neighbour)} holds {size(neighbour['used'])}"


def held_unseen(count: int) -> str:
    return f"{size(count)} is held by processes that cannot be seen from here"


def hidden(report: Report, it: Figures) -> int:
    """What other processes hold beyond those that the report lists."""
    return max(it.elsewhere - sum(int(each["used"]) for each in report["neighbours"] or ()), 0)


def name_of(row: dict[str, Any]) -> str:
    return str(row["paths"][0])


def _limit(report: Report, it: Figures) -> str:
    needed = max(it.needed, _whole_step(report, it))
    percent = min(-(-needed * 10_000 // (it.total * _USABLE_PERCENT)), 100)
    amount = "more" if size(it.needed) == size(it.room) else f"at least {size(it.needed)}"
    return (
        f"Its memory fraction allows {size(it.room)} and it needs {amount}, while the GPU could give it "
        f"{size(it.unlimited)}. Raise `set_per_process_memory_fraction` to {percent / 100:.2f} or more, or drop it."
    )


def _neighbours(report: Report, it: Figures) -> str:
    neighbours = report["neighbours"] or []
    roomiest = max(neighbours, key=lambda each: each["spare"] or 0, default=None)
    wanted = max(it.short, _whole_step(report, it) - it.room, 1)
    if roomiest and (roomiest["spare"] or 0) >= wanted:
        bound = "" if roomiest.get("spare_exact", True) else "up to "
        return (
            f"{holds(roomiest)}, of which {bound}{size(roomiest['spare'])} is cache that it "
            f"can spare: `vramscope empty-cache {roomiest['pid']}`."
        )
    unseen = hidden(report, it)
    holder = holds(neighbours[0]) if neighbours and neighbours[0]["used"] >= unseen else held_unseen(unseen)
    short = f", and this job was {size(it.short)} short" if report["requested"] else ""
    return f"{holder}{short}. Wait for that memory, or let `vramscope pick` choose another GPU."


def _fragmented(report: Report, it: Figures) -> str:
    pools = report.get("private_pools") or {"graphs": 0, "other": 0}
    if pools["graphs"] * 2 >= it.cached:
        return (
            f"{size(pools['graphs'])} is stuck in the private pools of CUDA graphs. Delete the graphs that are no "
            "longer used, or let them share one pool."
        )
    if (pools["graphs"] + pools["other"]) * 2 >= it.cached:
        return (
            f"{size(pools['graphs'] + pools['other'])} is stuck in private pools, such as a `torch.cuda.MemPool`. "
            "Only allocations into a pool can use its cache, which returns once the pool is deleted."
        )
    if report["backend"] == "pytorch" and not report["expandable"]:
        return (
            f"{size(it.cached)} is stuck between live blocks. Use expandable segments: start the job with "
            "`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
        )
    return (
        f"{size(it.cached)} is stuck between live blocks, in pieces too small for {size(it.requested)}. Allocate what "
        "lives long first, and use fewer distinct sizes."
    )


def _unnamed(report: Report, it: Figures) -> str:
    if it.other is not None and it.other > it.needed:
        return f"{size(it.other)} is outside the allocator, in CUDA's context and other libraries' memory. Free or limit that."
    if it.rise:
        return _rising(report, it)
    return (
        f"With {size(it.live)} live, out of the {size(it.room)} that it could have, there was no room for more. Keep "
        "less at once, or use a larger GPU."
    )


def _rising(report: Report, it: Figures) -> str:
    over = span(report["trend"]["over_ms"])
    return f"Live memory has grown by {size(it.rise)} in {over}, to {size(it.live)}. Something keeps what it allocates."


def _own_memory(report: Report, it: Figures) -> str | None:
    """The remedy for whatever makes up most of the live memory, if that has a name."""
    holders: Any = report.get("holders")
    if not covers_one_gpu(report) or not it.live or (it.other or 0) > it.needed:
        return None
    step, model = _in_this_step(report), sum(holders["by_kind"][kind] for kind in OF_A_MODEL)
    least = max(step, min(model, it.live // 3), it.live // 4)
    if (holders["garbage"] or 0) >= least:
        return f"{size(holders['garbage'])} is garbage in reference cycles. Call `gc.collect()` where you drop it."
    stored = max(holders["holders"], key=_stored, default=None)
    if stored and _stored(stored) >= least:
        verb = "has grown to" if it.rise * 4 >= _stored(stored) else "holds"
        remedy = " ".join(stored["advice"]) or "Delete it once it has been used, or keep it on the CPU."
        name = f"`{name_of(stored)}`" if stored["is_code"] else name_of(stored)
        return f"{name} {verb} {size(_stored(stored))}. {remedy}"
    if step * 5 >= it.live or (step and step + it.requested >= model):
        return _smaller_batch(report, it) or _lighter_model(report, it)
    return _lighter_model(report, it) if model * 2 >= it.live else None


def covers_one_gpu(report: Report) -> bool:
    """Holders are those of the whole process, so their figures are this GPU's only if it has little elsewhere."""
    return bool(report.get("holders")) and report["holders"]["live"] * 4 <= report["memory"]["live"] * 5


def _earlier(row: dict[str, Any]) -> int:
    """A row's activations, unless they are those of the step under way."""
    return 0 if row["cause"] in _THIS_STEP else int(row["by_kind"]["activations"])


def _stored(row: dict[str, Any]) -> int:
    """What a row holds beside the model and the step under way. An earlier cell's leftovers are neither."""
    is_leftover = row["cause"] in (TRACEBACK, OUTPUT)
    return int(row["bytes"] if is_leftover else row["by_kind"]["tensors"] + _earlier(row))


def _in_this_step(report: Report) -> int:
    holders = report["holders"]
    return int(holders["by_kind"]["activations"] - sum(map(_earlier, holders["holders"])))


def _scaling(report: Report) -> int:
    """The live memory that a smaller batch would shrink. In a pass, what has no name is its temporaries."""
    holders = report["holders"]
    return _in_this_step(report) + max(int(holders["live"] - sum(holders["by_kind"].values())), 0)


def _batch_bytes(report: Report, it: Figures) -> int:
    """What a whole step would need that scales with the batch. A pass that stopped half-way needs twice as much."""
    percent = report["activations"]["progress_percent"] or 100
    # A backward pass holds a gradient and its result beside the activations.
    return int((_scaling(report) + it.requested) * 100 // percent + 2 * it.requested)


def _still_to_come(report: Report) -> int:
    """The gradients and Adam's two moments, where this is the first step and they do not exist yet."""
    kinds, trainable = report["holders"]["by_kind"], report["activations"]["trainable"]
    return int(max(trainable - kinds["gradients"], 0) + (0 if kinds["optimizer"] else 2 * trainable))


def _whole_step(report: Report, it: Figures) -> int:
    if not covers_one_gpu(report) or not _in_this_step(report):
        return 0
    return it.live - _scaling(report) + _still_to_come(report) + _batch_bytes(report, it)


def _smaller_batch(report: Report, it: Figures) -> str | None:
    step = _in_this_step(report)
    room = it.room * _USABLE_PERCENT // 100 - max(it.live - _scaling(report), 0) - _still_to_come(report)
    needed = _batch_bytes(report, it)
    words = next((words for parts, words in _FRACTIONS.items() if needed <= room * parts), None)
    if words is None:
        return None
    share, percent = min(step * 100 // it.live, 100), report["activations"]["progress_percent"]
    for_training = " Accumulate gradients to make up for it, or use activation checkpointing."
    alternatives = for_training if report["activations"]["trainable"] else ""
    if report["phase"] == "forward" and percent is None:
        return f"{share}% is activations: try {words} the batch or less, as the pass had not ended.{alternatives}"
    is_part_way = report["phase"] == "forward" and percent < 100
    progress = f", {percent}% of the way through the model" if is_part_way else ""
    return f"{share}% is activations{progress}: about {words} the batch would fit.{alternatives}"


def _lighter_model(report: Report, it: Figures) -> str | None:
    weights, gradients, optimizer = (report["holders"]["by_kind"][kind] for kind in OF_A_MODEL)
    if not weights:
        return None
    if gradients or optimizer or _in_this_step(report):
        return (
            f"Weights take {size(weights)}, and training them adds gradients and optimizer state "
            f"({size(gradients + optimizer)} so far) whatever the batch. Train fewer of them (LoRA), use an optimizer "
            "with less state (SGD, Adafactor, 8-bit Adam), or shard them over several GPUs."
        )
    return (
        f"{min(weights * 100 // it.live, 100)}% is weights. Load them in a smaller type or quantised, or spread them "
        "over several GPUs."
    )
