"""The base of every policy: all that a user calls, over the few hooks that an author writes."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, Final, Self

from dselect.core import lifecycle
from dselect.core.admission import admit, admit_async, try_admit
from dselect.core.backend import BackendBase
from dselect.core.dispatcher import Dispatcher
from dselect.core.lifecycle import State
from dselect.core.lookahead import results_in_order
from dselect.core.resources import Capacity, Resources, ResourceStats, Roster, RosterOptions
from dselect.core.selection import Candidate, Outcome, Report, Request
from dselect.core.submission import Submission
from dselect.core.task import Task
from dselect.core.wakeups import loop_bell

Runnable = Task | Callable[..., Any]

# Enough for a fast resource to stay busy while `imap` waits for a slow one's result.
LOOKAHEAD_PER_WORKER = 8


class Deferred(enum.Enum):
    DEFERRED = "DEFERRED"


DEFERRED: Final = Deferred.DEFERRED
"""Pass as `resources` to supply them later, through `initialize`."""


class SubmissionGroup:
    """All that a policy has submitted."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for it, without raising tasks' errors. False if `timeout` came first."""
        if self._dispatcher.state is State.FORKED:
            self._dispatcher.check_open()
        return self._dispatcher.drain(timeout)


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
        self.__options = RosterOptions(adapter, tuple(backends), capacity)
        self.__submit_timeout = submit_timeout
        self.__roster: Roster | None = None
        self.__dispatcher = Dispatcher(self, self.__release)
        self._watchers = self.__dispatcher.watchers
        lifecycle.dispatchers.add(self.__dispatcher)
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

    def report_impl(self, report: Outcome) -> None:  # noqa: B027
        """Learn from one of the reports named in `reports`."""

    def close_impl(self) -> None:  # noqa: B027
        """Release what `initialize_impl` acquired, once all work has ended."""

    def wake(self) -> None:
        """Tell waiting callers that `try_select_impl` may now answer differently."""
        self.__dispatcher.wake()

    def now(self) -> float:
        """The time in seconds on the back end's clock, which is virtual in a simulation."""
        return self.__initialized().candidates[0].backend.read_clock()

    # Resources.

    def initialize(self, resources: Resources | None = None) -> None:
        """Supply the resources of a policy that was made with `DEFERRED`."""
        dispatcher = self.__dispatcher
        with dispatcher.lock:
            if dispatcher.state is not State.NEW:
                raise RuntimeError(f"this {dispatcher.name} {dispatcher.state.value}")
            self.__roster = roster = Roster(resources, self.__options, self.reports, dispatcher.name)
            try:
                self.candidates = roster.candidates
                self.initialize_impl()
                roster.exclude(self.exclude_impl)
            except BaseException:
                self.__roster = None
                roster.release()
                raise
            dispatcher.subscribe(self.reports)
            dispatcher.state = State.OPEN

    @property
    def resources(self) -> list[Any]:
        """The user's own resources, in order, without those that were left out."""
        return [candidate.resource for candidate in self.__initialized().candidates]

    def stats(self) -> dict[str, ResourceStats]:
        """What each resource has been given and has done, by name."""
        with self.__dispatcher.lock:
            return self.__initialized().stats()

    # Submitting.

    def try_submit(self, task: Runnable, /, *args: Any, **kwargs: Any) -> Submission[Any] | None:
        """Make one attempt, and never wait for a resource. `None` means that the task has not run."""
        return try_admit(self.__dispatcher, self.__request(task, args, kwargs))

    def submit(self, task: Runnable, /, *args: Any, **kwargs: Any) -> Submission[Any]:
        """Wait until a resource takes the task, first come, first served."""
        return admit(self.__dispatcher, self.__request(task, args, kwargs), self.__submit_timeout)

    def submit_and_wait(self, task: Runnable, /, *args: Any, **kwargs: Any) -> Any:
        """Run the task, and return its result or raise its exception."""
        return self.submit(task, *args, **kwargs).result()

    async def submit_async(self, task: Runnable, /, *args: Any, **kwargs: Any) -> Submission[Any]:
        """`submit` for asyncio and Trio. It neither blocks the event loop nor holds a thread."""
        request = self.__request(task, args, kwargs)
        submission = await admit_async(self.__dispatcher, request, self.__submit_timeout)
        try:
            await loop_bell().sleep(0)  # A loop of calls that never wait must still let others run.
        except BaseException:
            submission.cancel()
            raise
        return submission

    async def submit_and_wait_async(self, task: Runnable, /, *args: Any, **kwargs: Any) -> Any:
        """`submit_and_wait` for asyncio and Trio. Cancelling it cancels the task, unless that has started."""
        request = self.__request(task, args, kwargs)
        submission = await admit_async(self.__dispatcher, request, self.__submit_timeout)
        try:
            await submission._wait_async()
        except BaseException:
            submission.cancel()
            raise
        return submission.result()

    def imap(self, task: Runnable, /, *iterables: Iterable[Any]) -> Iterator[Any]:
        """Like `map`: results in order, taking arguments only a bounded way ahead of the reader."""
        self.__dispatcher.check_open()
        if not iterables:
            raise TypeError("imap needs an iterable of arguments for each of the task's parameters")
        workers = sum(candidate.concurrency for candidate in self.__initialized().candidates)
        calls = zip(*iterables, strict=False)
        return results_in_order((self.submit(task, *args) for args in calls), LOOKAHEAD_PER_WORKER * workers)

    def submission_group(self) -> SubmissionGroup:
        self.__initialized()
        return SubmissionGroup(self.__dispatcher)

    # Closing.

    def close(self) -> None:
        """Wait for work in flight, log errors that nobody read, and release what the policy created."""
        dispatcher = self.__dispatcher
        if not dispatcher.stop_accepting():
            return
        if dispatcher.inherited_ticket():  # Its own work can neither wait for itself nor join its own thread.
            dispatcher.close_later()
        else:
            dispatcher.drain()
            self.__release()

    async def aclose(self) -> None:
        """`close` for asyncio and Trio."""
        import anyio.to_thread

        if self.__dispatcher.stop_accepting():
            for submission in self.__dispatcher.open.copy():
                await submission._wait_async()
            await anyio.to_thread.run_sync(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.__dispatcher.interrupt()
        else:
            self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, Exception):
            await self.aclose()
        else:  # Cancelled, which is also how Ctrl-C reaches a coroutine.
            self.__dispatcher.interrupt()

    @contextmanager
    def _preview(self, task: Runnable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Request]:
        """A request that is never placed, with the lock held, for forecasts."""
        request = self.__request(task, args, kwargs)
        with self.__dispatcher.lock:
            request.candidates = self.__dispatcher.awake(request)
            yield request

    def __release(self) -> None:
        dispatcher = self.__dispatcher
        with dispatcher.lock:
            if dispatcher.state is not State.CLOSING:
                return
            dispatcher.state = State.CLOSED
            failures = dispatcher.failures.take()
        for failure in failures:
            failure.log_if_unread()
        if self.__roster is not None:
            try:
                self.close_impl()
            finally:
                self.__roster.release()

    def __initialized(self) -> Roster:
        if self.__roster is None:
            raise RuntimeError(f"this {self.__dispatcher.name} {self.__dispatcher.state.value}")
        return self.__roster

    def __request(self, task: Runnable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        self.__dispatcher.check_open()
        is_launcher = not isinstance(task, Task)
        if is_launcher and not callable(task):
            raise TypeError(f"cannot submit {task!r}: give a Task, or a function that takes the resource")
        if not is_launcher and Submission in map(type, (*args, *kwargs.values())):
            raise TypeError(f"a Submission is not an argument for {task!r}: pass its .result()")
        request = Request(task, args, kwargs, is_launcher)
        self.__initialized().screen(request)
        return request
