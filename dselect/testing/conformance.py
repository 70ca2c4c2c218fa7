"""What the conformance suites for policies and for back ends share."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, cast

from dselect.core.policy import PolicyBase
from dselect.core.record import Record
from dselect.core.scheduler import Scheduler
from dselect.core.submission import Submission


class Breach(Exception):
    """The subject of a check broke its contract."""


def require(condition: object, otherwise: str) -> None:
    """Not `assert`, so that the suites also work under `python -O`."""
    if not condition:
        raise Breach(otherwise)


class _Complaints(logging.Handler):
    """Collects the errors that the core logs about one class because it has no caller to raise them to."""

    def __init__(self, subject: str) -> None:
        super().__init__(logging.ERROR)
        self.subject = subject
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith(self.subject):
            self.messages.append(
                record.getMessage() + (f": {record.exc_info[1]!r}" if record.exc_info else "")
            )


@contextlib.contextmanager
def checking(subject: str, check: str) -> Iterator[None]:
    """Turns whatever goes wrong inside, raised or logged, into an AssertionError that names the check."""
    complaints = _Complaints(subject)
    logging.getLogger("dselect").addHandler(complaints)
    try:
        try:
            yield
        finally:
            # First, since an error in a hook is often the cause of whatever else went wrong.
            require(not complaints.messages, "; ".join(dict.fromkeys(complaints.messages)))
    except Exception as error:
        detail = str(error) if isinstance(error, Breach) else f"{type(error).__name__}: {error}"
        raise AssertionError(f"{subject} fails {check.replace('_', ' ').strip()!r}: {detail}") from error
    finally:
        logging.getLogger("dselect").removeHandler(complaints)


@contextlib.contextmanager
def closing(policy: PolicyBase, submissions: Sequence[Submission[Any]]) -> Iterator[None]:
    """Closes the policy, without waiting for jobs that a failed check has left in flight."""
    try:
        yield
    finally:
        for submission in submissions:
            submission.cancel()
            while (record := cast(Record | None, submission._record)) is not None:
                job = cast(Scheduler, record.owner).handovers.attempts.get(record)
                if job is None or not job.abandon(Breach("the check has ended")):
                    break
            if submission.done() and not submission.cancelled():
                submission.exception()  # Read, so that closing does not log it.
        policy.close()


def require_settled(policy: PolicyBase, expected_attempts: int) -> None:
    stats = policy.stats().values()
    in_flight, submitted = [each.in_flight for each in stats], sum(each.submitted for each in stats)
    require(
        not any(in_flight) and submitted == expected_attempts,
        f"after {expected_attempts} tasks had ended, stats() counted {submitted}, with {in_flight} in flight",
    )
