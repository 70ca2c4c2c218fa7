"""From a call to its submission, for each way of calling, on threads and in coroutines."""

from __future__ import annotations

import threading
import time
from typing import Any

from dselect.core import arrivals, dependencies
from dselect.core.callers import Caller
from dselect.core.errors import SubmitTimeoutError
from dselect.core.interrupts import shielded
from dselect.core.keys import launcher_name
from dselect.core.launchers import BlockingLaunchers
from dselect.core.lifecycle import OPEN
from dselect.core.record import Record
from dselect.core.scheduler import Scheduler
from dselect.core.submission import Submission
from dselect.core.wakeups import ThreadWakeup, loop_wakeup

# How long a launcher holds back for an earlier one, whose event loop may have stopped.
LAUNCH_ORDER_SECONDS = 0.1
# More than placing and ending a task takes, under any built-in policy.
SPARE_FRAMES = 40


class Admission:
    """If a caller is interrupted it will never see its submission, so whatever has not run is withdrawn."""

    def __init__(self, scheduler: Scheduler, timeout_seconds: float | None) -> None:
        self._scheduler = scheduler
        self._timeout_seconds = timeout_seconds
        self._blocking_launchers = BlockingLaunchers()
        self._latest_launch: threading.Event | None = None
        """Set once the latest launcher from a coroutine has begun."""

    def record(self, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Record:
        """The call's record: prepared, unless it awaits inputs."""
        scheduler = self._scheduler
        if scheduler.phase is not OPEN:
            scheduler.check_open()
        record = Record(scheduler, task, args, kwargs)
        try:
            if record.is_nested:
                _require_stack(SPARE_FRAMES)
            scheduler.screen.by_task(record)
            if not record.is_launcher and not dependencies.await_inputs(record):
                record.prepare()
        except BaseException:
            record.drop()
            raise
        return record

    def enqueue(self, record: Record) -> Submission[Any]:
        submission = record.submission
        try:
            arrivals.enqueue(self._scheduler, record)
        except BaseException:
            arrivals.leave(self._scheduler, record)
            raise
        return submission

    def try_submit(self, record: Record) -> Submission[Any] | None:
        if record.awaited and any(map(dependencies.has_failed, record.awaited)):
            return self.enqueue(record)  # It ends at once, as that input did.
        submission = record.submission
        try:
            if record.awaited or not arrivals.try_place(self._scheduler, record, False):
                record.drop()
                return None
            if record.is_launcher:
                self._launch(record)
        except BaseException:
            arrivals.leave(self._scheduler, record)
            raise
        return submission

    def submit(self, record: Record, runs_here: bool = False) -> Submission[Any]:
        if record.awaited:
            return self.enqueue(record)
        submission = record.submission
        try:
            if not arrivals.try_place(self._scheduler, record, runs_here):
                self._wait(record)
            if record.is_launcher:
                self._launch(record)
        except BaseException:
            arrivals.leave(self._scheduler, record)
            raise
        return submission

    async def submit_async(self, record: Record) -> Submission[Any]:
        if record.awaited:
            return self.enqueue(record)
        submission = record.submission
        # Earlier coroutines of this loop may have places that they have not yet woken to take.
        must_queue = record.is_launcher or threading.get_ident() in self._scheduler.placer.callers.on_thread
        try:
            if must_queue or not arrivals.try_place(self._scheduler, record, False):
                await self._wait_async(record)
        except BaseException:
            arrivals.leave(self._scheduler, record)
            raise
        return submission

    def _wait(self, record: Record) -> None:
        deadline, wakeup = self._deadline(), ThreadWakeup()
        caller = Caller(wakeup, is_coroutine=False)
        arrivals.join(self._scheduler, record, caller)
        while not arrivals.collect(self._scheduler, record, caller):
            if (left := self._seconds_left(record, deadline)) != 0:
                wakeup.sleep(left)

    async def _wait_async(self, record: Record) -> None:
        deadline, wakeup = self._deadline(), loop_wakeup()
        caller = Caller(wakeup, is_coroutine=True)
        arrivals.join(self._scheduler, record, caller)
        while True:
            if not arrivals.collect(self._scheduler, record, caller):
                if (left := self._seconds_left(record, deadline)) != 0:
                    await wakeup.sleep(left)
            elif not record.is_launcher or await self._launch_off_loop(record, caller):
                return

    def _deadline(self) -> float | None:
        return None if self._timeout_seconds is None else time.monotonic() + self._timeout_seconds

    def _seconds_left(self, record: Record, deadline: float | None) -> float | None:
        """Once there are none, the caller is turned away, unless its task has just been placed."""
        left = None if deadline is None else max(deadline - time.monotonic(), 0.0)
        if left == 0:
            message = (
                f"no resource took task {record.name!r} within {self._timeout_seconds:g} s, so it has not "
                "run: raise submit_timeout or capacity, or submit less"
            )
            arrivals.time_out(self._scheduler, record, SubmitTimeoutError(message))
        return left

    def _launch(self, record: Record) -> None:
        attempt = self._scheduler.handovers.attempts.get(record)
        if attempt is None:  # Cancelled by a policy that is closing.
            return
        started = time.perf_counter()
        shielded(attempt.launch)
        if self._blocking_launchers.is_watching and len(record.eligible) > 1:
            seconds = time.perf_counter() - started
            self._blocking_launchers.note(
                launcher_name(record.task), attempt.candidate, attempt.ended, seconds
            )

    async def _launch_off_loop(self, record: Record, caller: Caller) -> bool:
        """A launcher may block or build a kernel. Threads wake in any order, so each lets the one before go.

        It counts as accepted only on its thread, or a loop that blocked before starting that would wait for
        ever for its own launcher. False if it has lost its place meanwhile.
        """
        import anyio.to_thread

        begun = threading.Event()
        earlier, self._latest_launch = self._latest_launch, begun

        def launch() -> bool:
            if earlier is not None:
                earlier.wait(LAUNCH_ORDER_SECONDS)
            is_placed = arrivals.collect(self._scheduler, record, caller)
            if is_placed and (attempt := self._scheduler.handovers.attempts.get(record)) is not None:
                attempt.claim()  # It may wait for the policy's lock, which would let the next one pass.
            begun.set()
            if is_placed:
                self._launch(record)
            return is_placed

        try:
            return await anyio.to_thread.run_sync(launch, abandon_on_cancel=True)
        finally:
            begun.set()


def _require_stack(frames: int) -> None:
    """Tasks that submit and wait without end get their `RecursionError` here, and not in a transition."""
    if frames:
        _require_stack(frames - 1)
