"""Waiting for all of a policy's work, and the ways in which a policy ends."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dselect.core import arrivals, dependencies, lifecycle
from dselect.core.context import local
from dselect.core.interrupts import shielded
from dselect.core.lifecycle import Phase
from dselect.core.record import next_order
from dselect.core.scheduler import Scheduler
from dselect.core.submission import Submission, still_alive, weak_references


class SubmissionGroup:
    """All that a policy has submitted."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for it, and for what it submits in turn, without raising. False if `timeout` came first."""
        if self._scheduler.phase is Phase.FORKED:
            self._scheduler.check_open()
        deadline = None if timeout is None else time.monotonic() + timeout
        horizon = next_order()
        # A task cannot wait for itself, nor for the tasks that may be waiting for it.
        own = dependencies.with_dependents(() if local.parent is None else local.parent._lineage())
        thread = threading.get_ident()  # Nor can a callback for those that come after it on its thread.

        def is_awaited(each: Submission[Any]) -> bool:
            return each._ticket < horizon and each not in own and each._callback_thread != thread

        while pending := weak_references(filter(is_awaited, self._scheduler.open.copy())):
            # Newest first saves a wake-up for each. But a task may run them in place, and so keeps the order.
            for submission in still_alive(reversed(pending) if local.parent is None else pending):
                for wait in (submission.wait, submission._wait_for_callbacks):
                    if not wait(None if deadline is None else deadline - time.monotonic()):
                        return False
        return True

    def _has_unfinished_tasks(self) -> bool:
        return not all(each.done() for each in self._scheduler.open.copy())


class Closer:
    """Closes one policy. `close_policy` is its own `close`, which a subclass may extend."""

    def __init__(
        self, scheduler: Scheduler, close_policy: Callable[[], None], close_impl: Callable[[], None]
    ) -> None:
        self._scheduler = scheduler
        self._close_policy = close_policy
        self._close_impl = close_impl
        lifecycle.policies.add(self)

    def note_resources(self) -> None:
        targets = [each.target for each in self._scheduler.resources.candidates]
        if (process := sys.modules.get("concurrent.futures.process")) is not None and any(
            isinstance(target, process.ProcessPoolExecutor) for target in targets
        ):
            lifecycle.finish_before_process_pools(self)

    def close(self) -> None:
        scheduler = self._scheduler
        if not arrivals.stop_accepting(scheduler):
            return
        if scheduler.inherited_ticket():  # Its own work can neither wait for itself nor join its own thread.
            self._close_later()
            return
        SubmissionGroup(scheduler).wait()
        self._close_later()  # Tasks that depend on the caller, in another policy, may be left.

    async def aclose(self) -> None:
        import anyio.to_thread

        if arrivals.stop_accepting(self._scheduler):
            for submission in still_alive(reversed(weak_references(self._scheduler.open.copy()))):
                if not submission.done():
                    await submission._wait_async()
            await anyio.to_thread.run_sync(self._close_policy)

    def interrupt(self) -> None:
        """Close without waiting: cancel what has not started, and leave the rest to finish."""
        if arrivals.stop_accepting(self._scheduler):
            for submission in reversed(self._scheduler.open.copy()):
                submission.cancel()
            self._close_later()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Most of a graph runs after the last line of its `with` block, so that is where Ctrl-C arrives."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception):
                self.interrupt()
            raise

    def has_work(self) -> bool:
        return bool(self._scheduler.open)

    def finish_at_exit(self) -> None:
        if self._scheduler.phase is Phase.OPEN:
            SubmissionGroup(self._scheduler).wait()

    def close_at_exit(self) -> None:
        if self._scheduler.phase is Phase.OPEN:
            self._close_policy()
        self._release()  # If Ctrl-C left it closing, its work is not waited for.

    def disown(self) -> None:
        scheduler = self._scheduler
        scheduler.phase = Phase.FORKED
        scheduler.lock = threading.RLock()  # Its holder may not have come along.
        for submission in scheduler.open:
            if not submission.done():
                submission._disown(RuntimeError(f"this submission's policy {Phase.FORKED.value}"))
        for failure in scheduler.failures.take():
            failure.mark_read()  # They are the parent's to report.

    def _close_later(self) -> None:
        """If the interpreter exits first, it releases the policy itself."""
        if not self._scheduler.open:
            self._release()
        elif not lifecycle.exiting:
            threading.Thread(target=self._close_policy, name="dselect-close", daemon=True).start()

    def _release(self) -> None:
        scheduler = self._scheduler
        if not shielded(self._become_closed):
            return
        for failure in scheduler.failures.take():
            failure.log_if_unread()
        if hasattr(scheduler, "resources"):
            try:
                self._close_impl()
            finally:
                scheduler.resources.release()

    def _become_closed(self) -> bool:
        with self._scheduler.lock:
            was_closing = self._scheduler.phase is Phase.CLOSING
            if was_closing:
                self._scheduler.phase = Phase.CLOSED
            return was_closing
