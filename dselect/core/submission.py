"""The future that stands for an accepted task."""

from __future__ import annotations

import _thread
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, Protocol, TypeVar, cast

from dselect.core.context import local
from dselect.core.failures import Failure
from dselect.core.interrupts import exposed, shielded
from dselect.core.wakeups import ThreadWakeup, Wakeup, loop_wakeup

T = TypeVar("T")

# `Future`'s own states, which `concurrent.futures.wait` reads.
_PENDING, _FINISHED, _CANCELLED = "PENDING", "FINISHED", "CANCELLED_AND_NOTIFIED"


class Unfinished(Protocol):
    """What a submission asks of its task's record."""

    @property
    def has_started(self) -> bool: ...

    def cancel(self) -> bool: ...

    def unfinished_inputs(self) -> Sequence[Submission[Any]]: ...

    def unblock(self) -> Callable[[], None] | None:
        """Prepare for this thread to wait. If the task needs this very thread, gives a call that runs it."""


class Explained(Protocol):
    def lines(self) -> list[str]: ...


class _StateLock(_thread.RLock):  # type: ignore[misc]  # Final only in the stubs.
    """Guards the future's state. Nobody waits on it, so there is nobody to notify."""

    def notify_all(self) -> None:
        pass

    def wait(self, timeout: float) -> None:
        pass


