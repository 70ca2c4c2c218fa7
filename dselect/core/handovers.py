"""Placed tasks on their way to a back end: held, handed over, claimed, or taken back."""

from __future__ import annotations

from itertools import chain, islice, takewhile

from dselect.core.agenda import Agenda
from dselect.core.attempt import Attempt, AttemptOwner
from dselect.core.record import Record
from dselect.core.selection import RUNNING, Candidate

# How many held tasks have their arrays on the way, beyond those that the back end has.
PREFETCHED_TASKS = 3


class Handovers:
    """The caller holds the policy's lock."""

    def __init__(self, owner: AttemptOwner) -> None:
        self._owner = owner
        self.attempts: dict[Record, Attempt] = {}
        self.unstarted: dict[Record, Candidate] = {}
        """The placed tasks that can still be taken back."""
        self.to_fill: dict[Candidate, None] = {}
        """The resources that may have both room and a held task."""
        self._prefetched: set[Record] = set()
        self._awaiting_arrays: dict[Attempt, None] = {}

    def add(self, agenda: Agenda, record: Record, candidate: Candidate) -> None:
        """A launcher is left for its caller to start."""
        if record.is_launcher:
            self.attempts[record] = Attempt(self._owner, record, candidate)
            return
        if candidate.can_take_back or record.arrays is not None:
            if not record.is_enqueued and record.order > candidate.latest_submitted:
                candidate.latest_submitted = record.order
            candidate.unstarted.add(record.make_entry())
            self.unstarted[record] = candidate
            if record.tried:
                candidate.unstarted_retries[record] = None
            if record.is_nested and candidate.memory is not None:
                candidate.unstarted_nested[record] = None
        if candidate.handover_limit is None or (
            candidate.backend.holds_only_enqueued and not record.is_enqueued
        ):
            self._hand_over(agenda, record, candidate)
        else:
            self.to_fill[candidate] = None

    def fill(self, agenda: Agenda) -> None:
        """Give each back end enough to keep it busy, and start moving the arrays of what comes next."""
        while self.to_fill:
            candidate, _ = self.to_fill.popitem()
            held = (record for record in candidate.unstarted if record not in self.attempts)
            for record in islice(held, max((candidate.handover_limit or 0) - candidate.handed_over, 0)):
                self._hand_over(agenda, record, candidate)
            if self._awaiting_arrays and self._make_way(agenda, candidate):
                continue
            for record in islice(held, PREFETCHED_TASKS):
                if record.arrays is not None and record not in self._prefetched:
                    self._prefetched.add(record)
                    record.arrays.prefetch(candidate.memory)

    def hurry(self, agenda: Agenda, record: Record) -> None:
        """A running task waits for `record`, and may hold the room that it needs."""
        if self.can_take_back(record) and (candidate := self.unstarted[record]).memory is not None:
            record.is_nested = True
            candidate.unstarted_nested[record] = self.to_fill[candidate] = None
            if record in self.attempts and record.arrays is not None and record.arrays.lacks_room:
                self._replace(agenda, self.attempts[record], record)
            self.fill(agenda)

    def note_arrays(self, agenda: Agenda, attempt: Attempt, have_arrived: bool) -> None:
        attempt.is_bringing = False
        attempt.record.submission._wake_helpers()
        if have_arrived:
            self._awaiting_arrays.pop(attempt, None)
            attempt.has_arrays = True
            attempt.bind(attempt.record)
            if not attempt.backend.claims_jobs:
                self._commit(attempt)
        elif not (attempt.has_arrays or attempt.record.is_nested):
            self._awaiting_arrays[attempt] = self.to_fill[attempt.candidate] = None
            self.fill(agenda)

    def claim(self, attempt: Attempt) -> bool:
        """The back end's queue is first in, first out, so urgent tasks take the places of those ahead."""
        if attempt.ended or attempt.is_claimed:
            return False
        if attempt.candidate.in_flight > 1 and attempt.record in self.unstarted:
            urgent = attempt.candidate.unstarted.first()[1]
            if urgent is not attempt.record and (other := self.attempts.get(urgent)) and other.has_arrays:
                other.bind(attempt.record)
                attempt.bind(urgent)
                self.attempts[other.record], self.attempts[urgent] = other, attempt
        attempt.is_claimed = True
        self._start(attempt.record)
        return True

    def can_take_back(self, record: Record) -> bool:
        attempt = self.attempts.get(record)
        return record in self.unstarted and not (attempt and attempt.is_bringing)

    def take_over(self, agenda: Agenda, record: Record, candidate: Candidate) -> Attempt | None:
        """An attempt for the calling thread to run itself, unless the back end has begun one."""
        if (earlier := self.attempts.get(record)) is not None:
            if earlier.start in agenda:  # The back end has not even seen it.
                agenda.remove(earlier.start)
            elif earlier.is_claimed or earlier.is_bringing:
                return None
            self._end(earlier, is_abandoned=True)
        attempt = self._attempt(record, candidate)
        attempt.is_claimed = True
        self._start(record)
        return attempt

    def remove(self, record: Record, *, is_abandoned: bool) -> None:
        """The placement is over. If it `is_abandoned`, the back end may still hold the job, and end it."""
        if record in self.unstarted:
            self._unlist(record)
        if (attempt := self.attempts.pop(record, None)) is not None:
            self._end(attempt, is_abandoned)
        self._release_arrays(record)

    def _make_way(self, agenda: Agenda, candidate: Candidate) -> bool:
        """A task that lacks room gives its turn to a more urgent one, or to one whose parent has the room."""
        for attempt in reversed(self._awaiting_arrays):
            if attempt.candidate is candidate and attempt.arrays is not None and attempt.arrays.lacks_room:
                priority = attempt.record.priority
                urgent = takewhile(lambda each: each.priority > priority, candidate.unstarted)  # noqa: B023
                for record in chain(urgent, candidate.unstarted_nested):
                    if record not in self.attempts:
                        self._replace(agenda, attempt, record)
                        return True
        return False

    def _replace(self, agenda: Agenda, attempt: Attempt, successor: Record) -> None:
        """Hold its task back again, which the back end has not seen yet."""
        record = attempt.record
        self._end(self.attempts.pop(record), is_abandoned=True)
        self._release_arrays(record)
        self._hand_over(agenda, successor, attempt.candidate)

    def _release_arrays(self, record: Record) -> None:
        if record.arrays is not None:
            self._prefetched.discard(record)
            record.arrays.release()

    def _hand_over(self, agenda: Agenda, record: Record, candidate: Candidate) -> None:
        attempt = self._attempt(record, candidate)
        if attempt.has_arrays and not candidate.backend.claims_jobs:
            self._commit(attempt)
        agenda.append(attempt.start)

    def _attempt(self, record: Record, candidate: Candidate) -> Attempt:
        candidate.handed_over += 1
        attempt = self.attempts[record] = Attempt(self._owner, record, candidate)
        return attempt

    def _commit(self, attempt: Attempt) -> None:
        """A back end that does not say when it starts a job may start it at any time."""
        attempt.is_claimed = not attempt.candidate.can_take_back
        self._start(attempt.record)

    def _start(self, record: Record) -> None:
        record.state = RUNNING
        if record in self.unstarted:
            self._unlist(record)

    def _unlist(self, record: Record) -> None:
        candidate = self.unstarted.pop(record)
        candidate.unstarted.remove(record.entry)
        del record.entry
        if record.tried:
            del candidate.unstarted_retries[record]
        if record.is_nested:
            candidate.unstarted_nested.pop(record, None)

    def _end(self, attempt: Attempt, is_abandoned: bool) -> None:
        candidate = attempt.candidate
        if not attempt.has_arrays:
            self._awaiting_arrays.pop(attempt, None)
        if not attempt.is_launcher:
            candidate.handed_over -= 1
            if candidate.handover_limit is not None and candidate.unstarted:
                self.to_fill[candidate] = None
        attempt.is_abandoned |= is_abandoned
        attempt.end()
