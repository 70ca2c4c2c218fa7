"""What a policy sees: candidates, requests, and reports of how its choices turned out."""

from __future__ import annotations

import copy
import enum
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from dselect.core import keys

if TYPE_CHECKING:
    from dselect.core.backend import BackendBase
    from dselect.core.job import Job
    from dselect.core.task import Task, Work


class Report(enum.Flag):
    """The reports that a policy needs, or that a back end can give."""

    SUBMISSION = enum.auto()
    COMPLETION = enum.auto()
    TIME = enum.auto()


@dataclass(eq=False, slots=True, repr=False)
class Candidate:
    """One of a policy's resources. The same object stands for it throughout; policies only read it."""

    resource: Any
    name: str
    index: int
    concurrency: int
    """How many tasks it runs at once."""
    identity: str
    """Its model and driver, under which timings are stored."""
    silicon: int
    """Equal for resources that share one processor, and so slow each other."""
    in_flight: int = 0

    # The rest belongs to the core.
    target: Any = field(kw_only=True)
    backend: BackendBase = field(kw_only=True)
    kind: str = field(kw_only=True)
    capacity: float = field(kw_only=True)
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    busy_seconds: float = 0.0
    behind: OrderedDict[Job, None] = field(default_factory=OrderedDict)
    """The jobs in flight beyond `concurrency`, oldest first."""

    def __repr__(self) -> str:
        return f"<Candidate {self.name!r} with {self.in_flight} in flight>"


class Request:
    """One call that is looking for a resource. A waiting `submit` offers the same request again."""

    __slots__ = (
        "_key", "args", "candidates", "eligible", "explanation", "is_launcher", "job", "kwargs",
        "memo", "predicted_seconds", "refusals", "task", "work",
    )  # fmt: skip

    eligible: tuple[Candidate, ...]
    """Every resource that can run the task, whether or not it has room now."""
    refusals: dict[Candidate, str]
    candidates: Sequence[Candidate]
    """The eligible resources that have room, in order."""

    def __init__(self, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_launcher: bool) -> None:
        self.task = task
        self.args = args
        self.kwargs = kwargs
        self.is_launcher = is_launcher
        self.job: Job | None = None
        """Set from placement until the job ends, so that an interrupted caller can find it."""
        self.memo: Any = None
        self.predicted_seconds: float | None = None
        self.explanation: Callable[[], str] | None = None
        self.work: Work | None = None
        self._key: Any = _UNKNOWN
        # The user's functions run now, so that their errors reach the caller whatever the policy.
        if not is_launcher:
            if task.work is not None:
                self.work = _checked_work(task, task.work(*args, **kwargs))
            if task.key is not None:
                self._key = _checked_key(task, task.key(*args, **kwargs))

    @property
    def name(self) -> str:
        return keys.launcher_name(self.task) if self.is_launcher else str(self.task.name)

    @property
    def family(self) -> Hashable:
        """Equal for tasks that share their timings."""
        return keys.launcher_family(self.task) if self.is_launcher else (self.task.name, self.task.version)

    @property
    def key(self) -> Hashable:
        """Equal for the calls of one family that cost the same."""
        if self._key is _UNKNOWN:
            self._key = self._default_key()
        key: Hashable = self._key
        return key

    def transfer_bytes(self, candidate: Candidate) -> int:
        """How much would have to be sent to `candidate` before the task could start there."""
        return candidate.backend.bytes_to_transfer(candidate.target, self.args, self.kwargs)

    def renewed(self) -> Request:
        """The same call, without what the policy noted on it, for a retry."""
        request = copy.copy(self)
        request.job = request.memo = request.predicted_seconds = request.explanation = None
        return request

    def _default_key(self) -> Hashable:
        if self.is_launcher:
            _, args, kwargs = keys.unwrap(self.task)
            return self.family, keys.call_key(args + self.args, kwargs | self.kwargs)
        if self.work is None:
            return keys.call_key(self.args, self.kwargs)
        return keys.call_key(self.args, self.kwargs, scalars=False), self.work


class Outcome(NamedTuple):
    """One report. A tuple, because up to three are made for every task."""

    kind: Report
    candidate: Candidate
    request: Request
    seconds: float | None = None
    """The run time, without transfers or waiting behind other tasks."""
    error: BaseException | None = None
    """What the task raised; `concurrent.futures.CancelledError` if it was cancelled."""
    transfer_seconds: float = 0.0
    transfer_bytes: int = 0
    submitted_at: float = 0.0
    ended_at: float = 0.0


_UNKNOWN = object()


def _checked_work(task: Task, work: Any) -> Work:
    if isinstance(work, int | float | Real):
        return work  # type: ignore[return-value]
    if isinstance(work, tuple | list) and work and all(isinstance(n, int | float | Real) for n in work):
        return tuple(work)
    raise TypeError(f"work of task {task.name!r} returned {work!r}: return a number or a tuple of numbers")


def _checked_key(task: Task, key: Hashable) -> Hashable:
    try:
        hash(key)
    except TypeError as error:
        raise TypeError(
            f"key of task {task.name!r} returned an {error}: return numbers, strings or tuples of them"
        ) from None
    return key
