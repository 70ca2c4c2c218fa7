"""Takes each task through its states, one function for each transition, under its policy's one lock."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor
from functools import cached_property, partial, wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from dselect.core import dependencies, interrupts, retries
from dselect.core.agenda import Agenda
from dselect.core.alarms import Alarms
from dselect.core.attempt import Attempt
from dselect.core.context import local
from dselect.core.errors import NoResourceError
from dselect.core.failures import Failure, Failures, drop_locals, log
from dselect.core.handovers import Handovers
from dselect.core.interrupts import shielded
from dselect.core.ledger import Ledger, Listener
from dselect.core.lifecycle import OPEN, Phase
from dselect.core.placer import Chooser, Placer
from dselect.core.record import Record, next_order
from dselect.core.resources import ResourceSet
from dselect.core.rounds import Rounds
from dselect.core.screening import Screen
from dselect.core.selection import ENDED, PLACED, READY, WAITING
from dselect.core.staging import MoveReport
from dselect.core.submission import Submission

P = ParamSpec("P")
T = TypeVar("T")


class Hooks(Chooser, Listener, Protocol):
    pass


def transition(
    change: Callable[Concatenate[Scheduler, Agenda, P], T],
) -> Callable[Concatenate[Scheduler, P], T]:
    """Make `change` under the lock and safe from Ctrl-C, and then do what it left on its agenda."""

    def make(scheduler: Scheduler, args: tuple[Any, ...]) -> Any:
        agenda = Agenda()
        try:
            with scheduler.lock:
                return change(scheduler, agenda, *args)  # type: ignore[call-arg]
        finally:
            if agenda or agenda.callbacks:
                agenda.run()

    @wraps(change)
    def make_shielded(scheduler: Scheduler, /, *args: Any) -> Any:
        is_main = threading.get_ident() == interrupts.main_ident
        return shielded(make, scheduler, args) if is_main else make(scheduler, args)

    return make_shielded  # type: ignore[return-value]


class Scheduler:
    """It has no thread: tasks move on whichever thread submits one, ends one or rings an alarm."""

    resources: ResourceSet
    screen: Screen

    def __init__(self, policy: Hooks, *, plans: bool) -> None:
        self.name = type(policy).__name__
        self.phase = Phase.NEW
        self.lock = threading.RLock()  # Re-entrant, so that hooks may call `wake` and `stats`.
        self.open: dict[Submission[Any], None] = {}
        """The accepted tasks that have not both ended and called back."""
        self.failures = Failures()
        self.ledger = Ledger(policy)
        self.handovers = Handovers(self)
        self.placer = Placer(
            policy, self.ledger, self.handovers, plans=plans, confirm=self.confirm, reject=self._reject
        )
        self.rounds = Rounds(policy, self.placer, self.ledger, self.handovers, Alarms(self))
        self._lane_of = self.placer.ready.lane_of

    def inherited_ticket(self) -> int:
        """Work submitted by this policy's own work shares its ticket. Zero for any other caller."""
        parent: Submission[Any] | None = local.parent
        return parent._ticket if parent is not None and parent in self.open else 0

    def check_open(self) -> None:
        # Work in flight may still submit the rest of itself while `close` waits for it.
        if self.phase is not OPEN and not (self.phase is Phase.CLOSING and self.inherited_ticket()):
            raise RuntimeError(f"this {self.name} {self.phase.value}")

    @cached_property
    def plans_nested_work(self) -> bool:
        """With no capacity that a parent could hold, what it enqueues can wait for its turn in a plan."""
        is_unlimited = all(each.capacity == math.inf for each in self.resources.candidates)
        return is_unlimited and self.placer.graph is not None

    def locked(self, function: Callable[..., T], *args: Any) -> T:
        with self.lock:
            return function(*args)

    def admit(self, submission: Submission[Any]) -> None:
        """From here on the task will end, and `close` waits for that."""
        parent = submission._parent
        submission._ticket = parent._ticket if parent is not None and parent in self.open else next_order()
        self.open[submission] = None

    # From waiting to ready.

    def take_input(self, agenda: Agenda, record: Record, ended: Submission[Any]) -> None:
        """One of `record`'s inputs has ended. `offer_waiting` follows."""
        with self.lock:
            if record.state is not WAITING or record.awaited is None:
                return
            if not dependencies.has_succeeded(ended):
                error = dependencies.inherit_failure(record, ended)
                self._end(agenda, record, None, error, ended.cancelled())
                return
            del record.awaited[ended]
            if record.awaited:
                return
            dependencies.take_results(record)
        [error] = _prepare(record)
        if error is not None:
            drop_locals(error)
            with self.lock:
                if record.state is WAITING:
                    self._reject(agenda, record, error)
            return
        with self.lock:
            if record.state is WAITING:
                record.state = READY
                parent = record.submission._parent
                record.is_nested = parent is not None and not parent._has_called_back
                record.can_wait = not record.is_nested or self.plans_nested_work
                if self.placer.graph is not None:
                    self.placer.graph._note(record)
                self.placer.add(record)
                record.submission._wake_helpers()
                if record.is_nested or self.rounds.has_refused:  # Those ahead of it may be going nowhere.
                    agenda.append(partial(self._offer_if_still_ready, record))

    def offer_waiting(self, agenda: Agenda) -> None:
        with self.lock:
            self.rounds.run(agenda)

    # From ready to placed.

    def queue_up(self, agenda: Agenda, record: Record) -> None:
        self.placer.add(record)
        if self._lane_of[record].is_planned:
            self.rounds.run(agenda, passes_refused=False)
        else:
            self.rounds.run_for(agenda, record)

    def _offer_if_still_ready(self, record: Record, agenda: Agenda) -> None:
        with self.lock:
            if record in self._lane_of and not self._lane_of[record].is_planned:
                self.rounds.run_for(agenda, record)

    def confirm(self, agenda: Agenda, record: Record) -> None:
        """Make a placement final."""
        submission, candidate = record.submission, record.candidate
        assert candidate is not None
        if not submission._ticket:
            self.admit(submission)
            if self.placer.callers.of and (caller := self.placer.callers.remove(record)) is not None:
                caller.wakeup.send()
        else:
            submission._wake_helpers()
        self.handovers.add(agenda, record, candidate)
        if record.tried and candidate.in_flight > candidate.concurrency:
            self.rounds.set_alarm(retries.PATIENCE_SECONDS)

    def _reject(self, agenda: Agenda, record: Record, error: Any) -> None:
        """Fail a task that has no place, or turn its caller away."""
        if record in self.placer.callers.of:
            self.placer.turn_away(record, error)
        else:
            self._note_failure(record.submission, f"task {record.name!r} failed", error)
            self._end(agenda, record, None, error, False)

    def has_waiting_tasks(self) -> bool:
        return bool(self._lane_of or self.handovers.unstarted)

    @transition
    def hear_alarm(self, agenda: Agenda) -> None:
        self.rounds.hear_alarm(agenda)

    @transition
    def fail_ready_tasks(self, agenda: Agenda, error: Exception) -> None:
        for record in list(self._lane_of):
            self._reject(agenda, record, error)

    # From placed to running.

    def claim(self, attempt: Attempt) -> bool:
        if threading.get_ident() == interrupts.main_ident:
            return shielded(self.locked, self.handovers.claim, attempt)
        with self.lock:
            return self.handovers.claim(attempt)

    @transition
    def note_arrays(self, agenda: Agenda, attempt: Attempt, have_arrived: bool) -> bool:
        if not attempt.ended:
            self.handovers.note_arrays(agenda, attempt, have_arrived)
        return not attempt.ended

    def report_move(self, record: Record, move: MoveReport) -> None:
        with self.lock:
            self.ledger.report_move(record, move)

    @transition
    def unblock(self, agenda: Agenda, record: Record) -> Callable[[], None] | None:
        """A task or callback is about to wait for `record`, which must then not wait for it.

        The caller runs what this returns: on the agenda, nested waits would take twice the stack.
        """
        if record in self._lane_of and (record.can_wait if record.is_nested else self.inherited_ticket()):
            record.is_nested, record.can_wait = True, False
            self.placer.offer_queued(agenda, record)
            self.rounds.follow_up(agenda)
            return None
        holds_room = local.scope is not None and local.scope.arrays is not None  # Under any policy.
        if record.state is PLACED and not record.is_nested and (holds_room or self.inherited_ticket()):
            self.handovers.hurry(agenda, record)
        candidate, serving = record.candidate, local.serving
        if record.state is ENDED or record.is_launcher or candidate is None or serving is None:
            return None
        if not candidate.can_take_back or candidate.target is not serving[0]:
            return None
        attempt = self.handovers.take_over(agenda, record, candidate)
        return None if attempt is None else partial(attempt.execute, serving[1])

    # To the end.

    def settle_now(
        self,
        agenda: Agenda,
        attempt: Attempt,
        result: Any,
        error: BaseException | None,
        seconds: float,
        is_cancelled: bool,
    ) -> bool:
        """Count the end of `attempt`, then end its task or retry it. False if it had already ended."""
        if attempt.ended:
            return False
        record, candidate = attempt.record, attempt.candidate
        if error is not None and isinstance(candidate.target, Executor):
            # A pool cancels or fails its futures under the lock that its `submit` takes.
            agenda.may_hand_over &= not isinstance(error, CancelledError | BrokenExecutor)
        submission = record.submission
        if attempt.notes:
            submission._history.append(attempt.notes)
        self.handovers.remove(record, is_abandoned=False)
        self.ledger.close(
            record, error, is_cancelled, seconds, (attempt.transfer_seconds, attempt.transfer_bytes)
        )
        if error is not None and not is_cancelled:
            is_fault = self.ledger.blame(error, candidate, self.resources.candidates)
            submission._history.append([f"failed on {candidate.name!r} with {type(error).__name__}"])
            if retries.should_retry(record, error, is_fault):
                log.info("retrying task %r, which failed on %r with %r", record.name, candidate.name, error)
                record.tried += (candidate,)
                record.failed_at, record.met_fault = candidate.backend.read_clock(), is_fault
                self._queue_again(agenda, record)
                return True
            self._note_failure(submission, f"task {record.name!r} failed on {candidate.name!r}", error)
        if not self._end(agenda, record, result, error, is_cancelled):
            self.rounds.run(agenda)
        return True

    settle = transition(settle_now)

    @transition
    def refuse(self, agenda: Agenda, attempt: Attempt, reason: str) -> bool:
        if attempt.ended:
            return False
        record = attempt.record
        try:
            self.screen.rule_out(record, {attempt.candidate: reason})
        except NoResourceError as error:
            return self.settle_now(agenda, attempt, None, error, 0.0, False)
        self.placer.take_back(record)
        self._queue_again(agenda, record)
        return True

    def _queue_again(self, agenda: Agenda, record: Record) -> None:
        record.state, record.candidate, record.can_wait = READY, None, False
        record.forget_choice()
        self.placer.add(record)
        self.rounds.run(agenda)
        self._offer_if_still_ready(record, agenda)
        if record in self._lane_of:
            record.submission._wake_helpers()
            self.rounds.set_alarm(retries.PATIENCE_SECONDS)

    @transition
    def withdraw(self, agenda: Agenda, attempt: Attempt) -> bool:
        is_unclaimed = not attempt.ended and not attempt.is_claimed
        return is_unclaimed and self.settle_now(agenda, attempt, None, CancelledError(), 0.0, True)

    def cancel_now(self, agenda: Agenda, record: Record) -> bool:
        if record.state is ENDED or record.has_started or not record.submission._ticket:
            return False
        if record.state is PLACED:
            self.handovers.remove(record, is_abandoned=True)
            self.ledger.close(record, CancelledError(), is_cancelled=True)
        if not self._end(agenda, record, None, None, True):
            self.rounds.run(agenda)
        return True

    cancel = transition(cancel_now)

    def _end(
        self, agenda: Agenda, record: Record, result: Any, error: BaseException | None, is_cancelled: bool
    ) -> bool:
        """True if it has dependents, which are told next, and only then is more work offered."""
        state, record.state = record.state, ENDED
        if state is WAITING or state is READY:
            self.placer.discard(record)
            for each in record.awaited or ():
                each._remove_dependent(record)
            record.awaited = None
            if record.arrays is not None:
                record.arrays.release()
            if self.placer.graph is not None and record.is_enqueued:
                self.placer.graph._note(record)
        submission = record.submission
        del record.submission
        record.arrays = None
        dependents = submission._end(result, error, is_cancelled)
        if dependents:
            agenda.append(partial(dependencies.pass_on, submission, dependents, self))
        if submission._done_callbacks:
            submission._callback_thread = threading.get_ident()
            submission._wake_waiters()
            agenda.append_last(partial(self._call_back, submission))
        else:
            self._retire(submission)
        return bool(dependents)

    def _note_failure(self, submission: Submission[Any], origin: str, error: BaseException) -> None:
        submission._origin = origin
        if isinstance(error, Exception):
            submission._failure = self.failures.add(Failure(origin, error))

    def _call_back(self, submission: Submission[Any], agenda: Agenda) -> None:
        try:
            submission._invoke_callbacks()  # type: ignore[attr-defined]
        finally:
            submission._done_callbacks.clear()
            self._retire(submission)

    def _retire(self, submission: Submission[Any]) -> None:
        submission._parent = None
        del self.open[submission]
        submission._has_called_back = True
        submission._wake_waiters()


def _prepare(record: Record) -> Iterator[BaseException | None]:
    # A generator's frame forgets its caller, so the traceback keeps no input alive through the frames above.
    try:
        yield record.context.copy().run(record.prepare)
    except BaseException as error:
        del record
        yield error
