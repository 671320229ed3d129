"""Hands each of the mailbox's requests to `empty_cache` or to `holders`. `service` calls it on the agent's thread."""

from __future__ import annotations

from ..frameworks.adapter import Adapter, RefusedError
from ..holders import growth, report, standstill, tidy
from . import channel, collector, empty_cache
from .channel import EMPTY_CACHE, GROWTH, HOLDERS, KINDS, PLAN_TIDY, PREDICT, TIDY, Request
from .pacer import Rest


class Requests:
    def __init__(self, adapters: list[Adapter]) -> None:
        """The list is the agent's own, which grows as the job takes up more frameworks."""
        self._adapters = adapters
        self._tidy_plan: tidy.Plan | None = None

    def serve_on(self, ident: int) -> None:
        """Names the agent's thread, which no look at the holders need wait for."""
        standstill.harmless_threads.add(ident)

    def answer(self, request: Request, rest: Rest) -> dict[str, object]:
        if request.ask == PREDICT:
            return empty_cache.predict(self._adapters)
        if request.ask == EMPTY_CACHE:
            return empty_cache.empty(self._adapters, request.deadline, rest)
        if request.ask in (HOLDERS, KINDS):
            garbage = False if request.ask == KINDS else bool(request.flags & channel.WITH_GARBAGE) or None
            with collector.without_full():
                return report.explain(request.deadline, garbage, rest)
        if request.ask == GROWTH:
            seconds = (request.flags >> channel.CENTISECONDS_SHIFT) / 100
            return growth.explain(request.deadline, seconds, bool(request.flags & channel.WITH_LINES), rest)
        if request.ask in (PLAN_TIDY, TIDY):
            return self._tidy(request, rest)
        raise RefusedError("the job's agent is older than this request; restart the job to update it")

    def _tidy(self, request: Request, rest: Rest) -> dict[str, object]:
        # What is dropped is what was listed, even if more cells have run while the question stood.
        plan = self._tidy_plan if request.ask == TIDY else None
        if plan is None:
            with collector.without_full():
                plan = tidy.plan(request.deadline, rest)
        self._tidy_plan = None if request.ask == TIDY else plan
        reply = plan.reply(empty_cache.predict(self._adapters)["predicted"])
        if request.ask == TIDY:
            tidy.drop_from_agent(plan, request.deadline, rest)
            try:
                reply["returned"] = empty_cache.empty(self._adapters, request.deadline, rest)["returned"]
            except RefusedError as refusal:
                # What was dropped must still be told.
                reply["not_emptied"] = str(refusal)
        return reply
