"""The one place where tasks are placed and counted, under a policy's one lock."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from dselect.core import lifecycle
from dselect.core.context import local
from dselect.core.failures import Failure, Failures, ask, drop_locals, log
from dselect.core.health import Health
from dselect.core.job import Job
from dselect.core.lifecycle import State
from dselect.core.line import Line, Waiter
from dselect.core.placement import Placement
from dselect.core.retries import Retry, retry_after
from dselect.core.selection import Candidate, Outcome, Report, Request
from dselect.core.submission import Submission

if TYPE_CHECKING:
    from dselect.core.policy import PolicyBase

# Enum members and flag arithmetic are slow enough to show in an empty task's round trip.
_OPEN, _SUBMISSION, _COMPLETION, _TIME = State.OPEN, Report.SUBMISSION, Report.COMPLETION, Report.TIME


class Dispatcher:
    """Selects and counts in one atomic step, and settles every job exactly once."""

    def __init__(self, policy: PolicyBase, release: Callable[[], None]) -> None:
        self.policy = policy
        self.release = release
        """The last step of closing."""
        self.name = type(policy).__name__
        self.state = State.NEW
        # Re-entrant, so that hooks may call `wake` and `stats`.
        self.lock = threading.RLock()
        self.line = Line()
        self.failures = Failures()
        self.watchers: list[Callable[[Outcome], None]] = []
        self.open: dict[Submission[Any], None] = {}
        self.latest_launch: threading.Event | None = None
        """Set once the latest launcher from a coroutine has begun."""
        self._health = Health()
        self._retries: list[Retry] = []
        self._tickets = itertools.count(1)
        self.subscribe(Report(0))

    def subscribe(self, reports: Report) -> None:
        self._wants_submission, self._wants_time = _SUBMISSION in reports, _TIME in reports
        self._wants_completion = _COMPLETION in reports

    def inherited_ticket(self) -> int:
        """Work submitted by this policy's own work shares its ticket. Zero for any other caller."""
        parent = local.parent
        return parent._ticket if parent is not None and parent in self.open else 0

    def check_open(self) -> None:
        # Work in flight may still submit the rest of itself while `close` waits for it.
        if self.state is not _OPEN and not (self.state is State.CLOSING and self.inherited_ticket()):
            raise RuntimeError(f"this {self.name} {self.state.value}")

    def attempt(self, request: Request, waiter: Waiter | None, insist: bool) -> Job | None:
        """Try once to place `request`. With `insist`, neither the line, capacity nor a refusal stops it."""
        with self.lock:
            if self.state is not _OPEN:
                self.check_open()
            if waiter is not None and not waiter.ticket:
                self.line.join(waiter)
            awake = self.awake(request) if self._health.suspects else request.eligible
            offered: Sequence[Candidate] = [c for c in awake if c.in_flight < c.capacity]
            if insist:
                offered = offered or awake
            elif self.line.queues:
                promised = self.line.promised(waiter)
                offered = [c for c in offered if c not in promised]
            if not offered:
                return None
            chosen = self._select(request, offered)
            if chosen is None and not insist:
                return None
            if waiter is not None:
                self.line.leave(waiter)
            ticket = self.inherited_ticket() or next(self._tickets)
            return self._place(request, chosen, awake, Submission(ticket, local.parent), ())

    def settle(
        self, job: Job, result: Any, error: BaseException | None, seconds: float, cancelled: bool = False
    ) -> bool:
        """Count the end of `job`, then resolve its submission or retry. False if it had already ended."""
        with self.lock:
            if job.ended:
                return False
            job.ended = True
            self._count(job, error, seconds, cancelled)
            self._report_end(job, error, seconds)
            will_retry = error is not None and not cancelled and self._handle_failure(job, error)
            job.release()
            retries = self._place_retries() if self._retries else ()
            if self.line.queues:
                self.line.ring_first()
        try:
            for retry in retries:
                retry.start()
        finally:
            if not will_retry:
                self._resolve(job.submission, result, error, cancelled)
        return True

    def leave(self, waiter: Waiter) -> None:
        with self.lock:
            self.line.leave(waiter)

    def wake(self) -> None:
        with self.lock:
            self.line.ring_first()

    def stop_accepting(self) -> bool:
        """Turn away new and waiting callers. False if there is nothing left to close."""
        with self.lock:
            if self.state in (State.NEW, State.OPEN):
                self.state = State.CLOSING
                self.line.ring_all()
            return self.state is State.CLOSING

    def interrupt(self) -> None:
        """Close without waiting: cancel what is queued, and leave what has started to finish."""
        if self.stop_accepting():
            for submission in reversed(self.open.copy()):
                submission.cancel()
            self.close_later()

    def close_later(self) -> None:
        """For a caller that cannot wait. If the interpreter exits first, it releases the policy itself."""
        if not self.open:
            self.release()
        elif not lifecycle.exiting:
            threading.Thread(target=self.policy.close, name="dselect-close", daemon=True).start()

    def drain(self, timeout: float | None = None) -> bool:
        """Wait for what has been submitted so far, and for whatever that submits in turn."""
        deadline = None if timeout is None else time.monotonic() + timeout
        horizon = next(self._tickets)
        # A task cannot wait for itself, nor for the tasks that may be waiting for it.
        own = set(local.parent._lineage()) if local.parent is not None else set()
        while pending := [s for s in self.open.copy() if s._ticket < horizon and s not in own]:
            for submission in pending:
                for wait in (submission.wait, submission._wait_for_callbacks):
                    if not wait(None if deadline is None else deadline - time.monotonic()):
                        return False
        return True

    def awake(self, request: Request) -> Sequence[Candidate]:
        return self._health.awake(request.eligible, request.eligible[0].backend.read_clock())

    def _select(self, request: Request, offered: Sequence[Candidate]) -> Candidate | None:
        request.candidates = offered = tuple(offered)
        try:
            chosen = self.policy.try_select_impl(request)
        except Exception as error:
            raise RuntimeError(f"{self.name}.try_select_impl raised {error!r}") from error
        if chosen is not None and (type(chosen) is not Candidate or chosen not in offered):
            raise RuntimeError(
                f"{self.name}.try_select_impl returned {chosen!r}: return one of request.candidates, or None"
            )
        return chosen

    def _place(
        self,
        request: Request,
        chosen: Candidate | None,
        awake: Sequence[Candidate],
        submission: Submission[Any],
        tried: tuple[Candidate, ...],
    ) -> Job:
        candidate = chosen or min(request.candidates, key=attrgetter("in_flight"))
        job = Job(self, request, candidate, submission, tried)
        submission._history.append(Placement(
            self.name, candidate, request.candidates, awake, request.eligible, request.refusals,
            chosen is None, request.explanation,
        ))  # fmt: skip
        submission.resource = candidate.resource
        submission._job = request.job = job
        self.open[submission] = None
        candidate.in_flight += 1
        if candidate.in_flight > candidate.concurrency:
            candidate.behind[job] = None
        if self._wants_submission:
            self._report(Outcome(_SUBMISSION, candidate, request))
        return job

    def _count(self, job: Job, error: BaseException | None, seconds: float, cancelled: bool) -> None:
        candidate = job.candidate
        candidate.in_flight -= 1
        if error is None:
            candidate.completed += 1
        elif cancelled:
            candidate.cancelled += 1
        else:
            candidate.failed += 1
        if 0 < seconds < math.inf:
            candidate.busy_seconds += seconds
        if job in candidate.behind:
            del candidate.behind[job]
        elif candidate.behind:
            candidate.behind.popitem(last=False)[0].free_at = candidate.backend.read_clock()
        if job.notes:
            job.submission._history.append(job.notes)
        if error is None and self._health.suspects:
            self._health.record_success(candidate)

    def _report_end(self, job: Job, error: BaseException | None, seconds: float) -> None:
        candidate = job.candidate
        if self._wants_time or self._wants_completion or self.watchers:
            facts = (
                candidate, job.request, seconds, error, job.transfer_seconds, job.transfer_bytes,
                job.submitted_at, candidate.backend.read_clock(),
            )  # fmt: skip
            if self._wants_time and error is None:
                self._report(Outcome(_TIME, *facts))
            if self._wants_completion:
                self._report(Outcome(_COMPLETION, *facts))
            for watcher in tuple(self.watchers):
                ask(watcher, Outcome(_COMPLETION, *facts))

    def _report(self, outcome: Outcome) -> None:
        try:
            self.policy.report_impl(outcome)
        except Exception:
            # The task is not at fault, and its result must not be lost.
            log.exception("%s.report_impl raised on a %s report", self.name, outcome.kind.name)

    def _handle_failure(self, job: Job, error: BaseException) -> bool:
        """Record a failed attempt. True if the task will be tried again."""
        request, candidate, submission = job.request, job.candidate, job.submission
        is_fault = ask(candidate.backend.is_fault, error)
        if is_fault:
            self._health.record_fault(candidate, candidate.backend.read_clock())
        submission._history.append([f"failed on {candidate.name!r} with {type(error).__name__}"])
        if retry := retry_after(job, error, is_fault):
            log.info("retrying task %r, which failed on %r with %r", request.name, candidate.name, error)
            submission._started = True
            self._retries.append(retry)
            return True
        if isinstance(error, Exception):
            submission._failure = self.failures.add(Failure(request.name, candidate.name, error))
        return False

    def _place_retries(self) -> list[Job]:
        """Retries go ahead of the line and wait only for capacity, so that they need no thread or timer."""
        placed = []
        waiting, self._retries = self._retries, []
        for retry in waiting:
            request, submission, tried = retry
            awake = self.awake(request)
            if offered := retry.offer(awake):
                try:
                    chosen = self._select(request, offered)
                except RuntimeError:
                    log.exception("the retry of task %r goes to the least busy resource", request.name)
                    chosen = None
                placed.append(self._place(request, chosen, awake, submission, tried))
            else:
                self._retries.append(retry)
        return placed

    def _resolve(
        self, submission: Submission[Any], result: Any, error: BaseException | None, cancelled: bool
    ) -> None:
        try:
            submission._job = None
            if error is None:
                submission.set_result(result)
            elif cancelled:
                submission._end_cancelled()
            else:
                if isinstance(error, Exception):
                    drop_locals(error)
                submission.set_exception(error)
        finally:
            submission._parent = None
            del self.open[submission]
            submission._until_called_back.release()
