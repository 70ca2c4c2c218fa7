"""Places enqueued tasks as late as it can, so that each choice is made with all that is known by then."""

import math
from collections.abc import Hashable, Iterator, Sequence

from dselect.core.graph import Graph
from dselect.core.selection import WAITING, Candidate, Request
from dselect.policies.planning.backlog import Booking
from dselect.policies.planning.costs import Costs
from dselect.policies.planning.estimates import Estimator
from dselect.policies.planning.layout import CHOICE, MOST_LAID_OUT, SOONEST, Choice, Layout
from dselect.policies.planning.pending import Pending
from dselect.policies.planning.schedule import BLIND_WAIT_SECONDS, Schedule
from dselect.policies.planning.timeline import Timeline
from dselect.policies.planning.trials import Trials, is_overdue
from dselect.policies.planning.window import Window
from dselect.timing.decision import Decision
from dselect.timing.exploration import Explorer
from dselect.timing.forecast import Forecast
from dselect.timing.model import MAX_TASKS, Model


class Planner:
    def __init__(
        self, candidates: Sequence[Candidate], model: Model, schedule: Schedule, explorer: Explorer
    ) -> None:
        self._candidates, self._model, self._schedule = candidates, model, schedule
        self._trials = Trials(explorer)
        self._estimator = Estimator(model)
        self._pending = Pending(model, self._estimator, candidates)
        self._tails: dict[Request, float] = {}  # The path that follows each planned task in flight.
        self._graph_tasks: set[Hashable] = set()  # Those that have had an input or a dependent.
        self._newest = 0  # The `order` of the latest arrival.
        self._is_growing = False  # Whether any has arrived since the plan before.
        self._graph: Graph | None = None  # While a task is on offer.
        self._choice: Choice | None = None  # For that task, unless it is the only one to decide on.

    def take_changes(self, graph: Graph) -> bool:
        """False if tasks have only arrived, and no plan could be any different for it."""
        self._is_growing = is_news = False
        for request in graph.changes():
            if request.has_ended:
                self._pending.remove(request)
            elif request.waited_for and len(request.eligible) < len(self._candidates) and request.is_ready:
                self._pending.piles.add(request)
            if request.order > self._newest:
                self._newest, self._is_growing = request.order, True
                self._pending.add(request, graph)
                is_news = is_news or (request.state is not WAITING and self._is_news(request, graph))
            else:
                is_news = True
        return is_news or not self._is_growing

    def plan(self, graph: Graph, firsts: Sequence[Request]) -> Iterator[Request]:
        """The tasks to place now. `firsts` are the first two that are ready."""
        try:
            self._graph = graph
            if len(firsts) == 1 and not self._schedule.bookings:
                if firsts[0].arrays is not None:
                    self._pending.refresh(graph, is_growing=self._is_growing)
                yield firsts[0]
                if not firsts[0].is_ready:
                    self._pending.remove(firsts[0])
                    return
            yield from self._lay_out(graph, firsts[0])
        finally:
            self._graph = self._choice = None

    def is_deciding(self, decision: Decision, request: Request) -> bool:
        """False for a task that comes alone and is no part of a graph, which is placed as by `submit`."""
        if self._graph is None or not request.is_ready:
            return False
        if request.waited_for or request.dependents:
            if len(self._graph_tasks) >= MAX_TASKS:
                self._graph_tasks.clear()
            self._graph_tasks.add(request.family)
        if self._choice is not None:
            return True
        return len(decision.forecasts) > 1 and (len(self._graph) > 1 or request.family in self._graph_tasks)

    def choose(self, decision: Decision, request: Request, on_offer: list[Forecast]) -> Forecast | None:
        """The variant for the resource that the plan has chosen, or else a trial that is worth its cost."""
        assert self._graph is not None
        choice = self._choice or self._choose_alone(self._graph, request)
        blocked = self._schedule.add_waits(decision.forecasts, request.priority)
        estimate = choice.node.estimate
        there = [each for each in on_offer if each.candidate is choice.candidate]
        usable = [each for each in there if not each.keeps_failing]
        if not usable:
            return None
        best = min(usable, key=lambda each: (not each.is_timed, each.seconds, each.profile.tries))
        decision.reason, decision.passed_over, decision.recheck = choice.reason, None, None

        rivals = there
        if choice.reason is SOONEST:
            rivals = there + [
                each
                for each in on_offer
                if (each.candidate.in_flight < each.candidate.concurrency or is_overdue(each, decision))
                and each.candidate is not best.candidate
                and each.candidate not in blocked
                and (each.seconds >= best.seconds or not each.is_timed)
            ]
        work_seconds = self._pending.work_seconds(self._graph, estimate.machine_seconds)
        chosen = self._trials.pick(decision, request, best, rivals, estimate, work_seconds)
        decision.planned_seconds = estimate.seconds.get(chosen.candidate, 0.0) + chosen.transfer_seconds
        return chosen

    def note_placed(self, booking: Booking) -> None:
        rank = self._pending.remove(booking.request)
        if booking.request.can_wait:
            self._tails[booking.request] = rank.tail_seconds if rank else 0.0

    def note_end(self, request: Request, decision: Decision, forecast: Forecast, has_changed: bool) -> None:
        self._tails.pop(request, None)
        self._estimator.note_end(decision, forecast, has_changed)

    def _is_news(self, request: Request, graph: Graph) -> bool:
        """Behind a long queue of its like, a new task need only be looked at once the arrivals pause.

        So does one that could only be placed blind, since a smaller one may be about to arrive.
        """
        if request.is_ready and request.work is not None and len(request.eligible) > 1 and self._is_blind():
            graph.replan_in(0.0)
            return False
        if not request.is_ready or len(graph) <= CHOICE or self._pending.is_urgent(request):
            return True
        if any(each.in_flight < each.concurrency for each in request.eligible):
            graph.replan_in(0.0)
            return len(request.eligible) < len(self._candidates) or not self._schedule.bookings
        return False

    def _is_blind(self) -> bool:
        """Whether models differ, and the oldest task in flight is to bring a first timing."""
        if len(self._schedule.by_identity) == 1 or not self._schedule.bookings:
            return False
        return next(iter(self._schedule.bookings.values())).forecast.seconds == math.inf

    def _lay_out(self, graph: Graph, first: Request) -> Iterator[Request]:
        timeline = Timeline(self._candidates, self._schedule, self._tails, first.priority)
        if timeline.is_any_open() or (first.arrays is not None and len(graph) <= MOST_LAID_OUT):
            self._pending.refresh(graph, is_growing=self._is_growing)
            yield from self._place(graph, timeline)
        if timeline.idle and next(graph.ready(on=timeline.idle), None) is not None:
            # What it waits for may stall.
            seconds = self._schedule.seconds_until_late(self._candidates)
            graph.replan_in(min(seconds, BLIND_WAIT_SECONDS) if timeline.has_waited_for_probe else seconds)

    def _place(self, graph: Graph, timeline: Timeline) -> Iterator[Request]:
        for choice in self._choices(graph, timeline):
            self._choice, request = choice, choice.node.request
            yield request
            if (booking := self._schedule.bookings.get(request)) is None:
                timeline.refused.add((request, choice.candidate))
                continue
            timeline.note_placed(booking)
            if not timeline.is_any_open() and list(graph.changes()) == [request]:
                return  # A chain has gone on, and all else is as in the plan before.

    def _choices(self, graph: Graph, timeline: Timeline) -> Iterator[Choice]:
        """The first tasks may all be for busy resources, with some for the idle ones far behind."""
        on: list[Candidate] | None = None
        while True:
            window = Window(graph, self._pending, timeline, on)
            layout = Layout(window, timeline, self._model.links)
            yield from layout.choices()
            if not timeline.idle or (first := next(iter(window), None)) is None:
                break
            served = set(first.request.eligible)
            unserved = [each for each in on or timeline.idle if each in timeline.idle and each not in served]
            if not unserved:
                break
            on = unserved
        if timeline.idle:
            if on is not None:
                window = Window(graph, self._pending, timeline, timeline.idle)
                layout = Layout(window, timeline, self._model.links)
            yield from layout.choices_for_idle()

    def _choose_alone(self, graph: Graph, request: Request) -> Choice:
        node = self._pending.node(request)
        timeline = Timeline(self._candidates, self._schedule, self._tails, request.priority)
        costs = Costs(Window(graph, self._pending, timeline), timeline, self._model.links)
        return Choice(node, costs.soonest(node)[0] or node.estimate.fastest, SOONEST)
