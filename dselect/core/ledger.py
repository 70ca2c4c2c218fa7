"""What each resource has been given and has done, and the reports that follow from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Protocol

from dselect.core.failures import ask, log
from dselect.core.health import Health
from dselect.core.record import Record
from dselect.core.selection import PLACED, READY, Candidate, Outcome, Report, Request
from dselect.core.staging import MoveError, MoveReport, memory_of

# Enum members and flag arithmetic are slow enough to show in an empty task's round trip.
_SUBMISSION, _COMPLETION, _TIME = Report.SUBMISSION, Report.COMPLETION, Report.TIME


class Listener(Protocol):
    def report_impl(self, report: Outcome) -> None: ...

    def report_move_impl(self, request: Request, move: MoveReport) -> None: ...


class Watcher(Protocol):
    """Hears of every ending and move, whatever reports the policy takes."""

    def task_ended(self, outcome: Outcome) -> None: ...

    def move_ended(self, request: Request, move: MoveReport) -> None: ...


class Ledger:
    """Every `open` is followed by one `close` or `undo`. The caller holds the policy's lock."""

    def __init__(self, policy: Listener) -> None:
        self._policy = policy
        self.health = Health()
        self.watchers: list[Watcher] = []
        self.subscribe(Report(0))

    def subscribe(self, reports: Report) -> None:
        self._wants_submission, self._wants_time = _SUBMISSION in reports, _TIME in reports
        self._wants_completion = _COMPLETION in reports

    def open(self, record: Record, candidate: Candidate) -> None:
        record.state, record.candidate = PLACED, candidate
        record.placed_at = record.free_at = candidate.read_clock()
        if not candidate.in_flight:
            candidate.progressed_at = record.placed_at
        candidate.in_flight += 1
        if candidate.in_flight > candidate.concurrency:
            candidate.behind[record] = None
        if self._wants_submission:
            self._report(Outcome(_SUBMISSION, candidate, record))

    def close(
        self,
        record: Record,
        error: BaseException | None,
        is_cancelled: bool = False,
        seconds: float = 0.0,
        transfer: tuple[float, int] = (0.0, 0),
    ) -> None:
        candidate, now = self._vacate(record)
        if is_cancelled:
            candidate.cancelled += 1
        else:
            candidate.progressed_at = now
            if error is None:
                candidate.completed += 1
                candidate.failures_in_a_row = 0
                if self.health.suspects:
                    self.health.record_success(candidate)
            else:
                candidate.failed += 1
                candidate.failures_in_a_row += 1
        if 0 < seconds < math.inf:
            candidate.busy_seconds += seconds
        if self._wants_time or self._wants_completion or self.watchers:
            facts = candidate, record, seconds, error, *transfer, record.placed_at, now
            if self._wants_time and error is None:
                self._report(Outcome(_TIME, *facts))
            if self._wants_completion:
                self._report(Outcome(_COMPLETION, *facts))
            for watcher in tuple(self.watchers):
                ask(watcher.task_ended, Outcome(_COMPLETION, *facts))

    def undo(self, record: Record) -> None:
        """Take back a placement that has not run. The policy hears of a cancellation; `stats` of nothing."""
        candidate, now = self._vacate(record)
        record.state = READY
        if self._wants_completion:
            self._report(
                Outcome(_COMPLETION, candidate, record, 0.0, CancelledError(), 0.0, 0, record.placed_at, now)
            )
        record.candidate = None

    def blame(self, error: BaseException, candidate: Candidate, everyone: Sequence[Candidate]) -> bool:
        """Whether `error` is a device's fault. A failed move is that of the memory, wherever the task was."""
        if isinstance(error, MoveError):
            guilty = [each for each in everyone if each.memory is error.memory and error.memory is not None]
        elif ask(candidate.backend.is_fault, error):
            guilty = [candidate]
        else:
            return False
        for each in guilty:
            self.health.record_fault(each, each.backend.read_clock())
            if each.memory is not None:  # A back end may have replaced the broken device's memory.
                ask(_renew_memory, each)
        return True

    def awake(self, eligible: Sequence[Candidate]) -> Sequence[Candidate]:
        if not self.health.suspects:
            return eligible
        return self.health.awake(eligible, eligible[0].backend.read_clock())

    def report_move(self, record: Record, move: MoveReport) -> None:
        ask(self._policy.report_move_impl, record, move)
        for watcher in tuple(self.watchers):
            ask(watcher.move_ended, record, move)

    def _vacate(self, record: Record) -> tuple[Candidate, float]:
        candidate = record.candidate
        assert candidate is not None
        now = candidate.read_clock()
        candidate.in_flight -= 1
        if record in candidate.behind:
            del candidate.behind[record]
        elif candidate.behind:
            candidate.behind.popitem(last=False)[0].free_at = now
        return candidate, now

    def _report(self, outcome: Outcome) -> None:
        try:
            self._policy.report_impl(outcome)
        except Exception:
            # The task is not at fault, and its result must not be lost.
            log.exception(
                "%s.report_impl raised on a %s report", type(self._policy).__name__, outcome.kind.name
            )


def _renew_memory(candidate: Candidate) -> None:
    space = candidate.backend.memory_space(candidate.target)
    candidate.memory = memory_of(space, candidate.resource, candidate.name)
