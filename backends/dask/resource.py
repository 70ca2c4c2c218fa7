"""One device of one Dask worker, and the way that a function and its arguments go there."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from dselect.backends.dask.pickling import Pickled, pack
from dselect.backends.dask.space import RemoteArray, WorkerSpace
from dselect.backends.dask.worker import DeviceInfo, RemoteCall
from dselect.backends.remote import Ran
from dselect.backends.remote_errors import PackedError
from dselect.backends.threads import WaitingThreads
from dselect.data import Resident
from dselect.data.adoption import space_holding
from dselect.data.calls import capacity_refusal
from dselect.opencl.arrays import buffer_refusal

# One call runs while the next travels, so that a worker does not stand idle for each round trip.
CALLS_PER_THREAD = 2


class TimedFuture(Future[Any]):
    ran: Ran


class DaskResource:
    """As launchers, `accepts` and `Submission.resource` see it. Those need only the names in the manual."""

    def __init__(self, name: str, space: WorkerSpace, info: DeviceInfo) -> None:
        self.name = name
        self.kind = info.kind
        self.client = space.connection.client
        self.device = info.properties
        """The main properties of the `pyopencl.Device`, under the same names. None for a CPU."""
        self.space = space
        self.info = info
        self.senders = WaitingThreads("dselect-dask", CALLS_PER_THREAD * info.concurrency)

    @property
    def address(self) -> str:
        """The worker's. It changes if the worker is restarted."""
        return self.space.connection.worker.address

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run `function(*args, **kwargs)` there, as an executor would."""
        future = TimedFuture()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.ran = self.run(
                        RemoteCall(name_of(function), function, args, kwargs, passes_queue=False)
                    )
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(future.ran.result)

        self.senders.put(run)
        return future

    def run(self, call: RemoteCall) -> Ran:
        """Run it there and wait. All of the round trip that is neither running nor queueing is transfer."""
        started = time.perf_counter()
        pickled, arrays = self._pack(call)
        packing_seconds = time.perf_counter() - started
        # Moving a resident is timed and reported apart.
        there = [each.on(self.space) if isinstance(each, Resident) else each for each in arrays]
        started = time.perf_counter() - packing_seconds
        outcome, waited_seconds, kept = self.space.connection.serve(
            self.info, pickled, [a.future for a in there]
        )
        if isinstance(outcome, PackedError):
            raise outcome.unpack()
        origin = f"task {call.name!r} on {self.name!r}"
        ran: Ran = outcome.open([Resident.adopt(self.space, self._claim(*each), origin) for each in kept])
        transfer_seconds = max(time.perf_counter() - started - waited_seconds - ran.seconds, 0.0)
        return ran._replace(
            transfer_seconds=transfer_seconds, transfer_bytes=inline_bytes(call.args, call.kwargs)
        )

    def __repr__(self) -> str:
        return f"<DaskResource {self.name!r}>"

    def _pack(self, call: RemoteCall) -> tuple[Pickled, list[Resident | RemoteArray]]:
        try:
            return pack(call, travels_apart)
        except Exception as error:
            raise TypeError(
                f"the task or its arguments cannot be pickled for {self.space} ({error}): "
                "pass plain data, or run it on a local resource"
            ) from error

    def _claim(self, key: str, shape: tuple[int, ...], dtype: Any) -> RemoteArray:
        return RemoteArray(self.space, self.space.connection.claim(key), shape, dtype)


def travels_apart(value: Any) -> bool:
    return isinstance(value, Resident | RemoteArray)


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def staging_refusal(device: DeviceInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """What the worker would say of a staged task's arrays, once it was too late to choose another resource.

    The `WorkerSpace` cannot say it, as the worker's CPU shares that.
    """
    if device.properties is None:
        return None
    total = 0
    for value in {id(value): value for value in (*args, *kwargs.values())}.values():
        if isinstance(value, Resident | np.ndarray):
            dtype = value.dtype
        elif (space := space_holding(value)) is not None:
            dtype = space.numpy_dtype(value)
        else:
            continue
        if reason := buffer_refusal(dtype, value.nbytes, device.properties.max_mem_alloc_size):
            return reason
        total += value.nbytes
    return capacity_refusal(total, device.capacity_bytes)


def inline_bytes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """An estimate, with no pickling, of what goes with each call. A list or tuple is judged by one item."""
    total = 0
    for value in (*args, *kwargs.values()):
        count, item = (len(value), value[0]) if isinstance(value, list | tuple) and value else (1, value)
        if isinstance(item, bytes | bytearray | str):
            total += count * len(item)
        elif not travels_apart(item):
            nbytes = getattr(item, "nbytes", None)
            total += count * (nbytes if isinstance(nbytes, int) else 8)
    return total
