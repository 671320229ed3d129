"""The changes that give a step more room, or split its one large request. `profile.remedies` has those that shrink it.

`src/monitor/model/oom/explain.rs` has `pieces` and those of `_elsewhere` too, for jobs with no Python.
"""

from __future__ import annotations

from typing import Iterator

from .._runtime.units import size
from ..frameworks import registry
from ..frameworks.base import Framework
from ..profile import step as part
from ..profile.estimate import is_expected
from ..profile.remedies import Change, Rank, simple
from ..profile.step import Step
from .figures import Figures, Report, holds

# A piece is as a rule the input of another operation as large, while a variable still has the piece before.
_MOST_PIECES, _PIECES_AT_ONCE = 1 << 20, 3
# A new limit leaves this much to spare.
_LIMIT_SHARE = 0.95


def framework_of(backend: str) -> Framework:
    return next(each for each in registry.ALL.values() if backend in each.backends)


def changes(report: Report, it: Figures) -> Iterator[Change]:
    for unit in (_pools, _workers, _neighbours, _private_pools, _expandable, _elsewhere, _limit, _pieces):
        yield from unit(report, it)


def _with_more(id: str, more: int, words: str, value: object = True) -> Change:
    return simple(
        id, Rank.SAME_RESULT, lambda step: step._replace(available=step.available + more), words, value
    )


def _pools(report: Report, it: Figures) -> Iterator[Change]:
    for pool in it.spare_pools:
        framework = framework_of(pool["backend"])
        words = f"{framework.shrink_advice}, so that {framework.title} leaves the {size(pool['cached'])} that it does not use"
        is_own = pool["backend"] == report["backend"]
        if is_own:
            yield simple("shrink_pool", Rank.SAME_RESULT, _unstuck, words, pool["backend"])
        else:
            yield _with_more("shrink_pool", pool["cached"], words, pool["backend"])


def _unstuck(step: Step) -> Step:
    return step._replace(stuck=0, stuck_share=0)


def _workers(report: Report, it: Figures) -> Iterator[Change]:
    if it.has_large_children:
        words = "keep CUDA out of its child processes, and move their results to the GPU in this one"
        yield _with_more("cpu_workers", report["children"]["used"], words)


def _neighbours(report: Report, it: Figures) -> Iterator[Change]:
    for each in report["neighbours"] or ():
        if it.is_much(min(each["spare"] or 0, it.elsewhere)):
            bound = "" if each.get("spare_exact", True) else "up to "
            command = f"`vramscope empty-cache {each['pid']}`"
            if each.get("is_attached") is False:
                command = f"`vramscope attach {each['pid']}` and then {command}"
            words = f"run {command}: {holds(each)}, of which {bound}{size(each['spare'])} is cache that it can spare"
            yield _with_more("empty_neighbour", each["spare"], words, each["pid"])


def _elsewhere(report: Report, it: Figures) -> Iterator[Change]:
    others = it.movable - (report.get("children") or {"used": 0})["used"]
    if it.is_much(it.unreclaimed):
        words = "drop the page cache first, with `sudo sysctl vm.drop_caches=1`"
        yield _with_more("drop_page_cache", it.unreclaimed, words)
    elif it.is_much(others) and it.is_unified:
        words = (
            f"free system memory, of which other programs and this one's CPU data take about {size(others)}"
        )
        yield _with_more("free_system", others, words)
    elif it.is_much(others):
        yield _with_more(
            "other_gpu",
            others,
            "wait for the memory that others hold, or let `vramscope pick` choose another GPU",
        )


def _private_pools(report: Report, it: Figures) -> Iterator[Change]:
    pools = report.get("private_pools") or {"graphs": 0, "other": 0}
    if it.is_much(it.cached) and pools["graphs"] * 2 >= it.cached:
        words = "delete the CUDA graphs that are no longer used, or let them share one pool"
        yield simple("delete_graphs", Rank.SAME_RESULT, _unstuck, words)
    elif it.is_much(it.cached) and sum(pools.values()) * 2 >= it.cached:
        words = (
            "delete the `torch.cuda.MemPool` that holds it, as only allocations into a pool can use its cache"
        )
        yield simple("delete_pool", Rank.SAME_RESULT, _unstuck, words)


def _expandable(report: Report, it: Figures) -> Iterator[Change]:
    in_pools = sum((report.get("private_pools") or {}).values())
    is_native = report["backend"] == "pytorch" and not report.get("outside_allocator")
    if is_native and not report["expandable"] and in_pools * 2 < max(it.cached, 1):
        words = "start the job with `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`"
        yield simple(
            "expandable", Rank.SAME_RESULT, lambda step: _unstuck(step)._replace(is_expandable=True), words
        )


def _limit(report: Report, it: Figures) -> Iterator[Change]:
    facts = report.get("step") or {}
    if it.unlimited > it.room and facts.get("phase") != "checkpoint":
        # With no model to say what comes next, there is room for two more such requests.
        spare = 0 if facts and is_expected(facts, it.requested) else 2 * it.requested
        spare += (
            facts["model"]["weights"] // 2
            if facts.get("phase") in ("loading", "building") and facts["model"]
            else 0
        )
        spare = min(spare, (it.unlimited - it.live - it.requested) // 2)
        setting, least = framework_of(report["backend"]).limit_advice, it.room * 100 // it.total + 1
        yield Change(
            "limit",
            Rank.LIMIT,
            lambda step, fraction: step._replace(limit=fraction * it.total * _LIMIT_SHARE - max(spare, 0)),
            lambda fraction: (
                f"raise its limit with {setting.format(fraction=fraction, bytes=int(fraction * it.total))}"
            ),
            [percent / 100 for percent in range(least, max(it.unlimited * 100 // it.total, least) + 1)],
        )


def _pieces(report: Report, it: Figures) -> Iterator[Change]:
    facts = report.get("step")
    is_own_work = (
        facts["phase"] in (None, "forward", "backward") and not is_expected(facts, it.requested)
        if facts
        else not report.get("phase")
    )
    if it.requested * 4 >= it.room and is_own_work:
        yield Change(
            "pieces",
            Rank.REWRITE,
            lambda step, count: step.scaled(_PIECES_AT_ONCE / count, part.WORKING),
            lambda count: f"check the shape of that result, or compute it in {count} pieces",
            range(2, _MOST_PIECES),
        )
