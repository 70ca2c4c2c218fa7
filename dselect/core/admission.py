"""From a request to a started job: one attempt, or attempts in line, for threads and for coroutines."""

from __future__ import annotations

import threading
from typing import Any

from dselect.core.context import local
from dselect.core.dispatcher import Dispatcher
from dselect.core.interrupts import shielded
from dselect.core.job import Job
from dselect.core.line import Waiter
from dselect.core.selection import Request
from dselect.core.submission import Submission
from dselect.core.wakeups import ThreadBell, loop_bell

# How long a launcher holds back for an earlier one, whose event loop may have stopped.
LAUNCH_ORDER_SECONDS = 0.1


def try_admit(dispatcher: Dispatcher, request: Request) -> Submission[Any] | None:
    try:
        job = shielded(_attempt, dispatcher, request)
        return None if job is None else job.start()
    except BaseException:
        _withdraw(request)
        raise


def admit(dispatcher: Dispatcher, request: Request, timeout: float | None) -> Submission[Any]:
    try:
        return (_first_attempt(dispatcher, request) or _wait(dispatcher, request, timeout)).start()
    except BaseException:
        _withdraw(request)
        raise


async def admit_async(dispatcher: Dispatcher, request: Request, timeout: float | None) -> Submission[Any]:
    try:
        job = _first_attempt(dispatcher, request) or await _wait_async(dispatcher, request, timeout)
        return await _launch_off_loop(dispatcher, job) if request.is_launcher else job.start()
    except BaseException:
        _withdraw(request)
        raise


async def _launch_off_loop(dispatcher: Dispatcher, job: Job) -> Submission[Any]:
    """A launcher may block or build a kernel. Threads wake in any order, so each lets the one before go."""
    import anyio.to_thread

    begun = threading.Event()
    earlier, dispatcher.latest_launch = dispatcher.latest_launch, begun

    def launch() -> Submission[Any]:
        if earlier is not None:
            earlier.wait(LAUNCH_ORDER_SECONDS)
        begun.set()
        return job.start()

    try:
        return await anyio.to_thread.run_sync(launch, abandon_on_cancel=True)
    finally:
        begun.set()


def _attempt(
    dispatcher: Dispatcher, request: Request, waiter: Waiter | None = None, insist: bool = False
) -> Job | None:
    job = dispatcher.attempt(request, waiter, insist)
    if job is not None and job.queues:
        job.start()  # Queueing never blocks, so it shares the attempt's shield and keeps the line's order.
    return job


def _first_attempt(dispatcher: Dispatcher, request: Request) -> Job | None:
    # A task, launcher or callback that waited might hold the very capacity that it waits for.
    return shielded(_attempt, dispatcher, request, None, local.parent is not None)


def _wait(dispatcher: Dispatcher, request: Request, timeout: float | None) -> Job:
    bell = ThreadBell()
    waiter = Waiter(request, bell, timeout, blocks_thread=True)
    try:
        while (job := shielded(_attempt, dispatcher, request, waiter)) is None:
            bell.sleep(waiter.nap_seconds())
        return job
    finally:
        dispatcher.leave(waiter)


async def _wait_async(dispatcher: Dispatcher, request: Request, timeout: float | None) -> Job:
    bell = loop_bell()
    waiter = Waiter(request, bell, timeout, blocks_thread=False)
    try:
        while (job := shielded(_attempt, dispatcher, request, waiter)) is None:
            await bell.sleep(waiter.nap_seconds())
        return job
    finally:
        dispatcher.leave(waiter)


def _withdraw(request: Request) -> None:
    """The caller was interrupted and will never see its submission, so free the place if nothing has run."""
    if (job := request.job) is not None:
        job.withdraw()
