"""The transitions by which a call enters its scheduler, and by which a caller that waits leaves it."""

from __future__ import annotations

import threading
from concurrent.futures import CancelledError
from functools import partial

from dselect.core import dependencies
from dselect.core.agenda import Agenda
from dselect.core.callers import Caller
from dselect.core.interrupts import exposed
from dselect.core.lifecycle import OPEN, Phase
from dselect.core.record import Record
from dselect.core.scheduler import Scheduler, transition
from dselect.core.selection import ENDED

# Their records take 2 GB, or twice that in a thread pool's queue.
MAX_UNFINISHED_TASKS = 1 << 20


@transition
def try_place(scheduler: Scheduler, agenda: Agenda, record: Record, runs_here: bool) -> bool:
    """Offer a caller's task once. With `runs_here`, the caller runs it if the resource is idle and allows."""
    if scheduler.phase is not OPEN:
        scheduler.check_open()
    placer, rounds = scheduler.placer, scheduler.rounds
    if placer.ready.lane_of or placer.callers.uncollected:
        rounds.run_for(agenda, record)
    else:
        placer.offer(agenda, record, record.eligible)
    if (candidate := record.candidate) is None:
        return False
    if runs_here and candidate.in_flight == 1 and (turn := candidate.backend.caller_turn(candidate.target)):
        if attempt := scheduler.handovers.take_over(agenda, record, candidate):
            agenda.append_last(lambda _: exposed(attempt.execute, turn))
    elif placer.graph is not None and candidate.in_flight > candidate.concurrency:
        rounds.run(agenda, passes_refused=False)
    if scheduler.handovers.to_fill:
        scheduler.handovers.fill(agenda)
    return True


@transition
def enqueue(scheduler: Scheduler, agenda: Agenda, record: Record) -> None:
    """Accept a task, to be placed when it is ready."""
    scheduler.check_open()
    if len(scheduler.open) >= MAX_UNFINISHED_TASKS:
        raise RuntimeError(
            f"this {scheduler.name} has {MAX_UNFINISHED_TASKS:,} unfinished tasks, which is the limit, so "
            f"task {record.name!r} was not accepted: wait for some results before enqueueing more"
        )
    record.is_enqueued = True
    record.can_wait |= scheduler.plans_nested_work
    scheduler.admit(record.submission)
    if (graph := scheduler.placer.graph) is not None:
        graph._note(record)
    if record.awaited is None:
        scheduler.queue_up(agenda, record)
        return
    for each in record.awaited:
        if not each._add_dependent(record):
            agenda.append(partial(dependencies.pass_on, each, [record], scheduler))
    if graph is not None:
        scheduler.rounds.run(agenda, passes_refused=False)


@transition
def join(scheduler: Scheduler, agenda: Agenda, record: Record, caller: Caller) -> None:
    """Let a caller's task wait for a place."""
    scheduler.check_open()
    placer = scheduler.placer
    if caller.is_coroutine:
        placer.restore(caller.thread)
    elif caller.thread in placer.callers.on_thread:
        placer.pass_over(caller.thread)  # Its coroutines cannot move while it blocks.
    placer.callers.add(record, caller)
    scheduler.queue_up(agenda, record)


@transition
def collect(scheduler: Scheduler, agenda: Agenda, record: Record, caller: Caller) -> bool:
    """True if a woken caller's task has a place. That is then final, but for a launcher on its loop."""
    placer, callers = scheduler.placer, scheduler.placer.callers
    if caller.is_coroutine and placer.restore(caller.thread):
        scheduler.rounds.run(agenda, passes_refused=False)
    if caller.error is not None:
        raise caller.error
    if record in callers.uncollected:
        if not record.is_launcher:  # Callers may wake in any order, but their tasks start in this one.
            for earlier in callers.uncollected_up_to(record):
                scheduler.confirm(agenda, earlier)
        elif not caller.is_coroutine or caller.thread != threading.get_ident():
            scheduler.confirm(agenda, record)
        scheduler.rounds.follow_up(agenda)
    return not placer.awaits_first_place(record)


@transition
def time_out(scheduler: Scheduler, agenda: Agenda, record: Record, error: Exception) -> None:
    if scheduler.placer.awaits_first_place(record):
        scheduler.placer.turn_away(record, error)


@transition
def leave(scheduler: Scheduler, agenda: Agenda, record: Record) -> None:
    """A caller has been interrupted, cancelled or turned away, and will never see its submission."""
    placer = scheduler.placer
    if record in placer.callers.of:
        placer.turn_away(record, CancelledError())
        placer.restore(threading.get_ident())
        scheduler.rounds.run(agenda, passes_refused=False)
    elif record.state is not ENDED and not record.submission._ticket:
        record.drop()
    else:
        scheduler.cancel_now(agenda, record)


@transition
def stop_accepting(scheduler: Scheduler, agenda: Agenda) -> bool:
    """Turn away new and waiting callers. False if there is nothing left to close."""
    if scheduler.phase in (Phase.NEW, Phase.OPEN):
        scheduler.phase = Phase.CLOSING
        for record in list(scheduler.placer.callers.of):
            scheduler.placer.turn_away(record, RuntimeError(f"this {scheduler.name} {scheduler.phase.value}"))
        scheduler.rounds.run(agenda, passes_refused=False)
    return scheduler.phase is Phase.CLOSING
