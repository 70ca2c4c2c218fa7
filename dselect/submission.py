"""The future that stands for an accepted task."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from dselect.bells import LoopBell
from dselect.context import local
from dselect.placement import Placement

if TYPE_CHECKING:
    from dselect.failures import Failure
    from dselect.job import Job

T = TypeVar("T")


class Submission(Future[T]):
    """An accepted task: a `concurrent.futures.Future` that can also be awaited.

    By the time it is done, its capacity is free and the policy's `stats()` counts it.
    """

    resource: Any
    """The user's own resource that the task was placed on; after a retry, the latest."""

    _job: Job | None = None
    _failure: Failure | None = None
    _started = False

    def __init__(self, ticket: int) -> None:
        Future.__init__(self)
        self._ticket = ticket
        self._history: list[Any] = []
        """For `explain`: the fields of each placement, and lists of lines."""
        self._open = threading.Lock()
        """Held until the submission is done and its callbacks have returned."""
        self._open.acquire()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the task is done, without raising its error. False if `timeout` came first."""
        try:
            Future.exception(self, timeout)
        except Exception:  # Timed out, or cancelled.
            return self.done()
        return True

    def result(self, timeout: float | None = None) -> T:
        if local.scope is not None and timeout is None and (job := self._job) is not None:
            job.execute_if_behind(local.scope)
        try:
            return Future.result(self, timeout)
        finally:
            if self._failure is not None and self.done():
                self._failure.mark_read()
            del self  # The traceback holds this frame, and the submission holds the traceback.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = Future.exception(self, timeout)
        if self._failure is not None:
            self._failure.mark_read()
        return error

    def cancel(self) -> bool:
        """Cancel a `Task` that is still queued on a thread executor or an OpenCL queue."""
        job = self._job
        return (job is not None and not self._started and job.withdraw()) or self.cancelled()

    def running(self) -> bool:
        return self._started and not self.done()

    def add_done_callback(self, fn: Callable[[Submission[T]], object]) -> None:  # type: ignore[override]
        def call_as_child(done: Any) -> None:
            outer = local.parent
            try:
                local.parent = done
                fn(done)
            finally:
                local.parent = outer

        Future.add_done_callback(self, call_as_child)

    def explain(self) -> str:
        """Why the task went where it did, and what it noted there, as text for people."""
        lines: list[str] = []
        for entry in self._history:
            lines += Placement(*entry).lines() if isinstance(entry, tuple) else entry
        return "\n".join(lines)

    def __await__(self) -> Generator[Any, None, T]:
        return self._result_async().__await__()

    async def _result_async(self) -> T:
        await self._wait_async()
        return self.result()

    async def _wait_async(self) -> None:
        bell = LoopBell()
        Future.add_done_callback(self, lambda _: bell.ring())
        await bell.wait()

    def _wait_for_callbacks(self, timeout: float | None) -> bool:
        if not self._open.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX)):
            return False
        self._open.release()
        return True

    def _end_cancelled(self) -> None:
        try:
            Future.cancel(self)
        finally:
            self.set_running_or_notify_cancel()  # `concurrent.futures.wait` hears of it only through this.

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else "done" if self.done() else "in flight"
        return f"<Submission on {self.resource!r}, {state}>"
