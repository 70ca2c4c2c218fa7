"""The half of the Dask back end that runs on a worker."""

import asyncio
import functools
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import distributed
import numpy as np
from distributed.utils_comm import gather_from_workers

from dselect.backends.dask.pickling import KeptResult, Pickled, pack
from dselect.backends.discovery import HOST_NAME, discover
from dselect.backends.remote import Elsewhere, Ran, run_and_time
from dselect.backends.remote_errors import PackedError
from dselect.backends.silicon import processor_name
from dselect.core.backend import HOST_PROCESSOR, BackendBase, backend_for
from dselect.core.context import Scope
from dselect.core.errors import DeviceError
from dselect.core.task import Task
from dselect.data import Resident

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
    capacity_bytes: int | None = None
    """The most that a staged task's arrays may take. None for a device that works in the worker's memory."""


class RemoteCall(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_staged: bool = False
    passes_queue: bool = True


class Destination:
    """Says where a call is to run, and for whom. Unpickling it notes when the call reached the worker."""

    def __init__(self, worker_id: str, device: str, client_id: str) -> None:
        self.worker_id = worker_id
        self.device = device
        self.client_id = client_id
        self.arrived_at = time.perf_counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Destination, (self.worker_id, self.device, self.client_id)


Reply = tuple[Pickled | PackedError, float, list[tuple[str, tuple[int, ...], np.dtype[Any]]]]
"""A call's `Ran` or its error; the seconds that it waited behind other tasks on the worker; and the key,
shape and dtype of each result that has stayed there.

A raised error would look like the cluster's. Only in a plain tuple does Dask see the pickle's buffers.
"""


def identify(dask_worker: distributed.Worker) -> WorkerInfo:
    name = dask_worker.address if dask_worker.name is None else str(dask_worker.name)
    return WorkerInfo(dask_worker.id, dask_worker.address, name, dask_worker.nanny)


async def describe(dask_worker: distributed.Worker) -> tuple[WorkerInfo, list[DeviceInfo]]:
    # Probing devices takes seconds, for which the worker's event loop must go on answering.
    devices = await asyncio.to_thread(_devices)
    threads = dask_worker.state.nthreads
    return identify(dask_worker), [device.describe(name, threads) for name, device in devices.items()]


def serve(destination: Destination, packed_call: Pickled, *residents: Pickled) -> Reply | None:
    """The Dask task. None means that the call is for an earlier worker at this address."""
    worker = distributed.get_worker()
    if worker.id != destination.worker_id:
        return None  # Dask repeats the tasks of a worker that died, but ours run once.
    waited_seconds = time.perf_counter() - destination.arrived_at
    device = _devices().get(destination.device)
    if device is None:
        return (
            PackedError(DeviceError(f"the restarted Dask worker has no device {destination.device!r}")),
            0.0,
            [],
        )
    if device.is_opencl:
        distributed.secede()  # Waiting for a device should not keep a thread from the worker's CPU tasks.
    try:
        call: RemoteCall = packed_call.open([pickled.open() for pickled in residents])
        _make_read_only((*call.args, *call.kwargs.values()))
        ready_at = time.perf_counter()
        with device.turn:
            waited_seconds += time.perf_counter() - ready_at
            ran = device.run(call)
        pickled, kept = _pack_result(ran)
    except BaseException as error:
        if "read-only" in " ".join(text for text in error.args if isinstance(text, str)):
            error.add_note("A Dask worker has only a copy of an array argument: return the result instead.")
        return PackedError(error, is_fault=device.backend.is_fault(error)), waited_seconds, []
    keys = []
    if kept:
        keeping = _keep(worker, [KeptResult(result) for result in kept], destination.client_id)
        keys = asyncio.run_coroutine_threadsafe(keeping, worker.loop.asyncio_loop).result()
    return pickled, waited_seconds, [(key, r.shape, r.dtype) for key, r in zip(keys, kept, strict=True)]


async def fetch(key: str, client_id: str, dask_worker: distributed.Worker) -> str:
    """Copy a value straight from a worker that has it, and return the copy's key.

    Under the same key it would be a replica, and Dask's memory manager drops all but one of those.
    """
    who_has = await dask_worker.scheduler.who_has(keys=[key])
    found, *_ = await gather_from_workers(who_has, dask_worker.rpc, who=dask_worker.address)
    if key not in found:
        raise DeviceError(f"no Dask worker could send {key}")
    return (await _keep(dask_worker, [found[key]], client_id))[0]


def _pack_result(ran: Ran) -> tuple[Pickled, list[Resident]]:
    def stays(value: Any) -> bool:
        return isinstance(value, Resident) and bool(value.copies.origin)  # A staged task or `keep` made it.

    try:
        return pack(ran, stays, writable=True)  # A view of an argument is read-only here, but only here.
    except Exception as error:
        message = f"the task ran, but its result cannot be pickled to leave the Dask worker ({error})"
        raise TypeError(f"{message}: return NumPy arrays or plain data") from None


async def _keep(worker: distributed.Worker, values: list[Pickled], client_id: str) -> list[str]:
    """What `scatter` does inside a task, but on behalf of the caller's client. It returns their keys.

    As a task's own result, each would need another task to set it apart, which would wait for a free thread,
    and the scheduler would remember its whole ancestry.
    """
    by_key = {f"dselect-kept-{uuid.uuid4().hex}": value for value in values}
    worker.update_data(by_key)
    await worker.scheduler.update_data(
        who_has={key: [worker.address] for key in by_key},
        nbytes={key: value.nbytes for key, value in by_key.items()},
        client=client_id,
    )
    return list(by_key)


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

    def run(self, call: RemoteCall) -> Ran:
        def without_queue(queue: Any, /, *args: Any, **kwargs: Any) -> Any:
            return call.function(*args, **kwargs)

        function = without_queue if self.is_opencl and not call.passes_queue else call.function
        task = Task(call.name, staged=call.is_staged).extend(**{self.backend.kind: function})
        scope = Scope(self.resource, self.resource, self.backend)
        return run_and_time(scope, task.run, (self.resource, *call.args), call.kwargs)

    def describe(self, name: str, threads: int) -> DeviceInfo:
        if not self.is_opencl:
            return DeviceInfo(
                name, "cpu", f"{processor_name()}, Dask worker of {threads}", threads, True, None
            )
        queue = self.resource
        space = self.backend.memory_space(queue)
        return DeviceInfo(
            name,
            "opencl",
            f"{self.backend.identity(queue)}, on a Dask worker",
            1,
            self.backend.silicon(queue) == HOST_PROCESSOR,
            SimpleNamespace(**{each: getattr(queue.device, each, None) for each in _DEVICE_PROPERTIES}),
            None if space.shares_host_memory else space.capacity_bytes,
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
