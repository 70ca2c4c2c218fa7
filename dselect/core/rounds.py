"""Rounds of offers: which waiting tasks are offered after an arrival, an ending or an alarm."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import cast

from dselect.core import retries
from dselect.core.agenda import Agenda
from dselect.core.alarms import FIRST_GAP_SECONDS, Alarms, set_real_alarm
from dselect.core.callers import COLLECT_SECONDS
from dselect.core.failures import log
from dselect.core.graph import Graph
from dselect.core.handovers import Handovers
from dselect.core.ledger import Ledger
from dselect.core.placer import NO_ROOM, REFUSED, Chooser, Placer
from dselect.core.ready_queue import Lane
from dselect.core.record import Record
from dselect.core.selection import PLACED, Candidate

# A refusal says nothing of the tasks behind it, but asking about them all each time would be quadratic. So
# each ending or alarm pays for this many refusals, and the whole queue is offered once that covers it.
REFUSALS_PER_EVENT = 32


class Rounds:
    """The caller holds the policy's lock."""

    candidates: Sequence[Candidate]

    def __init__(
        self, policy: Chooser, placer: Placer, ledger: Ledger, handovers: Handovers, alarms: Alarms
    ) -> None:
        self._policy = policy
        self._placer = placer
        self._ledger = ledger
        self._handovers = handovers
        self._alarms = alarms
        self._queue, self._callers, self._graph = placer.ready, placer.callers, placer.graph
        self._lane_of = placer.ready.lane_of
        self.instant: float | None = None
        """The time throughout a round. If it moved, a later task could win by a microsecond."""
        self.has_refused = False
        """Whether the policy has turned down a waiting task that there was room for."""
        self._credit = 0.0
        self._gap_seconds = FIRST_GAP_SECONDS
        self._placements_at_alarm = 0

    def run(self, agenda: Agenda, *, passes_refused: bool = True) -> None:
        """Offer what waits, most urgent first, and hand over what can start."""
        graph = self._graph
        if self._lane_of or (graph is not None and (graph._changes or self._handovers.unstarted)):
            self._at_one_instant(self._offer_waiting, agenda, passes_refused)
        self.follow_up(agenda)

    def run_for(self, agenda: Agenda, newcomer: Record) -> None:
        """Offer a task once, after the first of those ahead of it, however many have been refused."""
        self._at_one_instant(self._offer_in_turn, agenda, newcomer)
        self.follow_up(agenda)

    def follow_up(self, agenda: Agenda) -> None:
        """Fill the back ends, and set an alarm if time alone may let a task go on."""
        if self._handovers.to_fill:
            self._handovers.fill(agenda)
        graph = self._graph
        if graph is not None and graph._replan_seconds < math.inf:
            self.set_alarm(graph._replan_seconds)
            graph._replan_seconds = math.inf
        if self._lane_of:
            is_idle = not self._handovers.attempts
            if self.has_refused or self._ledger.health.suspects or (is_idle and graph is not None):
                if is_idle and self._placer.placements > self._placements_at_alarm:
                    self._gap_seconds = FIRST_GAP_SECONDS
                self.set_alarm(self._gap_seconds)
            elif self._callers.uncollected and self._callers.hold_up_others(len(self._lane_of)):
                self.set_alarm(COLLECT_SECONDS)

    # Time.

    def wake(self) -> None:
        """Not a round on this thread, which may be inside a hook, or hold a lock that hooks take."""
        if self._lane_of or (self._graph is not None and self._handovers.unstarted):
            self._credit = math.inf
            self.set_alarm(0.0)

    def set_alarm(self, seconds: float) -> None:
        clock = self.candidates[0].backend
        # A caller that waits cannot move a virtual clock.
        self._alarms.ring_in(
            seconds, clock.read_clock(), set_real_alarm if self._callers.of else clock.set_alarm
        )

    def hear_alarm(self, agenda: Agenda) -> None:
        """The gap shrinks when it pays to look, and grows when nothing at all has been placed within it."""
        waits = [self._widen_retry(record) for record in self._placer.retries]
        waits += [self._recall_retries(agenda, each) for each in self.candidates if each.unstarted_retries]
        before = self._placer.placements
        self._at_one_instant(self._offer_waiting, agenda, True)
        if self._placer.placements > before or not self._lane_of:
            self._gap_seconds = FIRST_GAP_SECONDS
        elif before == self._placements_at_alarm:
            self._gap_seconds = min(2 * self._gap_seconds, 1e9)
        self._placements_at_alarm = self._placer.placements
        self.follow_up(agenda)
        self.set_alarm(min(waits, default=math.inf))

    def _at_one_instant(self, offer: Callable[..., None], *args: object) -> None:
        try:
            self.instant = self.candidates[0].backend.read_clock()
            offer(*args)
        finally:
            self.instant = None

    # Offers.

    def _offer_in_turn(self, agenda: Agenda, newcomer: Record) -> None:
        is_queued = newcomer in self._lane_of
        firsts = self._queue.first(False), self._queue.first(True)
        is_behind = any(first is not None and first.priority >= newcomer.priority for first in firsts)
        if newcomer.can_wait and (is_behind or self._callers.uncollected):
            self._offer_waiting(agenda, False, newcomer)
        if not is_queued:
            self._placer.offer(agenda, newcomer, newcomer.eligible)
        elif newcomer in self._lane_of:
            self.has_refused |= self._placer.offer_queued(agenda, newcomer) is REFUSED

    def _offer_waiting(self, agenda: Agenda, passes_refused: bool, newcomer: Record | None = None) -> None:
        """The policy orders the tasks that it plans. Others go first if they are older or more urgent."""
        if self._callers.uncollected:
            for thread in self._callers.late_threads():
                self._placer.pass_over(thread)
        if passes_refused:
            self.has_refused = False
        graph, queue = self._graph, self._queue
        is_through = not queue.unplanned_count or self._offer_lanes(
            agenda, False, passes_refused, newcomer, until=queue.first(True)
        )
        if graph is not None and (graph._unplaced or graph._changes or self._handovers.unstarted):
            self._plan(agenda, graph)
        if not is_through:
            self._offer_lanes(agenda, False, passes_refused, newcomer)

    def _offer_lanes(
        self,
        agenda: Agenda,
        is_planned: bool,
        passes_refused: bool,
        newcomer: Record | None = None,
        until: Record | None = None,
    ) -> bool:
        """False if it stopped at a task that comes after `until`."""
        closed: set[Lane] = set()
        is_affordable: bool | None = None
        with_room: set[Candidate] | None = None

        def is_open(lane: Lane) -> bool:
            return lane not in closed and (with_room is None or not with_room.isdisjoint(lane.candidates))

        for record in self._queue.in_order(is_planned, is_open):
            if until is not None and _seniority(record) > _seniority(until):
                return False
            lane = self._lane_of[record]
            if record is newcomer and lane.records.after(record.entry) is None:
                continue  # Its own turn comes next.
            offer = self._placer.offer_queued(agenda, record)
            if offer is REFUSED:
                self.has_refused = True
                if is_affordable is None:
                    is_affordable = passes_refused and self._can_afford_all()
                if not is_affordable:
                    closed.add(lane)
            elif offer is NO_ROOM:
                closed.add(lane)
                if not (with_room := self._with_room()):
                    break
        return True

    def _with_room(self) -> set[Candidate]:
        return {each for each in self.candidates if each.in_flight < each.capacity}

    def _can_afford_all(self) -> bool:
        self._credit += REFUSALS_PER_EVENT
        if self._credit < self._queue.unplanned_count:
            return False
        self._credit = 0.0
        return True

    def _plan(self, agenda: Agenda, graph: Graph) -> None:
        try:
            for request in self._policy.plan_impl(graph):
                record = cast(Record, request)
                if record in self._lane_of:
                    if self._placer.offer_queued(agenda, record) is NO_ROOM and not self._with_room():
                        break
                elif record.state is PLACED and self._handovers.can_take_back(record):
                    self._placer.offer_again(agenda, record)
        except Exception:
            name = type(self._policy).__name__
            log.exception("%s.plan_impl raised, so its tasks are offered in their own order", name)
            self._offer_lanes(agenda, True, True)
        graph._changes.clear()

    # Retries that wait for resources which look hung. Each of these returns when to look again.

    def _widen_retry(self, record: Record) -> float:
        """Let a queued one go to any resource."""
        awaited = self._lane_of[record].candidates
        wider = tuple([c for c in record.eligible if c in awaited or c.backend.takes_moved_tasks(c.target)])
        if len(awaited) < len(wider):
            if (seconds := retries.patience_left_seconds(record, awaited)) > 0:
                return seconds
            self._queue.discard(record)
            self._queue.add(record, wider)
        return math.inf

    def _recall_retries(self, agenda: Agenda, candidate: Candidate) -> float:
        """Move those that are placed there to idle resources."""
        while (record := next(iter(candidate.unstarted_retries), None)) is not None:
            if (seconds := retries.patience_left_seconds(record, [candidate])) > 0:
                return seconds
            others = [c for c in self._ledger.awake(record.eligible) if c is not candidate]
            usable = [c for c in others if c.backend.takes_moved_tasks(c.target)]
            idle = tuple([c for c in usable if c.in_flight < min(c.concurrency, c.capacity)])
            if not idle or not self._handovers.can_take_back(record):
                return retries.PATIENCE_SECONDS
            self._placer.take_back(record)
            record.forget_choice()
            record.submission._history.append([f"it left {candidate.name!r}, which seemed to hang"])
            self._queue.add(record, idle)
            self._placer.offer_queued(agenda, record)
        return math.inf


def _seniority(record: Record) -> tuple[float, bool, int]:
    """The queue's order, without the ranks that only planned tasks have."""
    return -record.priority, not record.tried, record.order
