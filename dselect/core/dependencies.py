"""Submissions as inputs of tasks: finding them, and passing on how they ended."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dselect.core.agenda import Agenda
from dselect.core.failures import add_note
from dselect.core.record import Owner, Record
from dselect.core.selection import WAITING
from dselect.core.submission import Submission

NAMES_IN_EXPLANATION = 8


def await_inputs(record: Record) -> bool:
    """Note a task's inputs. False if all have succeeded, and their results are now its arguments."""
    inputs: Sequence[Submission[Any]] = record.task.call_options.after
    values = (*record.args, *record.kwargs.values()) if record.kwargs else record.args
    if values and Submission in map(type, values):
        inputs = [*[value for value in values if type(value) is Submission], *inputs]
    if not inputs:
        return False
    record.waited_for = tuple([each._order for each in inputs])
    record.submission._history.append(WaitedFor([each._name for each in inputs]))
    if awaited := {each: None for each in inputs if not has_succeeded(each)}:
        record.state, record.awaited = WAITING, awaited
        return True
    take_results(record)
    return False


def has_succeeded(submission: Submission[Any]) -> bool:
    return submission.done() and not submission.cancelled() and submission._exception is None


def has_failed(submission: Submission[Any]) -> bool:
    """Or been cancelled."""
    return submission.done() and not has_succeeded(submission)


def take_results(record: Record) -> None:
    """Put each input's result in its place among the arguments."""
    record.args = tuple([each._result if type(each) is Submission else each for each in record.args])
    for name, each in record.kwargs.items():
        if type(each) is Submission:
            record.kwargs[name] = each._result


def inherit_failure(record: Record, ended: Submission[Any]) -> BaseException | None:
    """The error of an input, which is now `record`'s too. `None` if the input was cancelled."""
    submission, error = record.submission, ended._exception
    what = "was cancelled" if ended.cancelled() else "failed"
    submission._history.append([f"it did not run, because its input {ended._name!r} {what}"])
    submission._failure, submission._origin = ended._failure, ended._origin
    if error is not None:
        add_note(error, f"{ended._origin}, so the tasks that depend on it did not run")
    return error


def pass_on(ended: Submission[Any], dependents: Iterable[Record], owner: Owner, agenda: Agenda) -> None:
    """Schedulers choose only once all dependents are ready, so that the most urgent gets the free place."""
    owners = {owner: None}
    for record in dependents:
        owners[record.owner] = None
        record.owner.take_input(agenda, record, ended)
    for each in owners:
        each.offer_waiting(agenda)


def with_dependents(submissions: Iterable[Submission[Any]]) -> set[Submission[Any]]:
    """These, and all that wait for them, however indirectly."""
    found, unvisited = set(), list(submissions)
    while unvisited:
        if (submission := unvisited.pop()) not in found:
            found.add(submission)
            waiting = [getattr(record, "submission", None) for record in list(submission._dependents or ())]
            unvisited += filter(None, waiting)
    return found


class WaitedFor(NamedTuple):
    names: list[str]

    def lines(self) -> list[str]:
        counts = Counter(self.names)
        shown = [f"{n} x {name!r}" if n > 1 else repr(name) for name, n in counts.items()]
        more = len(shown) - NAMES_IN_EXPLANATION
        return ["it waited for " + ", ".join(shown[:NAMES_IN_EXPLANATION]) + f" and {more} more" * (more > 0)]
