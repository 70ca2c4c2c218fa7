"""A Dask cluster's workers as resources: each one's CPU, and each of its OpenCL devices."""

import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any

import distributed

from dselect.backends.dask import worker as dask_worker
from dselect.backends.dask.link import Link
from dselect.backends.dask.parcel import pack
from dselect.backends.dask.worker import DeviceInfo
from dselect.backends.executor import end_with, finish_launch
from dselect.backends.remote import Portability, Ran, finish_with
from dselect.backends.remote_errors import is_remote_fault
from dselect.backends.threads import WaitingThreads
from dselect.core import context
from dselect.core.backend import BackendBase
from dselect.core.errors import NoResourceError, warn
from dselect.core.job import Job
from dselect.core.task import Task

# One call runs while the next travels, so that a worker does not stand idle for each round trip.
CALLS_PER_THREAD = 2


def resources(client: distributed.Client) -> dict[str, "DaskResource"]:
    """The CPU and the OpenCL devices of each worker that the cluster has now, by names such as "dask:0/cpu".

    Any policy takes them, alone or merged with `dselect.discover()`. The client stays the caller's to close.
    """
    if not isinstance(client, distributed.Client):
        raise TypeError(
            f"client must be a distributed.Client, not {client!r}: pass Client(cluster_or_address)"
        )
    if client.asynchronous:
        raise TypeError("client is asynchronous: make it without asynchronous=True; submit_async still works")
    if client.status != "running":
        raise RuntimeError(f"client is {client.status}: pass one that is connected to its scheduler")

    answers = client.run(dask_worker.describe, on_error="return")
    failures = [
        f"{address} ({error!r})" for address, error in answers.items() if isinstance(error, Exception)
    ]
    described = [answer for answer in answers.values() if not isinstance(answer, Exception)]
    if failures:
        message = f"cannot use Dask workers {', '.join(failures)}: each needs dselect installed and working"
        if not described:
            raise NoResourceError(message)
        warn(message)
    if not described:
        raise ValueError("the Dask cluster has no workers yet: call client.wait_for_workers(n) first")

    found = {}
    # Shorter names first, so that worker 2 comes before worker 10.
    for worker, devices in sorted(described, key=lambda answer: (len(answer[0].name), answer[0].name)):
        link = Link(client, worker, answers)
        for device in devices:
            name = f"dask:{worker.name.rpartition('://')[2]}/{device.name}"
            found[name] = DaskResource(name, link, device)
    return found


class DaskResource:
    """One device of one worker, as launchers, `accepts` and `Submission.resource` see it."""

    def __init__(self, name: str, link: Link, info: DeviceInfo) -> None:
        self.name = name
        self.kind = info.kind
        self.client = link.client
        self.device = info.properties
        """The main properties of the `pyopencl.Device`, under the same names. None for a CPU."""
        self._link = link
        self._info = info
        self._lane = WaitingThreads("dselect-dask", CALLS_PER_THREAD * info.concurrency)

    @property
    def address(self) -> str:
        """The worker's. It changes if the worker is restarted."""
        return self._link.worker.address

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run `function(*args, **kwargs)` there, as an executor would."""
        future = _TimedFuture()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    ran = self._link.run(self._info, function, args, kwargs, passes_queue=False)
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.ran = ran
                    future.set_result(ran.result)

        self._lane.put(run)
        return future

    def __repr__(self) -> str:
        return f"<DaskResource {self.name!r}>"


class DaskBackend(BackendBase):
    claims_jobs = True

    def __init__(self) -> None:
        self._portability = Portability(lambda function: pack(function, []))
        self._waiters = WaitingThreads("dselect-dask")

    def accepts(self, resource: Any) -> bool:
        return isinstance(resource, DaskResource)

    def resource_kind(self, resource: DaskResource) -> str:
        return resource.kind

    def concurrency(self, resource: DaskResource) -> int:
        return resource._info.concurrency

    def identity(self, resource: DaskResource) -> str:
        return resource._info.identity

    def silicon(self, resource: DaskResource) -> Hashable:
        return resource._link if resource._info.uses_host_processor else None

    def is_fault(self, error: BaseException) -> bool:
        return (
            is_remote_fault(error) or isinstance(error, distributed.KilledWorker) or super().is_fault(error)
        )

    def bytes_to_transfer(self, resource: DaskResource, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        return resource._link.bytes_to_send(args, kwargs)

    def call_refusal(
        self, resource: DaskResource, task: Task, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        return self._portability.refusal(task, resource.kind, args, kwargs)

    def submit(self, resource: DaskResource, job: Job) -> None:
        if not job.is_launcher:
            resource._lane.put(partial(_run_task, resource, job))
            return
        launched = job.run()
        if isinstance(launched, Future):
            launched.add_done_callback(partial(_end_launch, job))
        elif isinstance(launched, distributed.Future):
            self._waiters.put(partial(_await_dask_future, resource, job, launched))
        else:
            job.finish(launched)

    def call_implementation(
        self, resource: Any, implementation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        ran = resource._link.run(resource._info, implementation, args, kwargs, passes_queue=True)
        for line in ran.notes:
            context.note(line)
        return ran.result


def _run_task(resource: DaskResource, job: Job) -> None:
    if not job.claim():
        return
    job.started_at = time.perf_counter()
    try:
        ran = resource._link.run(resource._info, job.implementation, job.args, job.kwargs, passes_queue=True)
    except BaseException as error:
        job.fail(error)
    else:
        finish_with(job, ran)


def _await_dask_future(resource: DaskResource, job: Job, future: distributed.Future) -> None:
    try:
        result = resource._link.result_of(future)
    except BaseException as error:
        job.fail(error)
    else:
        finish_launch(job, result)


def _end_launch(job: Job, future: Future[Any]) -> None:
    if isinstance(future, _TimedFuture):
        end_with(job, lambda job, _: finish_with(job, future.ran), future)
    else:
        end_with(job, finish_launch, future)


class _TimedFuture(Future[Any]):
    ran: Ran
