"""Offers one task to the policy, and carries out its choice."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from operator import attrgetter
from typing import Protocol, cast

from dselect.core import retries
from dselect.core.agenda import Agenda
from dselect.core.callers import Callers
from dselect.core.failures import log
from dselect.core.graph import Graph
from dselect.core.handovers import Handovers
from dselect.core.ledger import Ledger
from dselect.core.placement import Placement
from dselect.core.ready_queue import ReadyQueue
from dselect.core.record import Record
from dselect.core.selection import PLACED, READY, Candidate, Request

_in_flight = attrgetter("in_flight")


class Offer(enum.Enum):
    TAKEN = "it has left the queue"
    REFUSED = "the policy will not place it now"
    NO_ROOM = "all of its resources are full"


TAKEN, REFUSED, NO_ROOM = Offer


class Chooser(Protocol):
    def try_select_impl(self, request: Request) -> Candidate | None: ...

    def plan_impl(self, graph: Graph) -> Iterable[Request]: ...


class Placer:
    """The caller holds the policy's lock."""

    def __init__(
        self,
        policy: Chooser,
        ledger: Ledger,
        handovers: Handovers,
        *,
        plans: bool,
        confirm: Callable[[Agenda, Record], None],
        reject: Callable[[Agenda, Record, Exception], None],
    ) -> None:
        self._policy = policy
        self._name = type(policy).__name__
        self._ledger = ledger
        self._handovers = handovers
        self._confirm = confirm
        self._reject = reject
        self.ready = ReadyQueue()
        self.callers = Callers()
        self.graph = Graph(self.ready) if plans else None
        self.retries: dict[Record, Candidate] = {}
        """The retries that wait for a place, and the resource whose capacity each still takes up."""
        self.placements = 0

    # The queue.

    def add(self, record: Record) -> None:
        if record.tried:
            self.retries[record] = failed_on = record.tried[-1]
            failed_on.reserved += 1
            self.ready.add(record, retries.preferred(record, self._ledger.awake(record.eligible)))
        elif self.graph is not None and record.is_enqueued and record.can_wait:
            self.ready.add(record, record.eligible, is_planned=True)
        else:
            self.ready.add(record, record.eligible)

    def discard(self, record: Record) -> None:
        self.ready.discard(record)
        if self.retries and (failed_on := self.retries.pop(record, None)) is not None:
            failed_on.reserved -= 1

    def take_back(self, record: Record) -> None:
        """Undo a placement that has not started."""
        self._handovers.remove(record, is_abandoned=True)
        self._ledger.undo(record)
        self.callers.uncollected.pop(record, None)
        submission = record.submission
        submission.resource = submission.resource_name = submission.variant = None

    # Offers.

    def offer(self, agenda: Agenda, record: Record, among: Sequence[Candidate]) -> Offer:
        """Try once to place `record`."""
        awake = self._ledger.awake(among) if self._ledger.health.suspects else among
        if self.retries and not record.tried:  # Were retries to count each other, two could wait for ever.
            offered = [c for c in awake if c.in_flight + c.reserved < c.capacity]
        else:
            offered = [c for c in awake if c.in_flight < c.capacity]
        if not offered and not record.is_nested:
            return NO_ROOM
        try:
            chosen = self._select(record, offered or awake)
        except RuntimeError:
            if not record.tried:
                raise
            log.exception("the retry of task %r goes to the least busy resource", record.name)
            chosen = None
        if chosen is None and record.can_wait:
            return REFUSED
        self._place(agenda, record, chosen, awake)
        return TAKEN

    def offer_queued(self, agenda: Agenda, record: Record) -> Offer:
        """As `offer`, for a task whose caller is not here to see an error."""
        caller = self.callers.of.get(record)
        if caller is not None and caller.is_coroutine:
            if caller.wakeup.is_abandoned():
                self.turn_away(record, CancelledError())
                return TAKEN
            if caller.thread in self.callers.away:
                self.discard(record)
                self.callers.away[caller.thread].append(record)
                caller.wakeup.send()
                return TAKEN
        lane = self.ready.lane_of.get(record)
        try:
            return self.offer(agenda, record, record.eligible if lane is None else lane.candidates)
        except RuntimeError as error:
            self._reject(agenda, record, error)
            return TAKEN

    def offer_again(self, agenda: Agenda, record: Record) -> None:
        """Move a placed task, if the policy would now choose another resource."""
        here = cast(Candidate, record.candidate)
        awake = self._ledger.awake(record.eligible)
        offered = [c for c in awake if c is here or (c not in record.tried and _can_receive(c))]
        if not offered:
            return
        earlier = record.choice
        could_wait, record.can_wait = record.can_wait, True
        try:
            chosen = self._select(record, offered)
            later = record.choice
        finally:
            record.can_wait = could_wait
            record.choice = earlier
        if chosen is not None and chosen is not here:
            self.take_back(record)
            record.choice = later
            record.submission._history.append([f"it moved from {here.name!r} before it had started"])
            self._place(agenda, record, chosen, awake)

    def _select(self, record: Record, offered: Sequence[Candidate]) -> Candidate | None:
        record.candidates = offered = tuple(offered)
        try:
            chosen = self._policy.try_select_impl(record)
        except Exception as error:
            raise RuntimeError(f"{self._name}.try_select_impl raised {error!r}") from error
        if chosen is not None and (type(chosen) is not Candidate or chosen not in offered):
            raise RuntimeError(
                f"{self._name}.try_select_impl returned {chosen!r}: return one of request.candidates, or None"
            )
        return chosen

    def _place(
        self, agenda: Agenda, record: Record, chosen: Candidate | None, awake: Sequence[Candidate]
    ) -> None:
        candidate = chosen or min(record.candidates, key=_in_flight)
        if self.ready.lane_of:
            self.discard(record)
        if record.is_enqueued and self.graph is not None:
            self.graph._unplaced.pop(record, None)
        variants = None if record.is_launcher else record.task.variants.get(candidate.kind)
        submission = record.submission
        if not variants:
            record.variant = None
        elif record.variant not in variants:
            record.variant = next(iter(variants))
        if record.tried:
            awake = self._ledger.awake(record.eligible)
        submission.resource, submission.resource_name = candidate.resource, candidate.name
        submission.variant = record.variant
        submission._history.append(Placement(
            self._name, candidate, record.candidates, awake,
            record.eligible, record.refusals, chosen is None, record.explanation, record.variant,
        ))  # fmt: skip
        self.placements += 1
        self._ledger.open(record, candidate)
        if (caller := self.callers.of.get(record)) is not None:
            # The caller hands its task over itself. A coroutine may be cancelled before it wakes, and this
            # thread may be a worker, inside the very back end that would get the job.
            self.callers.uncollected[record] = time.monotonic()
            caller.wakeup.send()
        else:
            self._confirm(agenda, record)

    # Callers that will not, or cannot, come for their places.

    def awaits_first_place(self, record: Record) -> bool:
        """A task that another caller has started may be ready again, for a retry, before its own wakes."""
        return record.state is READY and record in self.callers.of

    def turn_away(self, record: Record, error: Exception) -> None:
        if record.state is PLACED:
            self.take_back(record)
        self.discard(record)
        if (caller := self.callers.remove(record)) is not None:
            record.drop()
            caller.error = error
            caller.wakeup.send()

    def pass_over(self, thread: int) -> None:
        """Give the places of this thread's coroutines to others, until one of them runs again."""
        set_aside = self.callers.away.setdefault(thread, [])
        for record in self.callers.uncollected_by(thread):
            self.take_back(record)
            record.forget_choice()
            record.submission._history.clear()
            set_aside.append(record)

    def restore(self, thread: int) -> bool:
        set_aside = self.callers.away.pop(thread, ())
        for record in set_aside:
            if self.awaits_first_place(record):
                self.add(record)
        return bool(set_aside)


def _can_receive(candidate: Candidate) -> bool:
    has_room = candidate.in_flight + candidate.reserved < candidate.capacity
    return has_room and candidate.backend.takes_moved_tasks(candidate.target)
