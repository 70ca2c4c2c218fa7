"""The resource that gets the work done soonest: backlog, transfer and run time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from dselect.core.graph import Graph
from dselect.core.selection import Outcome, Request
from dselect.policies.learning import LearningPolicy

if TYPE_CHECKING:
    from dselect.timing.decision import Decision
    from dselect.timing.forecast import Forecast


class EarliestFinishPolicy(LearningPolicy):
    """Keeps every resource busy with what suits it, so that all of them finish together.

    Enqueued tasks are planned together and placed late. `submit` shows one task at a time, so the policy
    refuses while it cannot place well, which paces a burst. A task that has not started may still move.
    """

    def initialize_impl(self) -> None:
        from dselect.policies.planning.mover import Mover
        from dselect.policies.planning.pacer import Pacer
        from dselect.policies.planning.planner import Planner
        from dselect.policies.planning.schedule import Schedule

        super().initialize_impl()
        self._schedule = schedule = Schedule(self.candidates, self.now)
        self._pacer = Pacer(self.candidates, schedule, self._explorer)
        self._planner = Planner(self.candidates, self._model, schedule, self._explorer)
        self._mover = Mover(self.candidates, schedule)

    def plan_impl(self, graph: Graph) -> Iterator[Request]:
        if not self._planner.take_changes(graph):
            return
        if self._schedule.queueing:  # Those that are placed came first.
            yield from self._mover.offers(graph)
        if graph and (firsts := list(islice(graph.ready(), 2))):
            if self._standing.running is not None or len(firsts) > 1:
                self._end_standing_choice()
            yield from self._planner.plan(graph, firsts)

    def _choose(self, decision: Decision, request: Request) -> Forecast | None:
        on_offer = self._forecast_offer(decision, request)
        if request.candidate is not None:
            return self._mover.choose(decision, request, on_offer)
        if request.is_enqueued and self._planner.is_deciding(decision, request):
            return self._planner.choose(decision, request, on_offer)
        return self._pacer.choose(decision, request, on_offer)

    def _add_waits(self, forecasts: list[Forecast], request: Request) -> None:
        self._schedule.add_waits(forecasts, request.priority)

    def _begin(self, request: Request, decision: Decision, forecast: Forecast) -> None:
        super()._begin(request, decision, forecast)
        booking = self._schedule.begin(request, decision, forecast)
        if request.is_enqueued:
            self._planner.note_placed(booking)
        if decision.planned_seconds is None:
            self._pacer.note_placed(decision, booking)

    def _end(self, decision: Decision, forecast: Forecast, report: Outcome) -> bool:
        has_changed = super()._end(decision, forecast, report)
        has_slowed = self._schedule.end(report, decision.took_seconds, has_changed)
        self._planner.note_end(report.request, decision, forecast, has_changed)
        self._mover.note_end(
            report.candidate, is_troubled=has_slowed or (has_changed and report.error is not None)
        )
        if has_changed and report.candidate.in_flight:
            self._pacer.note_change()
        return has_changed
