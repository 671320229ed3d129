"""Lays a report out in about fifteen lines. They are stored with it, and `vramscope oom` prints the same ones."""

from __future__ import annotations

import re
import textwrap
from typing import Any, Iterator

from .._runtime.units import size, span
from .figures import Figures, Report, covers_one_gpu, held_unseen, holds

_WRAPPER = textwrap.TextWrapper(100, "  ", "    ", break_long_words=False, break_on_hyphens=False)
_COMMAND, _UNBROKEN = re.compile("`[^`]*`"), "\0"
_MOST_ROWS, _MOST_OTHERS = 3, 3
_MOST_NAME = 80
# Less than this, unaccounted for, is the driver's own.
_UNSEEN_PROCESS = 256 << 20
_PHASES = {"forward": "a forward pass", "backward": "a backward pass", "optimizer": "the optimizer"}
_PHASES.update(loading="loading a model", building="building a model", checkpoint="`torch.load`")
_KINDS = {"optimizer": "optimizer state", "tensors": "other tensors"}


def lines(report: Report) -> list[str]:
    return _printable(_lines(report))


def details(report: Report) -> list[str]:
    """What `vramscope oom` prints after them."""
    return _printable(_details(report))


def _printable(texts: Iterator[str]) -> list[str]:
    """Names and commands come from the job and from other processes, so nothing in them may steer a terminal."""
    return ["".join(each if each.isprintable() else "?" for each in line) for line in texts]


def for_standard_error(report: Report, is_saved: bool) -> str:
    headline, *rest = report["text"]
    again = f"`vramscope oom {report['pid']}` has more" if is_saved else "This could not be saved"
    wrapped: list[str] = []
    for line in (f"vramscope: {headline}", *rest, f"{again}; VRAMSCOPE_OOM_SUMMARY=0 turns this off."):
        # A command stays on one line, to be copied.
        line = _COMMAND.sub(lambda found: found[0].replace(" ", _UNBROKEN), line)
        wrapped += (each.replace(_UNBROKEN, " ") for each in _WRAPPER.wrap(line))
    return "\n" + "\n".join(wrapped).lstrip() + "\n"


def _lines(report: Report) -> Iterator[str]:
    it, facts = Figures(report), report.get("step")
    pid = report["pid"] if report.get("rank") is None else f"{report['pid']} (rank {report['rank']})"
    yield f"{pid} ran out of memory on cuda:{report['ordinal']}: {report['culprit']['text']}."
    for place, remedy in enumerate(report["remedies"]):
        yield f"{'Or' if place else 'Advice'}: {remedy['text']} Needs {size(remedy['needs'])}."
    if not report["remedies"]:
        yield f"Advice: {report['advice']}"
    yield _needs(report, it)
    yield _request(report, it)
    other = "unknown" if it.other is None else size(it.other)
    siblings = f", beside {size(it.in_siblings)} in other pools" if it.in_siblings else ""
    split = f"{size(it.live)} live, {size(it.cached)} cached"
    split = f"{size(it.live + it.cached)} in its pool" if it.freed_since else split
    yield f"It held: {split} and {other} other{siblings}"
    if report.get("holders"):
        yield from _kinds(report["holders"], covers_one_gpu(report["holders"], it.live))
    for title, each in zip(("Largest", "Then"), facts["largest"] if facts else ()):
        if each["bytes"] * 50 >= it.live:
            yield f"{title}: {size(each['bytes'])} in {_clipped(_tensor(each))}"
    yield f"{_what_is_left(report['memory'], it)}; {_others(report, it)}"
    if report.get("sharing"):
        yield f"Sharing: {report['sharing']}"
    yield from _would_share(report, it)
    if it.rise:
        yield f"Trend: live memory rose by {size(it.rise)} in the last {span(report['trend']['over_ms'])}"


def _would_share(report: Report, it: Figures) -> Iterator[str]:
    """Only the same user's neighbours show their cache. They would lend all that is releasable, spare or not."""
    lenders = [each for each in report["neighbours"] or () if each.get("releasable")]
    lendable = min(sum(each["releasable"] for each in lenders), it.elsewhere)
    is_enough = report["needs"]["bytes"] <= it.unlimited + lendable and not report["needs"]["is_growing"]
    if report["cause"] == "neighbours" and report.get("sharing") is None and lenders and is_enough:
        pids = ", ".join(str(each["pid"]) for each in lenders)
        yield f"Next time: with `vramscope run --share` for this job and {pids}, it could borrow up to {size(lendable)} of cache"


