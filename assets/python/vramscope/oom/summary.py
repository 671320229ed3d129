"""Lays a report out in about fifteen lines. They are stored with it, and `vramscope oom` prints the same ones."""

from __future__ import annotations

import re
import textwrap
from typing import Any, Iterator

from .._runtime.units import size, span
from .advice import covers_one_gpu, held_unseen, hidden, holds, name_of
from .causes import Figures, Report

_WRAPPER = textwrap.TextWrapper(100, "  ", "    ", break_long_words=False, break_on_hyphens=False)
_COMMAND, _UNBROKEN = re.compile("`[^`]*`"), "\0"
_MOST_ROWS, _MOST_MODULES, _MOST_OTHERS = 3, 3, 3
_MOST_NAME = 80
# Less than this, unaccounted for, is the driver's own.
_UNSEEN_PROCESS = 256 << 20
_PHASES = {"forward": "a forward pass", "backward": "a backward pass", "optimizer": "the optimizer"}
BECAUSE = {
    "request": "one request is larger than the whole GPU",
    "limit": "it reached its own memory limit",
    "neighbours": "other processes hold much of the GPU",
    "fragmented": "its cache is too fragmented to use",
    "live": "its own live memory left no room",
}
_KINDS = {"optimizer": "optimizer state", "tensors": "other tensors"}


def lines(report: Report) -> list[str]:
    """Names and commands come from the job and from other processes, so nothing in them may steer a terminal."""
    return ["".join(each if each.isprintable() else "?" for each in line) for line in _lines(report)]


def for_standard_error(report: Report, is_saved: bool) -> str:
    headline, *rest = report["text"]
    again = f"`vramscope oom {report['pid']}` prints this again" if is_saved else "This could not be saved"
    wrapped = [f"vramscope: {headline}"]
    for line in (*rest, f"{again}; VRAMSCOPE_OOM_SUMMARY=0 turns it off."):
        # A command stays on one line, to be copied.
        line = _COMMAND.sub(lambda found: found[0].replace(" ", _UNBROKEN), line)
        wrapped += (each.replace(_UNBROKEN, " ") for each in _WRAPPER.wrap(line))
    return "\n" + "\n".join(wrapped) + "\n"


def _lines(report: Report) -> Iterator[str]:
    it, place = Figures(report), report["place"]
    pid = report["pid"] if report.get("rank") is None else f"{report['pid']} (rank {report['rank']})"
    yield f"{pid} ran out of memory on cuda:{report['ordinal']}: {BECAUSE[report['cause']]}."
    where = f" at {place['file']}:{place['line']}" if place else ""
    phase = f", in {_PHASES[report['phase']]}" if report.get("phase") else ""
    yield f"Asked for: {size(it.requested) if report['requested'] else 'an unknown size'}{where}{phase}"
    other = "unknown" if it.other is None else size(it.other)
    yield f"It held: {size(it.live)} live, {size(it.cached)} cached and {other} other"
    if report.get("holders"):
        yield from _holders(report["holders"], report["activations"], covers_one_gpu(report))
    yield f"The GPU: {size(report['memory']['free'])} free of {size(it.total)}; {_others(report, it)}"
    if report["trend"]:
        change = f"rose by {size(it.rise)}" if it.rise else "was not rising"
        yield f"Trend: live memory {change} in the last {span(report['trend']['over_ms'])}"
    yield f"Advice: {report['advice']}"


def _holders(holders: dict[str, Any], activations: dict[str, Any] | None, is_one_gpu: bool) -> Iterator[str]:
    live = holders["live"]
    kinds = {**holders["by_kind"], "unnamed": live - sum(holders["by_kind"].values())}
    large = [(count, kind) for kind, count in kinds.items() if count * 100 >= max(live, 1)]
    if large:
        parts = (f"{size(count)} {_KINDS.get(kind, kind)}" for count, kind in sorted(large, reverse=True))
        is_cut_short = holders["partial"] and kinds["unnamed"] * 20 >= live
        title = "By kind" if is_one_gpu else "By kind, on all its GPUs"
        yield f"{title}: {', '.join(parts)}" + (" (the search was cut short)" if is_cut_short else "")
    modules = [(each["bytes"], each["module"]) for each in activations["modules"]] if activations else []
    rows = [(row["bytes"], name_of(row)) for row in holders["holders"]]
    sections = {"Held by:": rows[:_MOST_ROWS], "Activations were saved by:": modules[:_MOST_MODULES]}
    for title, found in sections.items():
        listed = [f"{size(count):>10}  {name[:_MOST_NAME]}" for count, name in found if count * 50 >= live]
        yield from [title, *listed] if listed else ()


def _others(report: Report, it: Figures) -> str:
    if report["neighbours"] is None:
        return (
            f"{size(it.outside)} is held outside its allocator, by processes that cannot be told apart here"
        )
    named = report["neighbours"][:_MOST_OTHERS]
    parts = list(map(holds, named))
    if len(report["neighbours"]) > _MOST_OTHERS:
        parts.append(f"others hold {size(max(it.elsewhere - sum(each['used'] for each in named), 0))}")
    elif hidden(report, it) >= _UNSEEN_PROCESS:
        parts.append(held_unseen(hidden(report, it)))
    return ", ".join(parts) or "no other process"
