"""Takes each task through its states, one function for each transition, under its policy's one lock."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from dselect.core import dependencies, retries
from dselect.core.agenda import Agenda
from dselect.core.alarms import FIRST_GAP_SECONDS, Alarms, set_real_alarm
from dselect.core.attempt import Attempt
from dselect.core.callers import OFFER_SECONDS, Caller
from dselect.core.context import local
from dselect.core.errors import NoResourceError
from dselect.core.failures import Failure, Failures, drop_locals, log
from dselect.core.handovers import Handovers
from dselect.core.interrupts import exposed, shielded
from dselect.core.ledger import Ledger, Listener
from dselect.core.lifecycle import Phase
from dselect.core.placer import Chooser, Placer
from dselect.core.record import Record, next_order
from dselect.core.resources import ResourceSet
from dselect.core.selection import ENDED, PLACED, READY, WAITING
from dselect.core.staging import MoveReport
from dselect.core.submission import Submission

P = ParamSpec("P")
T = TypeVar("T")

# About 2 GB of records. A program that gets here is making tasks faster than they can ever run.
MAX_UNFINISHED_TASKS = 1 << 20

_OPEN = Phase.OPEN


class Hooks(Chooser, Listener, Protocol):
    pass


def transition(
    change: Callable[Concatenate[Scheduler, Agenda, P], T],
) -> Callable[Concatenate[Scheduler, P], T]:
    """Make `change` under the lock and safe from Ctrl-C, and then do what it left on its agenda."""

    def make(scheduler: Scheduler, /, *args: Any) -> Any:
        agenda = Agenda()
        try:
            with scheduler.lock:
                return change(scheduler, agenda, *args)  # type: ignore[call-arg]
        finally:
            agenda.run()

    return wraps(change)(lambda *args: shielded(make, *args))  # type: ignore[return-value]


class Scheduler:
    """It has no thread: tasks move on whichever thread submits one, ends one or rings an alarm."""

    resources: ResourceSet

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
            policy, self.ledger, self.handovers, plans=plans, accept=self._accept, reject=self._reject
        )
        self.instant: float | None = None
        """The time while waiting tasks are offered. If it moved, a later one could win by a microsecond."""
        self._ready = self.placer.ready.lane_of
        self._callers = self.placer.callers
        self._alarms = Alarms(self)
        self._gap_seconds = FIRST_GAP_SECONDS

    def inherited_ticket(self) -> int:
        """Work submitted by this policy's own work shares its ticket. Zero for any other caller."""
        parent: Submission[Any] | None = local.parent
        return parent._ticket if parent is not None and parent in self.open else 0

    def check_open(self) -> None:
        # Work in flight may still submit the rest of itself while `close` waits for it.
        if self.phase is not _OPEN and not (self.phase is Phase.CLOSING and self.inherited_ticket()):
            raise RuntimeError(f"this {self.name} {self.phase.value}")

    def locked(self, function: Callable[..., T], *args: Any) -> T:
        with self.lock:
            return function(*args)

    def read_clock(self) -> float:
        return self.resources.candidates[0].backend.read_clock()

    # A call arrives.

    @transition
    def try_place(self, agenda: Agenda, record: Record, runs_here: bool) -> bool:
        """Offer a caller's task once, after those that are ahead of it."""
        if self.phase is not _OPEN:
            self.check_open()
        is_placed = self._offer_newcomer(
            agenda, record, partial(self.placer.offer, agenda, record, record.eligible)
        )
        candidate = record.candidate
        if candidate is not None:
            if (
                runs_here
                and candidate.in_flight == 1
                and (turn := candidate.backend.caller_turn(candidate.target))
            ):
                self._run_here(agenda, record, turn)
            elif self.placer.graph is not None and candidate.in_flight > candidate.concurrency:
                self._advance(agenda, looks_deep=False)
        self._follow_up(agenda)
        return is_placed

    @transition
    def join(self, agenda: Agenda, record: Record, caller: Caller) -> None:
        """Let a caller's task wait for a place."""
        self.check_open()
        if caller.is_coroutine:
            self.placer.welcome_back(caller.thread)
        elif caller.thread in self._callers.on_thread:
            self.placer.pass_over(caller.thread)  # Its coroutines cannot move while it blocks.
        self._callers.add(record, caller)
        self._queue_up(agenda, record)

    @transition
    def enqueue(self, agenda: Agenda, record: Record, inputs: list[Submission[Any]]) -> None:
        """Accept a task, to be placed when `inputs` have ended. Without any, it has been prepared."""
        self.check_open()
        if len(self.open) >= MAX_UNFINISHED_TASKS:
            raise RuntimeError(
                f"this {self.name} has {MAX_UNFINISHED_TASKS:,} unfinished tasks, which is the limit, so task "
                f"{record.name!r} was not accepted: wait for some results before enqueueing more"
            )
        record.is_enqueued = True
        self._admit(record.submission)
        if inputs:
            record.state, record.awaited = WAITING, dict.fromkeys(inputs)
            for each in record.awaited:
                if not each._add_dependent(record):
                    agenda.append(partial(dependencies.pass_on, each, [record], self))
        if self.placer.graph is not None:
            self.placer.graph._note(record)
        if not inputs:
            self._queue_up(agenda, record)
        elif self.placer.graph is not None:
            self._advance(agenda, looks_deep=False)

    def _queue_up(self, agenda: Agenda, record: Record) -> None:
        is_alone = not self._ready
        self.placer.add(record)
        if self._ready[record].is_planned or is_alone:
            self._advance(agenda, looks_deep=False)
        else:
            self._offer_newcomer(agenda, record, partial(self.placer.offer_queued, agenda, record))
            self._follow_up(agenda)

    def _offer_newcomer(self, agenda: Agenda, record: Record, offer: Callable[[], bool | None]) -> bool:
        if not (self._ready or self._callers.offers):
            return bool(offer())
        try:
            self.instant = self.read_clock()
            is_queued = record in self._ready
            if record.can_wait and (
                self._callers.offers or record.priority <= self.placer.ready.highest_priority()
            ):
                self.placer.offer_waiting(agenda, looks_deep=False)
            return bool(offer()) if not is_queued or record in self._ready else True
        finally:
            self.instant = None

    # From waiting to ready.

    def take_input(self, agenda: Agenda, record: Record, ended: Submission[Any]) -> None:
        """One of `record`'s inputs has ended. `go_on` follows."""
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
        try:
            exposed(record.context.copy().run, record.prepare)
        except BaseException as error:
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
                record.can_wait = not record.is_nested
                if self.placer.graph is not None:
                    self.placer.graph._note(record)
                self.placer.add(record)
                record.submission._wake_waiters()
                if record.is_nested or self.placer.has_refused:  # Those ahead of it may be going nowhere.
                    agenda.append(partial(self._offer_late, record))

    def go_on(self, agenda: Agenda) -> None:
        with self.lock:
            self._advance(agenda, looks_deep=True)

    def _offer_late(self, record: Record, agenda: Agenda) -> None:
        with self.lock:
            if record in self._ready and not self._ready[record].is_planned:
                self._offer_newcomer(agenda, record, partial(self.placer.offer_queued, agenda, record))
                self._follow_up(agenda)

    # From ready to placed.

    @transition
    def collect(self, agenda: Agenda, record: Record, caller: Caller, is_on_its_thread: bool) -> bool:
        """A caller has woken. True if its task has a place, which is now final unless it is a launcher that
        must first get off the event loop."""
        if caller.error is not None:
            raise caller.error
        if caller.is_coroutine and self.placer.welcome_back(caller.thread):
            self._advance(agenda, looks_deep=False)
        if record in self._callers.offers:
            if not record.is_launcher:  # Coroutines may wake in any order, but their tasks start in this one.
                for earlier in self._callers.offers_to(caller.thread):
                    if not earlier.is_launcher and not self._callers.of[earlier].wakeup.is_abandoned():
                        self._accept(agenda, earlier)
                    if earlier is record:
                        break
            elif not (caller.is_coroutine and is_on_its_thread):
                self._accept(agenda, record)
            self._follow_up(agenda)
        return caller.error is None and record.state is not READY

    @transition
    def leave(self, agenda: Agenda, record: Record) -> None:
        """A caller has been interrupted, cancelled or timed out, and will never see its submission."""
        if record not in self._callers.of:
            self._cancel(agenda, record)
            return
        self._turn_away(record, CancelledError())
        self.placer.welcome_back(threading.get_ident())
        self._advance(agenda, looks_deep=False)

    @transition
    def time_out(self, agenda: Agenda, record: Record, error: Exception) -> None:
        if record.state is READY and record in self._callers.of:
            self._turn_away(record, error)

    @transition
    def turn_callers_away(self, agenda: Agenda) -> bool:
        """Begin to close. False if there is nothing left to close."""
        if self.phase in (Phase.NEW, Phase.OPEN):
            self.phase = Phase.CLOSING
            for record in list(self._callers.of):
                self._turn_away(record, RuntimeError(f"this {self.name} {self.phase.value}"))
            if self._ready:
                self._advance(agenda, looks_deep=False)
        return self.phase is Phase.CLOSING

    def _turn_away(self, record: Record, error: Exception) -> None:
        if record.state is PLACED:
            self.placer.take_back(record)
        self.placer.discard(record)
        if (caller := self._callers.remove(record)) is not None:
            record.drop()
            caller.error = error
            caller.wakeup.send()

    def _admit(self, submission: Submission[Any]) -> None:
        parent = submission._parent
        submission._ticket = parent._ticket if parent is not None and parent in self.open else next_order()
        self.open[submission] = None

    def _accept(self, agenda: Agenda, record: Record) -> None:
        submission = record.submission
        if not submission._ticket:
            self._admit(submission)
            if self._callers.of and (caller := self._callers.remove(record)) is not None:
                caller.wakeup.send()
        assert record.candidate is not None
        self.handovers.add(agenda, record, record.candidate)
        if submission._wakeups:
            submission._wake_waiters()
        if record.tried and record.candidate.in_flight > record.candidate.concurrency:
            self._set_alarm(retries.PATIENCE_SECONDS)

    def _reject(self, agenda: Agenda, record: Record, error: Any) -> None:
        """Fail a task that has no place, or turn its caller away."""
        if record in self._callers.of:
            self._turn_away(record, error)
        else:
            record.submission._failure = self.failures.add(Failure(record.name, None, error))
            self._end(agenda, record, None, error, False)

    def _advance(self, agenda: Agenda, *, looks_deep: bool) -> None:
        """Offer what waits, and hand over what can start."""
        graph = self.placer.graph
        if self._ready or (graph is not None and (graph._changes or self.handovers.unstarted)):
            try:
                self.instant = self.read_clock()
                self.placer.offer_waiting(agenda, looks_deep=looks_deep)
            finally:
                self.instant = None
        self._follow_up(agenda)

    def _follow_up(self, agenda: Agenda) -> None:
        if self.handovers.to_fill:
            self.handovers.fill(agenda)
        graph = self.placer.graph
        if graph is not None and graph._replan_seconds < math.inf:
            self._set_alarm(graph._replan_seconds)
            graph._replan_seconds = math.inf
        if self._ready:
            is_stuck = graph is not None and not self.handovers.attempts
            if self.placer.has_refused or self.ledger.health.suspects or is_stuck:
                self._set_alarm(self._gap_seconds)
            elif self._callers.offers and self._callers.hold_up_others(len(self._ready)):
                self._set_alarm(OFFER_SECONDS)

    # Time passes.

    def wake(self) -> None:
        """Not an offer on this thread, which may be inside a hook, or hold a lock that hooks take."""
        with self.lock:
            if self._ready or (self.placer.graph is not None and self.handovers.unstarted):
                self.placer.credit = math.inf
                self._set_alarm(0.0)

    def _set_alarm(self, seconds: float) -> None:
        # A caller that waits cannot move a virtual clock.
        clock = self.resources.candidates[0].backend
        self._alarms.ring_in(
            seconds, clock.read_clock(), set_real_alarm if self._callers.of else clock.set_alarm
        )

    def has_waiting_tasks(self) -> bool:
        return bool(self._ready or self.handovers.unstarted)

    @transition
    def fail_ready_tasks(self, agenda: Agenda, error: Exception) -> None:
        for record in list(self._ready):
            self._reject(agenda, record, error)

    @transition
    def hear_alarm(self, agenda: Agenda) -> None:
        if self.phase is Phase.FORKED:
            return
        patience_seconds = self.placer.recall_retries(self.resources.candidates)
        placements = self.placer.placements
        if self._ready:
            self._gap_seconds *= 2
        self._advance(agenda, looks_deep=True)
        if self.placer.placements > placements or not self._ready:
            self._gap_seconds = FIRST_GAP_SECONDS
            self._follow_up(agenda)
        self._gap_seconds = min(self._gap_seconds, 1e9)
        self._set_alarm(patience_seconds)

    # From placed to running.

    def claim(self, attempt: Attempt) -> bool:
        return shielded(self._claim, attempt)

    def _claim(self, attempt: Attempt) -> bool:
        with self.lock:
            if attempt.ended or attempt.is_claimed:
                return False
            self.handovers.claim(attempt)
            return True

    @transition
    def note_arrays(self, agenda: Agenda, attempt: Attempt, have_arrived: bool) -> bool:
        if not attempt.ended:
            self.handovers.note_arrays(attempt, have_arrived)
        return not attempt.ended

    def report_move(self, record: Record, move: MoveReport) -> None:
        with self.lock:
            self.ledger.report_move(record, move)

    @transition
    def hasten(self, agenda: Agenda, record: Record) -> bool:
        """A task or callback is about to wait for `record`, which must then not wait for it."""
        if record in self._ready and not record.is_nested and self.inherited_ticket():
            record.is_nested, record.can_wait = True, False
            self.placer.offer_queued(agenda, record)
            self._follow_up(agenda)
            return True
        candidate, serving = record.candidate, local.serving
        if record.state is ENDED or record.is_launcher or candidate is None or serving is None:
            return False
        return (
            candidate.can_take_back
            and candidate.target is serving[0]
            and self._run_here(agenda, record, serving[1])
        )

    def _run_here(self, agenda: Agenda, record: Record, turn: Any) -> bool:
        assert record.candidate is not None
        earlier = self.handovers.attempts.get(record)
        if earlier is not None and earlier.start in agenda:  # The back end has not even seen it.
            agenda.remove(earlier.start)
            earlier.is_bringing = False
        attempt = self.handovers.take_over(record, record.candidate)
        if attempt is not None:
            agenda.append_last(lambda _: exposed(attempt.execute, turn))
        return attempt is not None

    # To the end.

    def settle(
        self, attempt: Attempt, result: Any, error: BaseException | None, seconds: float, is_cancelled: bool
    ) -> bool:
        """Count the end of `attempt`, then end its task or retry it. False if it had already ended."""
        if isinstance(error, Exception):
            drop_locals(error)
        if (agenda := attempt.agenda_here()) is None:
            return self._settle_now(attempt, result, error, seconds, is_cancelled)
        return shielded(self.locked, self._settle, agenda, attempt, result, error, seconds, is_cancelled)

    def _settle(
        self,
        agenda: Agenda,
        attempt: Attempt,
        result: Any,
        error: BaseException | None,
        seconds: float,
        is_cancelled: bool,
    ) -> bool:
        if attempt.ended:
            return False
        record, candidate = attempt.record, attempt.candidate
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
                submission._started = True
                self._queue_again(agenda, record)
                return True
            submission._failure = self.failures.add(Failure(record.name, candidate.name, error))
        if not self._end(agenda, record, result, error, is_cancelled):
            self._advance(agenda, looks_deep=True)
        return True

    _settle_now = transition(_settle)

    @transition
    def refuse(self, agenda: Agenda, attempt: Attempt, reason: str) -> bool:
        if attempt.ended:
            return False
        record = attempt.record
        try:
            self.resources.rule_out(record, {attempt.candidate: reason})
        except NoResourceError as error:
            return self._settle(agenda, attempt, None, error, 0.0, False)
        self.placer.take_back(record)
        self._queue_again(agenda, record)
        return True

    def _queue_again(self, agenda: Agenda, record: Record) -> None:
        record.state, record.candidate, record.can_wait = READY, None, False
        record.forget_choice()
        self.placer.add(record)
        self._advance(agenda, looks_deep=True)
        if record in self._ready:
            self._offer_late(record, agenda)
        if record in self._ready:
            record.submission._wake_waiters()
            self._set_alarm(retries.PATIENCE_SECONDS)

    @transition
    def withdraw(self, agenda: Agenda, attempt: Attempt) -> bool:
        is_unclaimed = not attempt.ended and not attempt.is_claimed
        return is_unclaimed and self._settle(agenda, attempt, None, CancelledError(), 0.0, True)

    def _cancel(self, agenda: Agenda, record: Record) -> bool:
        if record.state is ENDED or record.submission._started or not record.submission._ticket:
            return False
        if record.state is PLACED:
            self.handovers.remove(record, is_abandoned=True)
            self.ledger.close(record, CancelledError(), is_cancelled=True)
        if not self._end(agenda, record, None, None, True):
            self._advance(agenda, looks_deep=True)
        return True

    cancel = transition(_cancel)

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
            submission._wake_waiters()
            agenda.append_last(partial(self._call_back, submission))
        else:
            self._retire(submission)
        return bool(dependents)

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
