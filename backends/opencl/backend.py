"""PyOpenCL command queues, in order or out of order, on any context, device or sub-device."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import pyopencl as cl

from dselect.backends.opencl import array_kernels, processors
from dselect.backends.opencl.faults import is_device_fault
from dselect.backends.opencl.queue_threads import QueueThreads, is_profiling, wait_for_returned
from dselect.core.backend import BackendBase
from dselect.core.errors import DeviceError
from dselect.core.job import Job
from dselect.core.selection import Report
from dselect.opencl import queues
from dselect.opencl.space import OpenCLSpace, space_of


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
        self._threads: dict[int, QueueThreads] = {}
        array_kernels.launch_one_at_a_time()

    def accepts(self, resource: Any) -> bool:
        return isinstance(resource, cl.CommandQueue)

    def reports(self, resource: cl.CommandQueue) -> Report:
        always = Report.SUBMISSION | Report.COMPLETION
        return always | Report.TIME if is_profiling(resource) else always

    def identity(self, resource: cl.CommandQueue) -> str:
        return device_identity(resource.device)

    def silicon(self, resource: cl.CommandQueue) -> Hashable:
        return processors.silicon(resource.device)

    def memory_space(self, resource: cl.CommandQueue) -> OpenCLSpace:
        return space_of(queues.current(resource))

    def is_fault(self, error: BaseException) -> bool:
        return is_device_fault(error) if isinstance(error, cl.Error) else super().is_fault(error)

    def submit(self, resource: cl.CommandQueue, job: Job) -> None:
        if job.is_launcher:
            self._threads_of(resource).launch(job)
        else:
            self._threads_of(resource).enqueue(job)

    def caller_turn(self, resource: cl.CommandQueue) -> AbstractContextManager[Any]:
        return self._threads_of(resource).turns.task

    def call_implementation(
        self, resource: Any, implementation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        queue = queues.current(resource)
        try:
            try:
                result = implementation(queue, *args, **kwargs)
                wait_for_returned(result)
                return result
            finally:
                queues.current(queue).finish()  # The task may have had it replaced, and carried on.
        except (cl.Error, DeviceError):
            queues.repair(queue)
            raise

    def close(self) -> None:
        for threads in self._threads.values():
            threads.close()
        self._threads.clear()

    def _threads_of(self, queue: cl.CommandQueue) -> QueueThreads:
        return self._threads.get(queue.int_ptr) or self._threads.setdefault(
            queue.int_ptr, QueueThreads(queue)
        )
