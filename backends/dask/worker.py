"""The half of the Dask back end that runs on a worker."""

import asyncio
import functools
import threading
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import distributed
import numpy as np

from dselect.backends.dask.parcel import Parcel, pack
from dselect.backends.discovery import HOST_NAME, discover
from dselect.backends.executor import processor_name
from dselect.backends.remote import Elsewhere, run_and_time
from dselect.backends.remote_errors import PackedError
from dselect.core.backend import HOST_PROCESSOR, BackendBase, backend_for
from dselect.core.context import Scope
from dselect.core.errors import DeviceError

# What a task's `accepts` is likely to ask of `queue.device`.
_DEVICE_PROPERTIES = (
    "name", "vendor", "type", "version", "driver_version", "extensions", "double_fp_config", "image_support",
    "global_mem_size", "max_mem_alloc_size", "local_mem_size", "max_compute_units", "max_work_group_size",
)  # fmt: skip


@dataclass(frozen=True)
class WorkerInfo:
    """One worker process. A restart gives a new `id`, and usually a new address."""

    id: str
    address: str
    name: str
    nanny: str | None

    def succeeds(self, other: "WorkerInfo") -> bool:
        return self.name == other.name or (self.nanny is not None and self.nanny == other.nanny)


@dataclass(frozen=True)
class DeviceInfo:
    """A worker's CPU, or one of its OpenCL devices."""

    name: str
    kind: str
    identity: str
    concurrency: int
    uses_host_processor: bool
    properties: SimpleNamespace | None


class Ticket:
    """Says where a call is to run. Unpickling it notes when the call reached the worker."""

    def __init__(self, worker_id: str, device: str, passes_queue: bool) -> None:
        self.worker_id = worker_id
        self.device = device
        self.passes_queue = passes_queue
        self.arrived_at = time.perf_counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Ticket, (self.worker_id, self.device, self.passes_queue)


Reply = tuple[Parcel | PackedError, float]
"""A call's `Ran` or its error, and the seconds that it waited behind other tasks on the worker.

A raised error would look like the cluster's. Only in a plain tuple does Dask see the parcel's buffers.
"""


def identify(dask_worker: distributed.Worker) -> WorkerInfo:
    name = dask_worker.address if dask_worker.name is None else str(dask_worker.name)
    return WorkerInfo(dask_worker.id, dask_worker.address, name, dask_worker.nanny)


async def describe(dask_worker: distributed.Worker) -> tuple[WorkerInfo, list[DeviceInfo]]:
    # Probing devices takes seconds, for which the worker's event loop must go on answering.
    devices = await asyncio.to_thread(_devices)
    threads = dask_worker.state.nthreads
    return identify(dask_worker), [device.describe(name, threads) for name, device in devices.items()]


def serve(ticket: Ticket, call: Parcel, *pinned: Parcel) -> Reply | None:
    """The Dask task. None means that the ticket is for an earlier worker at this address."""
    if distributed.get_worker().id != ticket.worker_id:
        return None  # Dask repeats the tasks of a worker that died, but ours run once.
    waited_seconds = time.perf_counter() - ticket.arrived_at
    device = _devices().get(ticket.device)
    if device is None:
        return PackedError(DeviceError(f"the restarted Dask worker has no device {ticket.device!r}")), 0.0
    if device.is_opencl:
        distributed.secede()  # Waiting for a device should not keep a thread from the worker's CPU tasks.
    try:
        function, args, kwargs = call.open([parcel.open() for parcel in pinned])
        _make_read_only((*args, *kwargs.values()))
        if device.is_opencl:
            function = functools.partial(device.call, function, ticket.passes_queue)
        ready_at = time.perf_counter()
        with device.turn:
            waited_seconds += time.perf_counter() - ready_at
            ran = run_and_time(
                Scope(device.resource, device.resource, device.backend), function, args, kwargs
            )
    except BaseException as error:
        if "read-only" in " ".join(text for text in error.args if isinstance(text, str)):
            error.add_note("A Dask worker has only a copy of an array argument: return the result instead.")
        return PackedError(error, is_fault=device.backend.is_fault(error)), waited_seconds
    if isinstance(ran.result, np.ndarray) and not ran.result.flags.writeable:  # A view of an argument.
        ran = ran._replace(result=ran.result.copy())
    try:
        return pack(ran), waited_seconds
    except Exception as error:
        message = f"the task ran, but its result cannot be pickled to leave the Dask worker ({error})"
        return PackedError(TypeError(f"{message}: return NumPy arrays or plain data")), waited_seconds


def _make_read_only(values: Iterable[Any], depth: int = 1) -> None:
    """Turn a write to the worker's copy, which the caller would never see, into an error."""
    for value in values:
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
        elif depth and isinstance(value, list | tuple | dict):
            _make_read_only(value.values() if isinstance(value, dict) else value, depth - 1)


@dataclass(frozen=True)
class _Device:
    resource: Any
    backend: BackendBase
    turn: AbstractContextManager[Any] = field(default_factory=nullcontext)

    @property
    def is_opencl(self) -> bool:
        return self.backend.kind == "opencl"

    def call(self, function: Any, passes_queue: bool, /, *args: Any, **kwargs: Any) -> Any:
        def without_queue(queue: Any, /, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        return self.backend.call_implementation(
            self.resource, function if passes_queue else without_queue, args, kwargs
        )

    def describe(self, name: str, threads: int) -> DeviceInfo:
        if not self.is_opencl:
            return DeviceInfo(
                name, "cpu", f"{processor_name()}, Dask worker of {threads}", threads, True, None
            )
        queue = self.resource
        return DeviceInfo(
            name,
            "opencl",
            f"{self.backend.identity(queue)}, on a Dask worker",
            1,
            self.backend.silicon(queue) == HOST_PROCESSOR,
            SimpleNamespace(**{each: getattr(queue.device, each, None) for each in _DEVICE_PROPERTIES}),
        )


_discovering = threading.Lock()


def _devices() -> dict[str, _Device]:
    with _discovering:
        return _discover_once()


@functools.cache
def _discover_once() -> dict[str, _Device]:
    devices = {}
    for name, resource in discover().items():
        if name == HOST_NAME:  # Tasks run on Dask's own threads, not on this executor's.
            devices[name] = _Device(Elsewhere(), backend_for(resource))
        else:
            devices[name] = _Device(resource, backend_for(resource), threading.Lock())
    return devices
