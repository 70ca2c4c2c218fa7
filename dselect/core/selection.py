"""What a policy sees: candidates, requests, and reports of how its choices turned out."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dselect.core import keys
from dselect.core.backend import BackendBase, Report
from dselect.core.sorted_set import SortedSet
from dselect.core.staging import CallArrays, Memory, Move
from dselect.core.task import Work

__all__ = ["Candidate", "Outcome", "Report", "Request", "State"]


class State(enum.Enum):
    """Where a task is in its life. A retry, or a task that is taken back from a resource, is ready again."""

    WAITING = "waiting for its inputs"
    READY = "ready"
    PLACED = "placed"
    RUNNING = "running"
    ENDED = "ended"


# Looking up an enum member is slow enough to show in an empty task's round trip.
WAITING, READY, PLACED, RUNNING, ENDED = State
UNKNOWN_KEY = object()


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
    memory: Memory | None = None
    """The same object for resources that share a memory space. `None` is the host's."""
    can_take_back: bool = False
    """Whether a task that is placed here can be moved until it starts."""

    # The rest belongs to the core.
    target: Any = field(kw_only=True)
    backend: BackendBase = field(kw_only=True)
    kind: str = field(kw_only=True)
    capacity: float = field(kw_only=True)
    read_clock: Callable[[], float] = field(kw_only=True)
    handover_limit: int | None = None
    handed_over: int = 0
    reserved: int = 0
    """Retries that failed here and wait for another place. They still count against `capacity`."""
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    failures_in_a_row: int = 0
    busy_seconds: float = 0.0
    progressed_at: float = 0.0
    """When it last ended a task, or stopped being idle."""
    unstarted: SortedSet[Any] = field(default_factory=SortedSet)
    """The placed tasks that can still be taken back, most urgent first."""
    latest_submitted: int = 0
    """The highest `order` that has been among them, of those that were not enqueued."""
    unstarted_retries: dict[Any, None] = field(default_factory=dict)
    """The unstarted tasks that have failed before, oldest first."""
    unstarted_nested: dict[Any, None] = field(default_factory=dict)
    """Those that another task may be waiting for, where there is a `memory`."""
    behind: OrderedDict[Any, None] = field(default_factory=OrderedDict)
    """The tasks in flight beyond `concurrency`, oldest first."""

    def __repr__(self) -> str:
        return f"<Candidate {self.name!r} with {self.in_flight} in flight>"


class Request(ABC):
    """One call, as a policy sees it. It is the same object in every offer and report."""

    __slots__ = (
        "_key", "args", "arrays", "can_wait", "candidate", "candidates", "eligible", "explanation",
        "is_enqueued", "is_launcher", "kwargs", "memo", "order", "predicted_seconds", "priority", "rank",
        "refusals", "state", "task", "variant", "waited_for", "work",
    )  # fmt: skip

    task: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_launcher: bool
    is_enqueued: bool
    """Whether its caller has the submission already, and so is not waiting for it to be placed."""
    state: State
    order: int
    """Grows with each call, and is unique in the process."""
    waited_for: tuple[int, ...]
    """The `order` of each of its inputs, finished or not."""
    priority: float
    rank: float
    can_wait: bool
    """If not, a refusal sends it to the least busy candidate."""
    work: Work | None
    arrays: CallArrays | None
    eligible: tuple[Candidate, ...]
    """Every resource that can run the task, whether or not it has room now."""
    refusals: Mapping[Candidate, str]
    candidates: Sequence[Candidate]
    """The eligible resources that have room, in order."""
    candidate: Candidate | None
    """Where it is placed now."""
    _key: Any

    # These are the policy's to set.
    memo: Any
    predicted_seconds: float | None
    explanation: Callable[[], str] | None
    variant: str | None

    @property
    def name(self) -> str:
        return keys.launcher_name(self.task) if self.is_launcher else str(self.task.name)

    @property
    def family(self) -> Hashable:
        """Equal for tasks that share their timings."""
        return keys.launcher_family(self.task) if self.is_launcher else (self.task.name, self.task.version)

    @property
    def key(self) -> Hashable:
        """Equal for the calls of one family that cost the same. `None` while inputs are missing."""
        if self._key is UNKNOWN_KEY:
            self._key = self._default_key()
        key: Hashable = self._key
        return key

    @property
    def is_ready(self) -> bool:
        """Whether it has all of its inputs, and no place."""
        return self.state is READY

    @property
    def has_ended(self) -> bool:
        return self.state is ENDED

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Request]:
        """The tasks of this policy that it is still waiting for."""

    @property
    @abstractmethod
    def dependents(self) -> Sequence[Request]:
        """The tasks of this policy that are waiting for it."""

    def variants(self, candidate: Candidate) -> tuple[str, ...]:
        """The names that `variant` may take there. None, for a task with one function for that kind."""
        return () if self.is_launcher else tuple(self.task.variants.get(candidate.kind, ()))

    def transfer_bytes(self, candidate: Candidate) -> int:
        """How much would have to be sent to `candidate` before the task could start there."""
        memory, nbytes = candidate.memory, self.backend_bytes(candidate)
        is_apart = memory is not None and not memory.is_shared
        if is_apart and not (nbytes or self.is_launcher or self.state is WAITING):
            nbytes = self.task.operand_bytes(self.args, self.kwargs)
        return nbytes + (0 if self.arrays is None else self.arrays.missing_bytes(memory))

    def backend_bytes(self, candidate: Candidate) -> int:
        """The part of that which the back end sends with the call, and reports as `transfer_bytes`."""
        if self.arrays is not None and self.task.staged and candidate.memory is not None:
            return 0
        return candidate.backend.bytes_to_transfer(candidate.target, self.args, self.kwargs)

    def moves(self, candidate: Candidate) -> Sequence[Move]:
        """Which arrays would have to cross which link between memory spaces."""
        return () if self.arrays is None else self.arrays.moves(candidate.memory)

    def prefetch(self, candidate: Candidate) -> None:
        """Start those moves for a ready task, without placing it."""
        if self.arrays is not None and self.state is READY:
            self.arrays.prefetch(candidate.memory)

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
    """What the task raised; `concurrent.futures.CancelledError` if it was cancelled, or taken back."""
    transfer_seconds: float = 0.0
    transfer_bytes: int = 0
    submitted_at: float = 0.0
    ended_at: float = 0.0
