"""What a trace keeps. A record holds no argument, result or exception."""

from typing import NamedTuple

from dselect.core.backend import BackendBase
from dselect.core.selection import Candidate


class TaskRecord(NamedTuple):
    """One attempt at a task."""

    policy_index: int
    resource_index: int
    task: str
    shapes: tuple[tuple[int, ...], ...]
    submitted_at: float
    ended_at: float
    seconds: float
    predicted_seconds: float | None
    transfer_seconds: float
    error_type: type[BaseException] | None
    order: int = 0
    """The same for each attempt at one call, and unique in the process."""
    inputs: tuple[int, ...] = ()
    """The `order` of each call that it had to wait for."""


class MoveRecord(NamedTuple):
    """One array crossing one link."""

    policy_index: int
    source: str | None
    """A resource's name, or None for the host."""
    target: str | None
    nbytes: int
    started_at: float
    ended_at: float
    is_eviction: bool
    error_type: type[BaseException] | None
    task: str
    order: int


def keeps_real_time(candidate: Candidate) -> bool:
    return type(candidate.backend).read_clock is BackendBase.read_clock
