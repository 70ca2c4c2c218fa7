"""The one record of a task, from its call to its end."""

from __future__ import annotations

import contextvars
import itertools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from dselect.core import staging
from dselect.core.agenda import Agenda
from dselect.core.context import local
from dselect.core.options import Work, as_work
from dselect.core.resources import ResourceSet
from dselect.core.screening import Screen
from dselect.core.selection import ENDED, READY, RUNNING, UNKNOWN_KEY, WAITING, Candidate, Request
from dselect.core.sorted_set import Entry
from dselect.core.submission import Submission
from dselect.core.task import Task

next_order = itertools.count(1).__next__


class Owner(Protocol):
    """What a record, or the end of one of its inputs, asks of its scheduler."""

    resources: ResourceSet
    screen: Screen

    def cancel(self, record: Record) -> bool: ...

    def unblock(self, record: Record) -> Callable[[], None] | None: ...

    def take_input(self, agenda: Agenda, record: Record, ended: Submission[Any]) -> None: ...

    def offer_waiting(self, agenda: Agenda) -> None: ...

    def report_move(self, record: Record, move: staging.MoveReport) -> None: ...


class Record(Request):
    """Once its scheduler has it, it changes only under that one's lock, but for `prepare`."""

    __slots__ = (
        "awaited", "caller_states", "context", "entry", "failed_at", "free_at", "is_nested",
        "met_fault", "owner", "placed_at", "submission", "tried",
    )  # fmt: skip

    entry: Entry[Record]
    """How it stands in the ready queue, or among a resource's unstarted tasks. Only while it is there."""
    placed_at: float
    free_at: float
    """When it reached the front of a resource that serves in order."""
    failed_at: float
    met_fault: bool
    """Whether its latest failure was the device's."""

    def __init__(self, owner: Owner, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.owner = owner
        self.task = task
        self.args = args
        self.kwargs = kwargs
        self.state = READY
        self.order = next_order()
        self.rank = 0.0
        self.is_enqueued = False
        self.waited_for = ()
        self.tried: tuple[Candidate, ...] = ()
        """Where earlier attempts failed."""
        self.awaited: dict[Submission[Any], None] | None = None
        """The inputs that it has yet to take."""
        self.candidate = self.arrays = None
        self.memo = self.predicted_seconds = self.explanation = self.variant = None
        self.is_launcher = not isinstance(task, Task)
        if not self.is_launcher:
            options, name = task.call_options, task.name
            self.priority, self.work, self._key = options.priority, options.work, None
        elif callable(task):
            self.priority, self.work, self._key, name = 0, None, UNKNOWN_KEY, self.name
        else:
            raise TypeError(f"cannot submit {task!r}: give a Task, or a function that takes the resource")
        parent = local.parent
        self.submission: Submission[Any] = Submission(self, name, self.order, parent)
        self.is_nested = parent is not None
        """Whether a task or callback may be waiting for it, with the very capacity that it would wait for."""
        self.can_wait = not self.is_nested
        self.context = _callers_context()
        resources = owner.resources
        self.caller_states: Mapping[int, Any] | None = (
            resources.caller_states() if resources.backends_with_caller_state else None
        )

    def prepare(self) -> None:
        """Run a `Task`'s functions of its arguments, so that their errors come whatever the policy."""
        task, args, kwargs = self.task, self.args, self.kwargs
        if task.prepare_call is not None:
            args, kwargs, self.work, self._key = task.prepare_call(args, kwargs)
            self.args, self.kwargs = args, kwargs
        else:
            if task.work is not None:
                self.work = _checked_work(task, task.work(*args, **kwargs))
            self._key = UNKNOWN_KEY if task.key is None else _checked_key(task, task.key(*args, **kwargs))
        if staging.has_arrays(task, args, kwargs):
            self.arrays = staging.call_arrays(task, args, kwargs, partial(self.owner.report_move, self))
        self.owner.screen.by_arguments(self)

    def make_entry(self) -> Entry[Record]:
        """By priority; then retries, which have had their wait; then by rank; then by age.

        No rank lets it pass an older task that `submit` has placed, which has none and would starve.
        """
        turn = 0 if self.candidate is None else min(self.order, self.candidate.latest_submitted + 1)
        self.entry = (-self.priority, not self.tried, turn, -self.rank, self.order), self
        return self.entry

    def drop(self) -> None:
        """End a call that was never accepted, without leaving its arguments to the garbage collector."""
        self.state, self.submission._record, self.arrays = ENDED, None, None

    @property
    def choice(self) -> tuple[Any, Any, Any, Any]:
        """All that the policy sets as it chooses."""
        return self.memo, self.predicted_seconds, self.explanation, self.variant

    @choice.setter
    def choice(self, choice: tuple[Any, Any, Any, Any]) -> None:
        self.memo, self.predicted_seconds, self.explanation, self.variant = choice

    def forget_choice(self) -> None:
        self.choice = None, None, None, None

    @property
    def inputs(self) -> Sequence[Request]:
        records = [each._record for each in self.unfinished_inputs()]
        return [each for each in records if isinstance(each, Record) and each.owner is self.owner]

    @property
    def dependents(self) -> Sequence[Request]:
        waiting = None if self.has_ended else self.submission._dependents
        return [each for each in list(waiting or ()) if each.owner is self.owner and each.state is WAITING]

    # For its submission.

    @property
    def has_started(self) -> bool:
        return self.state is RUNNING or bool(self.tried)

    def cancel(self) -> bool:
        return self.owner.cancel(self)

    def unblock(self) -> Callable[[], None] | None:
        return self.owner.unblock(self)

    def unfinished_inputs(self) -> Sequence[Submission[Any]]:
        return [each for each in list(self.awaited or ()) if not each.done()]


def _callers_context() -> contextvars.Context:
    """Less the mark of a running event loop, which would stop a task from running one of its own."""
    context = contextvars.copy_context()
    if context and (mark := getattr(sys.modules.get("sniffio"), "current_async_library_cvar", None)):
        context.run(mark.set, None)
    return context


def _checked_work(task: Task, value: Any) -> Work:
    if (work := as_work(value)) is None:
        raise TypeError(
            f"work of task {task.name!r} returned {value!r}: return a number or a tuple of numbers"
        )
    return work


def _checked_key(task: Task, key: Hashable) -> Hashable:
    try:
        hash(key)
    except TypeError as error:
        raise TypeError(
            f"key of task {task.name!r} returned an {error}: return numbers, strings or tuples of them"
        ) from None
    return key
