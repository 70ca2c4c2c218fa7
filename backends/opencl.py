"""PyOpenCL command queues, in order or out of order, on any context, device or sub-device."""

import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pyopencl as cl

from dselect.backends.threads import WaitingThreads
from dselect.core.backend import HOST_PROCESSOR, BackendBase
from dselect.core.interrupts import shielded
from dselect.core.job import Job
from dselect.core.selection import Report
from dselect.opencl.space import OpenCLSpace, space_of

# These are run-time errors to PyOpenCL, but it is the program that is wrong.
_PROGRAM_ERRORS = frozenset(
    getattr(cl.status_code, name)
    for name in (
        "BUILD_PROGRAM_FAILURE", "COMPILE_PROGRAM_FAILURE", "LINK_PROGRAM_FAILURE", "MEM_COPY_OVERLAP",
        "IMAGE_FORMAT_MISMATCH", "IMAGE_FORMAT_NOT_SUPPORTED", "MISALIGNED_SUB_BUFFER_OFFSET",
        "PROFILING_INFO_NOT_AVAILABLE", "KERNEL_ARG_INFO_NOT_AVAILABLE",
    )
)  # fmt: skip


def device_identity(device: cl.Device) -> str:
    """The model and driver. The number of units tells a sub-device from its parent."""
    return f"{device.name} ({device.max_compute_units} units), {device.platform.name} {device.driver_version}"


class OpenCLBackend(BackendBase):
    kind = "opencl"
    claims_jobs = True
    missing_report_remedy = (
        "make the queue with properties=pyopencl.command_queue_properties.PROFILING_ENABLE"
    )

    def __init__(self) -> None:
        self._lanes: dict[int, _Lane] = {}

    def accepts(self, resource: Any) -> bool:
        return isinstance(resource, cl.CommandQueue)

    def reports(self, resource: cl.CommandQueue) -> Report:
        always = Report.SUBMISSION | Report.COMPLETION
        return always | Report.TIME if _is_profiling(resource) else always

    def identity(self, resource: cl.CommandQueue) -> str:
        return device_identity(resource.device)

    def silicon(self, resource: cl.CommandQueue) -> Hashable:
        device = resource.device
        is_host = device.type & cl.device_type.CPU and not _is_sub_device(device)
        return HOST_PROCESSOR if is_host else device.int_ptr

    def memory_space(self, resource: cl.CommandQueue) -> OpenCLSpace:
        return space_of(resource)

    def is_fault(self, error: BaseException) -> bool:
        if isinstance(error, cl.RuntimeError | cl.MemoryError):
            # An error that was raised with a message alone has no code.
            return getattr(error, "code", None) not in _PROGRAM_ERRORS
        return super().is_fault(error)

    def submit(self, resource: cl.CommandQueue, job: Job) -> None:
        lane = self._lanes.get(resource.int_ptr) or self._lanes.setdefault(resource.int_ptr, _Lane(resource))
        if job.is_launcher:
            lane.launch(job)
        else:
            lane.enqueue(job)

    def call_implementation(
        self, resource: Any, implementation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            result = implementation(resource, *args, **kwargs)
            _wait_for_returned(result)
            return result
        finally:
            resource.finish()

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()
        self._lanes.clear()


class _Turns:
    """Whose turn it is on one queue, whichever policies share it."""

    def __init__(self) -> None:
        self.launcher = threading.RLock()
        self.task = threading.RLock()


_turns: weakref.WeakValueDictionary[int, _Turns] = weakref.WeakValueDictionary()
_turns_lock = threading.Lock()


class _Lane:
    """One queue's two threads, each started on first need: one runs tasks, one waits for launched work.

    Event callbacks would need no thread of ours, but PyOpenCL starts one for each, and PoCL 3 never calls
    them for a failed event.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._is_profiling = _is_profiling(queue)
        self._runner = ThreadPoolExecutor(1, thread_name_prefix="dselect-opencl")
        self._watcher = ThreadPoolExecutor(1, thread_name_prefix="dselect-opencl-events")
        self._other_watchers = WaitingThreads("dselect-opencl-events")
        with _turns_lock:
            self._turns = _turns.setdefault(queue.int_ptr, _Turns())

    def enqueue(self, job: Job) -> None:
        self._runner.submit(job.execute, self._turns.task)

    def launch(self, job: Job) -> None:
        result = error = None
        with self._turns.launcher:
            before = cl.enqueue_marker(self._queue) if self._is_profiling else None
            try:
                result = job.run()
            except BaseException as raised:
                error = raised  # It lands only once the work that is already enqueued has ended.
            # With no wait list, a marker follows everything before it, on an out-of-order queue too.
            after = cl.enqueue_marker(self._queue)
            self._queue.flush()
            if any(_is_elsewhere(event, self._queue) for event in _returned_events(result)):
                # It may end long after the markers, and after the launches behind it.
                self._other_watchers.put(partial(self._watch, job, None, after, result, error))
            else:
                shielded(self._watcher.submit, self._watch, job, before, after, result, error)

    def close(self) -> None:
        self._runner.shutdown()
        self._watcher.shutdown()
        self._other_watchers.join()

    def _watch(
        self, job: Job, before: cl.Event | None, after: cl.Event, result: Any, error: BaseException | None
    ) -> None:
        # A marker that follows a failed command may report success, so the returned event is asked too.
        for event in (result, after):
            try:
                _wait_for_returned(event)
            except Exception as failure:
                error = error or failure
        if error is not None:
            job.fail(error)
        else:
            job.finish(result, _seconds_between(before, after) or job.unqueued_seconds())


def _wait_for_returned(result: Any) -> None:
    for event in _returned_events(result):
        event.wait()


def _returned_events(result: Any) -> list[cl.Event]:
    items = result if isinstance(result, list | tuple) else (result,)
    return [item for item in items if isinstance(item, cl.Event)]


def _is_elsewhere(event: cl.Event, queue: cl.CommandQueue) -> bool:
    """Whether it is a user event or another queue's, which this queue's markers know nothing of."""
    return event.command_type == cl.command_type.USER or event.command_queue != queue


def _seconds_between(before: cl.Event | None, after: cl.Event) -> float | None:
    """The device's own time for a launcher's work, if the driver stamps its markers."""
    if before is None:
        return None
    try:
        started, ended = before.profile.end, after.profile.end
    except cl.Error:
        return None
    return (ended - started) * 1e-9 if 0 < started < ended else None


def _is_profiling(queue: cl.CommandQueue) -> bool:
    return bool(queue.properties & cl.command_queue_properties.PROFILING_ENABLE)


def _is_sub_device(device: cl.Device) -> bool:
    try:
        return device.parent_device is not None
    except cl.Error:  # Before OpenCL 1.2.
        return False