class Submission(Future[T]):
    """An accepted task: a `concurrent.futures.Future` that can also be awaited.

    By the time it is done, its capacity is free and the policy's `stats()` counts it.
    """

    resource: Any = None
    """The user's own resource that the task was placed on; after a move or a retry, the latest."""
    resource_name: str | None = None
    variant: str | None = None

    _failure: Failure | None = None
    _origin = ""
    """Which task raised its error, and where."""
    _callback_thread = 0
    """The thread on whose agenda its done-callbacks are."""
    _has_called_back = False
    _dependents: dict[Any, None] | None = None
    """The records that wait for it, of any policy."""
    _has_helpers = False
    """Whether a task has waited for it, and so wants to hear of each step that it takes."""
    _ticket = 0
    """Equal for a task and all that it submits, which `SubmissionGroup.wait` waits for as one."""

    def __init__(self, record: Unfinished, name: str, order: int, parent: Submission[Any] | None) -> None:
        # What `Future.__init__` does, but for its `Condition`, which would cost as much as all of the rest.
        self._condition = _StateLock()  # type: ignore[assignment]
        self._state = _PENDING
        self._result = self._exception = None
        self._waiters: list[Any] = []
        self._done_callbacks: list[Any] = []
        # Each waiter has its own, since Ctrl-C can leave a shared lock held.
        self._wakeups: list[Wakeup] = []
        self._record: Unfinished | None = record
        self._name = name
        self._order = order
        self._parent = parent
        """The submission whose task, launcher or callback made this one, until this one ends."""
        self._history: list[Explained | list[str]] = []

    def done(self) -> bool:
        return self._state != _PENDING

    def cancelled(self) -> bool:
        return self._state == _CANCELLED

    def running(self) -> bool:
        record = self._record
        return record is not None and record.has_started

    def cancel(self) -> bool:
        """Cancel the task and its dependents, unless it has started or its back end cannot give it back."""
        record = self._record
        return (record is not None and record.cancel()) or self.cancelled()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the task is done, without raising its error. False if `timeout` came first."""
        if self._state != _PENDING:
            return True
        if local.parent is not None and (timeout is None or timeout > 0):
            return self._wait_inside_task(timeout)
        if timeout is not None:
            return self._wait_until(self.done, timeout)
        wakeup = ThreadWakeup()
        self._wakeups.append(wakeup)
        while self._state == _PENDING:
            wakeup.get()
        self._wakeups.remove(wakeup)
        return True

    def result(self, timeout: float | None = None) -> T:
        if self.wait(timeout) and self._state == _FINISHED and self._exception is None:
            return self._result  # type: ignore[return-value]
        try:
            raise cast(BaseException, self.exception(0))
        finally:
            del self  # The traceback holds this frame, and the submission holds the traceback.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.wait(timeout):
            raise TimeoutError
        if self.cancelled():
            raise CancelledError
        if self._failure is not None:
            self._failure.mark_read()
        return self._exception

    def add_done_callback(self, fn: Callable[[Submission[T]], object]) -> None:
        def call_as_child(done: Any) -> None:
            outer = local.parent
            try:
                local.parent = done
                exposed(fn, done)
            finally:
                local.parent = outer

        shielded(Future.add_done_callback, self, call_as_child)

    def explain(self) -> str:
        """What the task waited for, why it went where it did, and what it noted there, as text for people."""
        lines: list[str] = []
        for entry in self._history:
            lines += entry if isinstance(entry, list) else entry.lines()
        return "\n".join(lines)

    def __await__(self) -> Generator[Any, None, T]:
        return self._result_async().__await__()

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else "done" if self.done() else "in flight"
        if self.resource_name is None:
            return f"<Submission of {self._name!r}, {state if self.done() else 'waiting'}>"
        return f"<Submission on {self.resource!r}, {state}>"

    # Waiting.

    async def _result_async(self) -> T:
        await self._wait_async()
        return self.result()

    async def _wait_async(self) -> None:
        wakeup = loop_wakeup()
        self._wakeups.append(wakeup)
        try:
            await wakeup.sleep(0 if self.done() else None)
            while not self.done():
                await wakeup.sleep(None)
        finally:
            self._wakeups.remove(wakeup)

    def _wait_until(self, is_over: Callable[[], bool], timeout: float | None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        wakeup = ThreadWakeup()
        self._wakeups.append(wakeup)
        try:
            while not is_over():
                left = None if deadline is None else deadline - time.monotonic()
                if left is not None and not left > 0:
                    return False
                wakeup.sleep(left)
            return True
        finally:
            self._wakeups.remove(wakeup)

    def _wait_inside_task(self, timeout: float | None) -> bool:
        """The waiter may hold the thread or the capacity that this task, or one of its inputs, needs."""
        deadline = None if timeout is None else time.monotonic() + timeout
        needed: list[Submission[Any]] = [self]
        wakeup = ThreadWakeup()
        self._wakeups.append(wakeup)
        try:
            while not self.done():
                left = None if deadline is None else deadline - time.monotonic()
                if left is not None and left <= 0:
                    return False
                first = needed[-1]
                first._wakeups.append(wakeup)
                first._has_helpers = True
                try:
                    if (record := first._record) is None:
                        needed.pop()
                    elif inputs := record.unfinished_inputs():
                        needed += reversed(inputs)
                    elif run_here := record.unblock():
                        run_here()
                    else:
                        wakeup.sleep(left)
                finally:
                    first._wakeups.remove(wakeup)
            return True
        finally:
            self._wakeups.remove(wakeup)

    def _wait_for_callbacks(self, timeout: float | None) -> bool:
        return self._wait_until(lambda: self._has_called_back, timeout)

    # For the scheduler.

    def _wake_waiters(self) -> None:
        for wakeup in tuple(self._wakeups):
            wakeup.send()

    def _wake_helpers(self) -> None:
        if self._has_helpers:
            self._wake_waiters()

    def _add_dependent(self, record: Any) -> bool:
        """False if it is done already."""
        with self._condition:
            if self._state != _PENDING:
                return False
            if self._dependents is None:
                self._dependents = {}
            self._dependents[record] = None
            return True

    def _remove_dependent(self, record: Any) -> None:
        with self._condition:
            if self._dependents is not None:
                self._dependents.pop(record, None)

    def _end(self, result: Any, error: BaseException | None, is_cancelled: bool) -> dict[Any, None] | None:
        """Be done, without calling back or waking anybody. Gives up the dependents."""
        with self._condition:
            if is_cancelled:
                self._state, hear = _CANCELLED, "add_cancelled"
            else:
                self._result, self._exception = result, error
                self._state, hear = _FINISHED, "add_result" if error is None else "add_exception"
            for waiter in self._waiters:
                getattr(waiter, hear)(self)
            dependents, self._dependents, self._record = self._dependents, None, None
        return dependents

    def _lineage(self) -> Iterator[Submission[Any]]:
        link: Submission[Any] | None = self
        while link is not None:
            yield link
            link = link._parent

    def _disown(self, error: Exception) -> None:
        """In a forked child, where the task will never end and its callbacks are the parent's business."""
        self._condition, self._waiters = _StateLock(), []  # type: ignore[assignment]  # Locks may be held.
        self._end(None, error, is_cancelled=False)
        self._has_called_back = True


def weak_references(submissions: Iterable[Submission[Any]]) -> list[weakref.ref[Submission[Any]]]:
    """For waiting on many. Whoever held them meanwhile would keep all of their results."""
    return list(map(weakref.ref, submissions))


def still_alive(references: Iterable[weakref.ref[Submission[Any]]]) -> Iterator[Submission[Any]]:
    """One that is gone has ended, since its scheduler holds it until then."""
    return (submission for reference in references if (submission := reference()) is not None)
