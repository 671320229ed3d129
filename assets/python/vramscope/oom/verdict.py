"""Judges a report: what the whole step needs, the cause, and the remedies. It reads the report and nothing else."""

from __future__ import annotations

from typing import Any

from ..profile import estimate, plans
from ..profile import step as part
from ..profile.plans import Plan
from ..profile.remedies import Rank, Remedies, sentence
from ..profile.step import Step
from . import causes, relief
from .figures import Figures, Report

# A step that needs this many times the usual peak is unlike the others.
_UNLIKE = 1.25
_BUFFERS = ("empty", "empty_like", "new_empty")


def judge(report: Report) -> dict[str, Any]:
    """The fields that complete it."""
    it, facts = Figures(report), report.get("step")
    step = _whole_step(report, it)
    changes = list(relief.changes(report, it))
    if facts:
        own = Remedies(facts, step, lambda: _whole_step(report, it, has_graph=False), it.rise)
        # What is wrong with the job's surroundings comes before what could be better in the job.
        last = [each for each in changes if each.id == "expandable" and not it.is_much(it.cached)]
        changes = [*(each for each in changes if each not in last), *own.changes(), *last]
    is_leak = any(each.rank is Rank.REQUIRED and each.id != "no_grad" for each in changes)
    # With no name for what grows, more room only puts the error off.
    is_unnamed_leak = (
        not is_leak
        and it.rise * 4 >= it.live > 0
        and not (facts and facts["phase"] in ("loading", "building"))
    )
    is_unnamed_leak &= not facts or facts["unnamed"] + facts["live"].get(part.OTHER, 0) >= it.rise / 2
    is_bounded = not is_unnamed_leak and (not facts or estimate.is_bounded(facts))
    chosen = plans.choose(step, changes) if is_bounded else []
    # Only a model says what comes after the request.
    needs = step.peak() if facts and facts["model"] else it.live + it.wanted
    found: dict[str, Any] = {"cause": causes.cause_of(report, it, needs, is_leak or is_unnamed_leak)}
    first = chosen[0].values if chosen else {}
    found["culprit"] = causes.culprit_of({**report, **found}, it, step, first)._asdict()
    found["remedies"] = [_remedy(plan, report) for plan in chosen]
    found["advice"] = found["remedies"][0]["text"] if chosen else _nothing_fits(found, is_unnamed_leak)
    found["batch"] = _batch(facts, step, changes) if is_bounded else None
    usual = report.get("usual_peak")
    found["needs"] = {
        "bytes": needs,
        "is_whole_step": bool(is_bounded and facts and len(step.moments) > 1),
        "is_growing": is_leak or is_unnamed_leak,
        "room": it.room,
        "with_batch": int(part.scaling_in(step.at_peak())) if facts and facts["batch"] else None,
        "is_unlike_earlier": bool(
            usual and not is_leak and facts and facts["batch"] and needs > _UNLIKE * usual
        ),
    }
    return found


def _whole_step(report: Report, it: Figures, has_graph: bool = True) -> Step:
    facts = report.get("step")
    room = Step(
        {},
        it.unlimited,
        report["memory"]["limit"] or float("inf"),
        is_expandable=bool(report.get("expandable")),
    )
    is_planned = relief.framework_of(report["backend"]).is_planned
    # Where the cache need not be stuck, only as much of it is as explains the error.
    stuck = min(it.cached, max(it.room - it.live - it.wanted + 1, 0)) if is_planned else it.cached
    if not facts:
        now = {part.OTHER: it.live, part.WORKING: it.wanted}
        return room._replace(moments={part.NOW: now}, stuck=stuck)
    # A request of unknown size is for the driver's own needs, which no change to the step shrinks.
    live = {**facts["live"], part.OTHER: facts["live"].get(part.OTHER, 0) + it.wanted - it.requested}
    # A buffer is filled where it is, while a result is as a rule the input of another as large.
    is_buffer = (facts.get("operation") or {}).get("name") in _BUFFERS
    has_twin = bool(facts["batch"]) and not (is_planned or is_buffer or facts["is_reduced_next"])
    step = estimate.whole_step({**facts, "live": live}, it.requested, has_twin, room, has_graph)
    passing = part.scaling_in(live) + it.requested
    # Blocks that come and go leave the holes, where they are most of what is live.
    if facts["model"] and passing * 4 >= it.live and not report.get("outside_allocator"):
        return step._replace(stuck_share=stuck / max(passing, 1))
    return step._replace(stuck=stuck)


def _remedy(plan: Plan, report: Report) -> dict[str, Any]:
    values, clause, facts = plan.values, plan.clause, report.get("step") or {}
    if "batch" in values and estimate.trains(facts) and facts["model"]:
        clause += _accumulation(plan, facts)
    in_traceback = sum(facts["live"].get(name, 0) for name in (*part.WITH_BATCH, part.LOADED)) if facts else 0
    if report.get("ended_cell") and in_traceback * 10 >= plan.step.room and "tidy" not in values:
        clause = f"run `{facts['tidy']}` to free what this cell's traceback keeps, and then {clause}"
        values = {"tidy": [], **values}
    return {"id": "+".join(values), "text": sentence(clause), "needs": plan.step.peak(), "changes": values}


def _accumulation(plan: Plan, facts: dict[str, Any]) -> str:
    """How to keep the effective batch, if the gradients that this keeps alive fit too."""
    steps, setting = facts["accumulation"]["steps"], facts["accumulation"]["setting"]
    if not steps or not facts["optimizers"] or not plans.accumulating(plan, facts["model"]["trainable"]):
        return ""
    count = max(round(steps * facts["batch"]["size"] / plan.values["batch"]), steps)
    if count == steps:
        return ""
    how = f"`{setting}={count}`" if setting else f"accumulating {count}"
    return f"; {how} gives an effective {count * plan.values['batch']}"


def _batch(facts: Any, step: Step, changes: list[Any]) -> dict[str, Any] | None:
    """`fits` is 0 if not even one example would."""
    if not facts or not facts["batch"]:
        return None
    alone = plans.choose(step, [each for each in changes if each.id == "batch"])
    is_at_fault = any(each.rank is Rank.REQUIRED for each in changes)
    return {**facts["batch"], "fits": None if is_at_fault else alone[0].values["batch"] if alone else 0}


def _nothing_fits(found: dict[str, Any], is_unnamed_leak: bool) -> str:
    if is_unnamed_leak:
        return "Something keeps what it allocates, so more room would only put the error off."
    if found["cause"] == "fragmented":
        return "Nothing is known to fit. Allocate what lives long first, and use fewer distinct sizes."
    return "Nothing is known to fit. Keep less at once, or use a larger GPU or several."
