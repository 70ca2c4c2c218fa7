"""Which failed tasks run again, where they would rather go, and how long they wait for that."""

from __future__ import annotations

from collections.abc import Sequence

from dselect.core import lifecycle
from dselect.core.failures import ask
from dselect.core.record import Record
from dselect.core.selection import Candidate

# A resource that has ended nothing for this long, and for this many of its usual tasks, may be hung.
PATIENCE_SECONDS = 1.25
PATIENCE_TASKS = 8
LONGEST_PATIENCE_SECONDS = 60.0


def should_retry(record: Record, error: BaseException, is_fault: bool) -> bool:
    return (
        isinstance(error, Exception)
        and not record.is_launcher
        and len(record.tried) < record.task.retries
        and not lifecycle.exiting
        and ask(record.task.should_retry, error, is_fault)
    )


def preferred(record: Record, awake: Sequence[Candidate]) -> tuple[Candidate, ...]:
    """The untried resources, or else all but the latest to fail, or else that one."""
    untried = [each for each in awake if each not in record.tried]
    return tuple(untried or [each for each in awake if each is not record.tried[-1]] or awake)


def patience_left_seconds(record: Record, awaited: Sequence[Candidate]) -> float:
    """How much longer a retry waits for `awaited`, before it would rather go back to where it failed.

    Going back may waste the attempt, so it waits the longer the more that place looks broken.
    """
    failures = record.tried[-1].failures_in_a_row
    if failures and record.met_fault and len(record.tried) == record.task.retries:
        patience = LONGEST_PATIENCE_SECONDS
    else:
        patience = min(PATIENCE_SECONDS * max(failures, 1) ** 2, LONGEST_PATIENCE_SECONDS)
    ends_at = max(
        max(each.progressed_at, record.failed_at) + PATIENCE_TASKS * each.busy_seconds / (each.completed or 1)
        for each in awaited
    )
    return ends_at + patience - awaited[0].backend.read_clock()
