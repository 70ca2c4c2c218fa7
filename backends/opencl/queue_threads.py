"""The threads that serve one queue: one runs its tasks, and one waits for what launchers have enqueued.

Event callbacks would need no thread of ours, but PyOpenCL starts one for each, and PoCL 3 never calls them
for a failed event.
"""

import threading
import weakref
from functools import partial
from typing import Any

import pyopencl as cl

from dselect.backends.threads import WaitingThreads, WorkerThread
from dselect.core.job import Job
from dselect.opencl import queues

# On its own chips, Apple's driver stamps events in ticks of a 24 MHz clock, not in nanoseconds.
_APPLE_TICK_SECONDS = 1 / 24e6


class _Turns:
    """Whose turn it is on one queue, whichever policies share it."""

    def __init__(self) -> None:
        self.launcher = threading.RLock()
        self.task = threading.RLock()


_turns: weakref.WeakValueDictionary[int, _Turns] = weakref.WeakValueDictionary()
_turns_lock = threading.Lock()


class QueueThreads:
    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._is_profiling = is_profiling(queue)
        self._tick_seconds = tick_seconds(queue.device)
        self._runner = WorkerThread("dselect-opencl")
        self._watcher = WorkerThread("dselect-opencl-events")
        self._other_watchers = WaitingThreads("dselect-opencl-events")
        with _turns_lock:
            self.turns = _turns.setdefault(queue.int_ptr, _Turns())

    def enqueue(self, job: Job) -> None:
        self._runner.put(partial(job.execute, self.turns.task))

    def launch(self, job: Job) -> None:
        queue = queues.current(self._queue)
        if job.resource is self._queue:
            job.resource = queue
        try:
            self._launch(queue, job)
        except cl.Error:
            queues.repair(queue)
            raise

    def close(self) -> None:
        self._runner.close()
        self._watcher.close()
        self._other_watchers.join()

    def _launch(self, queue: cl.CommandQueue, job: Job) -> None:
        result = error = None
        with self.turns.launcher:
            before = cl.enqueue_marker(queue) if self._is_profiling else None
            try:
                result = job.run()
            except BaseException as raised:
                error = raised  # It lands only once the work that is already enqueued has ended.
            # With no wait list, a marker follows everything before it, on an out-of-order queue too.
            after = cl.enqueue_marker(queue)
            queue.flush()
            if any(_is_elsewhere(event, queue) for event in _returned_events(result)):
                # It may end long after the markers, and after the launches behind it.
                self._other_watchers.put(partial(self._watch, job, None, after, result, error))
            else:
                self._watcher.put(partial(self._watch, job, before, after, result, error))

    def _watch(
        self, job: Job, before: cl.Event | None, after: cl.Event, result: Any, error: BaseException | None
    ) -> None:
        # A marker that follows a failed command may report success, so the returned event is asked too.
        for event in (result, after):
            try:
                wait_for_returned(event)
            except Exception as failure:
                error = failure if error is None else error
        if error is None:
            job.finish(result, self._seconds_between(before, after) or job.unqueued_seconds())
            return
        if isinstance(error, cl.Error):
            queues.repair(self._queue)
        job.fail(error)

    def _seconds_between(self, before: cl.Event | None, after: cl.Event) -> float | None:
        """The device's own time for a launcher's work, if the driver stamps its markers."""
        if before is None:
            return None
        try:
            started, ended = before.profile.end, after.profile.end
        except cl.Error:
            return None
        return (ended - started) * self._tick_seconds if 0 < started < ended else None


def is_profiling(queue: cl.CommandQueue) -> bool:
    return bool(queue.properties & cl.command_queue_properties.PROFILING_ENABLE)


def tick_seconds(device: cl.Device) -> float:
    """The unit of the device's profiling times."""
    return _APPLE_TICK_SECONDS if device.platform.name == "Apple" and "Apple" in device.name else 1e-9


def wait_for_returned(result: Any) -> None:
    for event in _returned_events(result):
        event.wait()


def _returned_events(result: Any) -> list[cl.Event]:
    items = result if isinstance(result, list | tuple) else (result,)
    return [item for item in items if isinstance(item, cl.Event)]


def _is_elsewhere(event: cl.Event, queue: cl.CommandQueue) -> bool:
    """Whether it is a user event or another queue's, which this queue's markers know nothing of."""
    return event.command_type == cl.command_type.USER or event.command_queue != queue