def _needs(report: Report, it: Figures) -> str:
    needs, batch = report["needs"], report["batch"]
    amount = (
        f"The step needs about {size(needs['bytes'])}"
        if needs["is_whole_step"]
        else f"It needs at least {size(needs['bytes'])}"
    )
    amount = "It needs ever more" if needs["is_growing"] else amount
    room = "its limit is" if needs["room"] == report["memory"]["limit"] else "has room for"
    cached = it.cached
    stuck = (
        f", less {size(cached)} that its cache holds" if cached and needs["bytes"] <= needs["room"] else ""
    )
    line = f"{amount}, and {room} {size(needs['room'])}{stuck}."
    if batch and needs["is_whole_step"] and not needs["is_growing"]:
        line += f" {size(needs['with_batch'])} scales with its batch, {batch['shape']}."
        line += " No smaller batch is enough." if batch["fits"] == 0 and batch["size"] > 2 else ""
    if needs["is_unlike_earlier"]:
        line += f" Earlier steps peaked at {size(report['usual_peak'])}, so this one is unlike them."
    return line


def _request(report: Report, it: Figures) -> str:
    place, operation = report["place"], (report.get("step") or {}).get("operation") or {}
    purpose = f" for `{operation['name']}`" if operation.get("name") else ""
    where = f" at {place['file']}:{place['line']}" if place else ""
    phase = f", in {_PHASES[report['phase']]}" if report.get("phase") else ""
    return f"Asked for: {size(it.requested) if it.requested else 'an unknown size'}{purpose}{where}{phase}"


def _kinds(holders: dict[str, Any], is_one_gpu: bool) -> Iterator[str]:
    live = holders["live"]
    kinds = {**holders["by_kind"], "unnamed": live - sum(holders["by_kind"].values())}
    large = [(count, kind) for kind, count in kinds.items() if count * 100 >= max(live, 1)]
    if large:
        parts = (f"{size(count)} {_KINDS.get(kind, kind)}" for count, kind in sorted(large, reverse=True))
        is_cut_short = holders["partial"] and kinds["unnamed"] * 20 >= live
        title = "By kind" if is_one_gpu else "By kind, in the whole process"
        yield f"{title}: {', '.join(parts)}" + (" (the search was cut short)" if is_cut_short else "")


def _tensor(tensor: dict[str, Any]) -> str:
    count = f"{tensor['count']} of " if tensor["count"] > 1 else ""
    return f"{count}{tensor['shape']} {tensor['dtype']}, {tensor['name']}"


def _clipped(name: str) -> str:
    return name if len(name) <= _MOST_NAME else f"{name[: _MOST_NAME - 1]}…"


def _listed(title: str, rows: list[tuple[int, str]], live: int) -> list[str]:
    listed = [
        f"{size(count):>10}  {_clipped(name)}" for count, name in rows[:_MOST_ROWS] if count * 50 >= live
    ]
    return [title, *listed] if listed else []


def _details(report: Report) -> Iterator[str]:
    holders, activations, facts = report.get("holders"), report.get("activations"), report.get("step")
    if holders:
        yield from _listed(
            "Held by:", [(row["bytes"], row["paths"][0]) for row in holders["holders"]], holders["live"]
        )
        modules = [(each["bytes"], each["module"]) for each in activations["modules"]] if activations else []
        yield from _listed("Activations were saved by:", modules, holders["live"])
    model = facts and facts["model"]
    if model:
        mode = (
            "train" if not model["modules_evaluating"] else "mixed" if model["modules_training"] else "eval"
        )
        checkpointing = {"on": "in effect", "idle": "enabled but not in effect", "off": "off"}[
            model["checkpointing"]
        ]
        yield (
            f"Model: {model['class']}, {size(model['weights'])} of {model['dtype']}, {size(model['trainable'])} "
            f"trainable, in {mode} mode; checkpointing is {checkpointing}"
        )
    for each in facts["optimizers"] if facts else ():
        options = ", ".join(f"{name}={value}" for name, value in each["options"].items())
        yield f"Optimizer: {each['class']}({options}), whose state takes {size(each['state'])}"


def _what_is_left(memory: dict[str, Any], it: Figures) -> str:
    if not it.is_unified:
        return f"The GPU: {size(memory['free'])} free of {size(it.total)}"
    cache = f", counting {size(memory['page_cache'])} of page cache" if memory["page_cache"] else ""
    return f"System memory, which the GPU shares: {size(memory['free'])} available of {size(it.total)}{cache}"


def _others(report: Report, it: Figures) -> str:
    in_system = f"{size(it.system)} is in other use, this job's CPU data included"
    if report["neighbours"] is None:
        if it.is_unified:
            return in_system
        return (
            f"{size(it.outside)} is held outside its allocator, by processes that cannot be told apart here"
        )
    named = report["neighbours"][:_MOST_OTHERS]
    parts = list(map(holds, named))
    if len(report["neighbours"]) > _MOST_OTHERS:
        parts.append(f"others hold {size(max(it.elsewhere - sum(each['used'] for each in named), 0))}")
    elif it.hidden >= _UNSEEN_PROCESS:
        parts.append(held_unseen(it.hidden))
    if it.is_unified:
        parts.append(in_system)
    return ", ".join(parts) or "no other process"
