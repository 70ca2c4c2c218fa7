"""The base of every policy: all that a user calls, over the few hooks that an author writes."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, Final, ParamSpec, Protocol, Self, TypeVar, overload

from dselect.core.admission import Admission
from dselect.core.backend import BackendBase
from dselect.core.closing import Closer, SubmissionGroup
from dselect.core.executor import PolicyExecutor
from dselect.core.graph import Graph
from dselect.core.interrupts import shielded
from dselect.core.ledger import Watcher
from dselect.core.lifecycle import Phase
from dselect.core.lookahead import results_in_order
from dselect.core.resources import Capacity, ResourceOptions, Resources, ResourceSet, ResourceStats
from dselect.core.scheduler import Scheduler
from dselect.core.screening import Screen
from dselect.core.selection import Candidate, Outcome, Report, Request
from dselect.core.staging import MoveReport
from dselect.core.submission import Submission
from dselect.core.task import Task
from dselect.core.wakeups import loop_wakeup

P = ParamSpec("P")
R = TypeVar("R")


class Launcher(Protocol):
    """Any callable but a `Task`, so that a task with wrong arguments does not type-check as a launcher.

    Types have no "but", so this asks for a method that every object has, and that `Task` disowns.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def __sizeof__(self) -> int: ...


Runnable = Task | Callable[..., Any]

# Enough for a fast resource to stay busy while `imap` waits for a slow one's result.
LOOKAHEAD_PER_WORKER = 8


class Deferred(enum.Enum):
    DEFERRED = "DEFERRED"


DEFERRED: Final = Deferred.DEFERRED
"""Pass as `resources` to supply them later, through `initialize`."""


