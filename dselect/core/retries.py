"""Which failed tasks run again, and where they may go."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from dselect.core import lifecycle
from dselect.core.failures import ask
from dselect.core.job import Job
from dselect.core.selection import Candidate, Request
from dselect.core.submission import Submission


class Retry(NamedTuple):
    request: Request
    submission: Submission[Any]
    tried: tuple[Candidate, ...]

    def offer(self, awake: Sequence[Candidate]) -> Sequence[Candidate]:
        """Those with room among the untried, or else among all but the latest to fail, or else that one."""
        others = (
            [c for c in awake if c not in self.tried]
            or [c for c in awake if c is not self.tried[-1]]
            or awake
        )
        with_room = [c for c in others if c.in_flight < c.capacity]
        # A nested task's parent may be holding the capacity, and waiting for it.
        return with_room or (others if self.submission._parent is not None else ())


def retry_after(job: Job, error: BaseException, is_fault: bool) -> Retry | None:
    request = job.request
    if (
        isinstance(error, Exception)
        and not request.is_launcher
        and len(job.tried) < request.task.retries
        and not lifecycle.exiting
        and ask(request.task.should_retry, error, is_fault)
    ):
        return Retry(request.renewed(), job.submission, (*job.tried, job.candidate))
    return None
