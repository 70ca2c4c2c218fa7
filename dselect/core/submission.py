"""The future that stands for an accepted task."""

from __future__ import annotations

import _thread
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar, cast

from dselect.core.context import local
from dselect.core.interrupts import exposed
from dselect.core.placement import Placement
from dselect.core.wakeups import LoopBell, loop_bell

if TYPE_CHECKING:
    from dselect.core.failures import Failure
    from dselect.core.job import Job

T = TypeVar("T")

_PENDING, _FINISHED = "PENDING", "FINISHED"
# How often a waiting worker looks whether a retry has been queued behind it.
RETRY_CHECK_SECONDS = 0.02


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

    resource: Any
    """The user's own resource that the task was placed on; after a retry, the latest."""

    _job: Job | None = None
    _failure: Failure | None = None
    _started = False

    def __init__(self, ticket: int, parent: Submission[Any] | None) -> None:
        self._reset()
        self._ticket = ticket
        self._parent = parent
        """The submission whose task, launcher or callback made this one, until this one ends."""
        self._history: list[Placement | list[str]] = []
        # Plain locks are quicker to wait on than a condition, and Ctrl-C cannot leave one held by mistake.
        self._until_done = threading.Lock()
        self._until_called_back = threading.Lock()
        self._until_done.acquire()
        self._until_called_back.acquire()

    def _reset(self) -> None:
        # What `Future.__init__` does, but for its `Condition`, which would cost as much as all of the rest.
        self._condition = _StateLock()  # type: ignore[assignment]
        self._state = _PENDING
        self._result = self._exception = None
        self._waiters: list[Any] = []
        self._done_callbacks: list[Any] = []
        self._bells: list[LoopBell] = []

    def done(self) -> bool:
        return self._state != _PENDING  # Having started is `_started`, so that a launcher's can be cancelled.

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the task is done, without raising its error. False if `timeout` came first."""
        if self._state != _PENDING:
            return True
        if local.serving is not None and (timeout is None or timeout > 0):
            return self._wait_as_worker(*local.serving, timeout)
        return _pass_through(self._until_done, timeout)

    def result(self, timeout: float | None = None) -> T:
        if self.wait(timeout) and self._state == _FINISHED and self._exception is None:
            return self._result  # type: ignore[return-value]
        try:
            raise cast(BaseException, self.exception(0))
        finally:
            del self  # The traceback holds this frame, and the submission holds the traceback.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait(timeout)
        error = Future.exception(self, 0)
        if self._failure is not None:
            self._failure.mark_read()
        return error

    def cancel(self) -> bool:
        """Cancel a `Task` that is still queued on a thread executor or an OpenCL queue."""
        job = self._job
        return (job is not None and not self._started and job.withdraw()) or self.cancelled()

    def running(self) -> bool:
        return self._started and not self.done()

    def add_done_callback(self, fn: Callable[[Submission[T]], object]) -> None:
        def call_as_child(done: Any) -> None:
            outer = local.parent
            try:
                local.parent = done
                exposed(fn, done)
            finally:
                local.parent = outer

        Future.add_done_callback(self, call_as_child)

    def explain(self) -> str:
        """Why the task went where it did, and what it noted there, as text for people."""
        lines: list[str] = []
        for entry in self._history:
            lines += entry.lines() if isinstance(entry, Placement) else entry
        return "\n".join(lines)

    def __await__(self) -> Generator[Any, None, T]:
        return self._result_async().__await__()

    async def _result_async(self) -> T:
        await self._wait_async()
        return self.result()

    async def _wait_async(self) -> None:
        bell = loop_bell()
        self._bells.append(bell)
        try:
            await bell.sleep(0 if self.done() else None)
        finally:
            self._bells.remove(bell)

    def _wait_as_worker(
        self, target: Any, turn: AbstractContextManager[Any] | None, timeout: float | None
    ) -> bool:
        """A worker that merely slept would never get to a job that is queued behind it, so it runs that."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.done() and (left := deadline - time.monotonic()) > 0:
            if (job := self._job) is not None and job.queues and job.target is target:
                job.execute(turn)
            if self._job is job:
                _pass_through(self._until_done, min(left, RETRY_CHECK_SECONDS))
        return self.done()

    def _wait_for_callbacks(self, timeout: float | None) -> bool:
        return _pass_through(self._until_called_back, timeout)

    def _lineage(self) -> Iterator[Submission[Any]]:
        link: Submission[Any] | None = self
        while link is not None:
            yield link
            link = link._parent

    def _invoke_callbacks(self) -> None:
        self._until_done.release()
        for bell in tuple(self._bells):
            bell.ring()
        if self._done_callbacks:
            Future._invoke_callbacks(self)  # type: ignore[attr-defined]

    def _disown(self, error: Exception) -> None:
        """In a forked child, where the task will never end and its callbacks are the parent's business."""
        self._reset()
        self._job = None
        self._until_done.acquire(blocking=False)
        self.set_exception(error)

    def _end_cancelled(self) -> None:
        try:
            Future.cancel(self)
        finally:
            self.set_running_or_notify_cancel()  # `concurrent.futures.wait` hears of it only through this.

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else "done" if self.done() else "in flight"
        return f"<Submission on {self.resource!r}, {state}>"


def _pass_through(gate: threading.Lock, timeout: float | None) -> bool:
    if timeout is None:
        with gate:
            return True
    if not gate.acquire(timeout=min(max(timeout, 0.0), threading.TIMEOUT_MAX)):
        return False
    gate.release()
    return True