class PolicyBase(ABC):
    """Hands each task to one of its resources. A subclass says which, in `try_select_impl`.

    Args:
        resources: A list, or a mapping by name. `None` discovers them; `DEFERRED` waits for `initialize`.
        adapter: Maps each resource to the queue or executor inside it.
        backend: Custom back ends, tried before the built-in ones.
        capacity: The most tasks in flight on a resource: one number, or a mapping by name.
        submit_timeout: Seconds that `submit` may wait before `SubmitTimeoutError`.
    """

    reports: Report = Report(0)
    """The reports that `report_impl` receives. Resources that cannot give them are left out."""
    candidates: tuple[Candidate, ...] = ()
    """One for each resource, from `initialize_impl` on."""

    def __init__(
        self,
        resources: Resources | Deferred | None = None,
        *,
        adapter: Callable[[Any], Any] | None = None,
        backend: BackendBase | Sequence[BackendBase] | None = None,
        capacity: Capacity = None,
        submit_timeout: float | None = None,
    ) -> None:
        if submit_timeout is not None and not (isinstance(submit_timeout, Real) and submit_timeout >= 0):
            raise ValueError(f"submit_timeout must be seconds from 0, or None, not {submit_timeout!r}")
        backends = () if backend is None else backend if isinstance(backend, Sequence) else (backend,)
        self.__options = ResourceOptions(adapter, tuple(backends), capacity)
        self.__scheduler = Scheduler(self, plans=type(self).plan_impl is not PolicyBase.plan_impl)
        self.__admission = Admission(self.__scheduler, submit_timeout)
        self.__closer = Closer(self.__scheduler, self.close, self.close_impl)
        if resources is not DEFERRED:
            self.initialize(resources)

    # Hooks. All but `close_impl` are called under the policy's lock, and must not block.

    def initialize_impl(self) -> None:  # noqa: B027
        """Set up state, once `self.candidates` is known."""

    def exclude_impl(self, candidate: Candidate) -> str | None:
        """Why this policy will never choose `candidate`, if so. Asked once, after `initialize_impl`."""
        return None

    @abstractmethod
    def try_select_impl(self, request: Request) -> Candidate | None:
        """One of `request.candidates`, or `None` to refuse for now."""

    def plan_impl(self, graph: Graph) -> Iterable[Request]:
        """The enqueued tasks to offer to `try_select_impl` now, in order. A placed one may thereby move."""
        return graph.ready()

    def report_impl(self, report: Outcome) -> None:  # noqa: B027
        """Learn from one of the reports named in `reports`."""

    def report_move_impl(self, request: Request, move: MoveReport) -> None:  # noqa: B027
        """Learn from an array's move between memory spaces."""

    def close_impl(self) -> None:  # noqa: B027
        """Release what `initialize_impl` acquired, once all work has ended."""

    def wake(self) -> None:
        """Have the waiting tasks offered again, as `try_select_impl` may now answer differently."""
        shielded(self.__scheduler.locked, self.__scheduler.rounds.wake)

    def now(self) -> float:
        """The time in seconds on the back end's clock, which is virtual in a simulation."""
        instant = self.__scheduler.rounds.instant
        return self.__resources().candidates[0].backend.read_clock() if instant is None else instant

    def preview(self, look: Callable[[Request], R], task: Runnable, /, *args: Any, **kwargs: Any) -> R:
        """Call `look` under the lock with the request that this call would make, and place nothing."""
        record = self.__admission.record(task, args, kwargs)
        if record.awaited:
            record.drop()
            raise ValueError(f"task {record.name!r} cannot be previewed until its inputs have succeeded")

        def show() -> R:
            record.candidates = self.__scheduler.ledger.awake(record.eligible)
            return look(record)

        try:
            return shielded(self.__scheduler.locked, show)
        finally:
            record.drop()

    # Resources.

    def initialize(self, resources: Resources | None = None) -> None:
        """Supply the resources of a policy that was made with `DEFERRED`."""
        scheduler = self.__scheduler
        with scheduler.lock:
            if scheduler.phase is not Phase.NEW:
                raise RuntimeError(f"this {scheduler.name} {scheduler.phase.value}")
            scheduler.resources = made = ResourceSet(resources, self.__options, self.reports, scheduler.name)
            try:
                self.candidates = scheduler.rounds.candidates = made.candidates
                self.initialize_impl()
                scheduler.screen = Screen(made.candidates, self.exclude_impl)
            except BaseException:
                del scheduler.resources
                made.release()
                raise
            scheduler.ledger.subscribe(self.reports)
            scheduler.phase = Phase.OPEN
        self.__closer.note_resources()

    @property
    def resources(self) -> list[Any]:
        """The user's own resources, in order, without those that were left out."""
        return [candidate.resource for candidate in self.__resources().candidates]

    def stats(self) -> dict[str, ResourceStats]:
        """What each resource has been given and has done, by name."""
        return shielded(self.__scheduler.locked, self.__resources().stats)

    # Submitting. A `Submission` among a `Task`'s arguments stands for its result.

    def enqueue(self, task: Task[..., R], /, *args: Any, **kwargs: Any) -> Submission[R]:
        """Accept the task at once. It is placed when its inputs are ready and the policy takes it."""
        if not isinstance(task, Task):
            raise TypeError(
                f"enqueue takes a Task, not {task!r}: wrap a function with dselect.task(function), or give a "
                "launcher to submit, since it needs its caller's thread"
            )
        return self.__admission.enqueue(self.__admission.record(task, args, kwargs))

    @overload
    def try_submit(self, task: Task[..., R], /, *args: Any, **kwargs: Any) -> Submission[R] | None: ...
    @overload
    def try_submit(self, task: Launcher, /, *args: Any, **kwargs: Any) -> Submission[Any] | None: ...
    def try_submit(self, task: Runnable, /, *args: Any, **kwargs: Any) -> Submission[Any] | None:
        """Make one attempt, and never wait for a resource. `None` means that the task has not run."""
        return self.__admission.try_submit(self.__admission.record(task, args, kwargs))

    @overload
    def submit(self, task: Task[..., R], /, *args: Any, **kwargs: Any) -> Submission[R]: ...
    @overload
    def submit(self, task: Launcher, /, *args: Any, **kwargs: Any) -> Submission[Any]: ...
    def submit(self, task: Runnable, /, *args: Any, **kwargs: Any) -> Submission[Any]:
        """Wait until a resource takes the task, first come, first served."""
        return self.__admission.submit(self.__admission.record(task, args, kwargs))

    @overload
    def submit_and_wait(self, task: Task[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def submit_and_wait(self, task: Launcher, /, *args: Any, **kwargs: Any) -> Any: ...
    def submit_and_wait(self, task: Runnable, /, *args: Any, **kwargs: Any) -> Any:
        """Run the task, and return its result or raise its exception."""
        if isinstance(task, Task) and task.runs_on_caller and type(self).submit is PolicyBase.submit:
            return self.__admission.submit(
                self.__admission.record(task, args, kwargs), runs_here=True
            ).result()
        return self.submit(task, *args, **kwargs).result()

    @overload
    async def submit_async(self, task: Task[..., R], /, *args: Any, **kwargs: Any) -> Submission[R]: ...
    @overload
    async def submit_async(self, task: Launcher, /, *args: Any, **kwargs: Any) -> Submission[Any]: ...
    async def submit_async(self, task: Runnable, /, *args: Any, **kwargs: Any) -> Submission[Any]:
        """`submit` for asyncio and Trio. It neither blocks the event loop nor holds a thread."""
        submission = await self.__admission.submit_async(self.__admission.record(task, args, kwargs))
        try:
            await loop_wakeup().sleep(0)  # A loop of calls that never wait must still let others run.
        except BaseException:
            submission.cancel()
            raise
        return submission

    @overload
    async def submit_and_wait_async(self, task: Task[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    async def submit_and_wait_async(self, task: Launcher, /, *args: Any, **kwargs: Any) -> Any: ...
    async def submit_and_wait_async(self, task: Runnable, /, *args: Any, **kwargs: Any) -> Any:
        """`submit_and_wait` for asyncio and Trio. Cancelling it cancels the task, unless that has started."""
        submission = await self.__admission.submit_async(self.__admission.record(task, args, kwargs))
        try:
            await submission._wait_async()
        except BaseException:
            submission.cancel()
            raise
        return submission.result()

    @overload
    def imap(self, task: Task[..., R], /, *iterables: Iterable[Any]) -> Iterator[R]: ...
    @overload
    def imap(self, task: Launcher, /, *iterables: Iterable[Any]) -> Iterator[Any]: ...
    def imap(self, task: Runnable, /, *iterables: Iterable[Any]) -> Iterator[Any]:
        """Like `map`: results in order, taking arguments only a bounded way ahead of the reader."""
        self.__scheduler.check_open()
        if not iterables:
            raise TypeError("imap needs an iterable of arguments for each of the task's parameters")
        submissions = (self.submit(task, *args) for args in zip(*iterables, strict=False))
        return results_in_order(submissions, LOOKAHEAD_PER_WORKER * self.__workers())

    def executor(self) -> PolicyExecutor:
        """A `concurrent.futures.Executor` over `enqueue`. A plain function runs as a `cpu` task."""
        self.__scheduler.check_open()
        return PolicyExecutor(self.enqueue, self.__workers())

    def submission_group(self) -> SubmissionGroup:
        self.__resources()
        return SubmissionGroup(self.__scheduler)

    # Closing.

    def close(self) -> None:
        """Wait for all accepted work, log errors that nobody read, and release what the policy created."""
        self.__closer.close()

    async def aclose(self) -> None:
        """`close` for asyncio and Trio."""
        await self.__closer.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.__closer.interrupt()
        else:
            with self.__closer.interruptible():
                self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, Exception):
            with self.__closer.interruptible():
                await self.aclose()
        else:  # Cancelled, which is also how Ctrl-C reaches a coroutine.
            self.__closer.interrupt()

    @staticmethod
    def _watchers_of(policy: PolicyBase) -> list[Watcher]:
        """For traces. Static, so that a subclass's own attributes cannot get in its way."""
        return policy.__scheduler.ledger.watchers

    def __resources(self) -> ResourceSet:
        try:
            return self.__scheduler.resources
        except AttributeError:
            raise RuntimeError(f"this {self.__scheduler.name} {self.__scheduler.phase.value}") from None

    def __workers(self) -> int:
        return sum(candidate.concurrency for candidate in self.__resources().candidates)
