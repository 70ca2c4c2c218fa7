"""Runs tasks and launchers on the devices of Dask workers."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any

import distributed

from dselect.backends.dask.pickling import pack
from dselect.backends.dask.resource import (
    CALLS_PER_THREAD,
    DaskResource,
    TimedFuture,
    inline_bytes,
    name_of,
    staging_refusal,
    travels_apart,
)
from dselect.backends.dask.space import WorkerSpace
from dselect.backends.dask.worker import RemoteCall
from dselect.backends.executor import end_with, finish_launch
from dselect.backends.remote import Portability, finish_with
from dselect.backends.remote_errors import is_remote_fault
from dselect.backends.threads import WaitingThreads
from dselect.core import context
from dselect.core.backend import BackendBase
from dselect.core.job import Job
from dselect.core.task import Task


class DaskBackend(BackendBase):
    claims_jobs = True

    def __init__(self) -> None:
        self._portability = Portability(lambda function: pack(function, travels_apart))
        self._waiters = WaitingThreads("dselect-dask")

    def accepts(self, resource: Any) -> bool:
        return isinstance(resource, DaskResource)

    def resource_kind(self, resource: DaskResource) -> str:
        return resource.kind

    def concurrency(self, resource: DaskResource) -> int:
        return resource.info.concurrency

    def handover_limit(self, resource: DaskResource) -> int:
        return CALLS_PER_THREAD * resource.info.concurrency

    def identity(self, resource: DaskResource) -> str:
        return resource.info.identity

    def silicon(self, resource: DaskResource) -> Hashable:
        return resource.space if resource.info.uses_host_processor else None

    def memory_space(self, resource: DaskResource) -> WorkerSpace:
        return resource.space

    def is_fault(self, error: BaseException) -> bool:
        return (
            is_remote_fault(error) or isinstance(error, distributed.KilledWorker) or super().is_fault(error)
        )

    def bytes_to_transfer(self, resource: DaskResource, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        return inline_bytes(args, kwargs)

    def call_refusal(
        self, resource: DaskResource, task: Task, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        reason = self._portability.refusal(task, resource.kind, args, kwargs)
        return reason or (staging_refusal(resource.info, args, kwargs) if task.staged else None)

    def submit(self, resource: DaskResource, job: Job) -> None:
        if not job.is_launcher:
            resource.senders.put(partial(_run_task, resource, job))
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
        is_staged = context.local.scope is not None and context.local.scope.arrays is not None
        ran = resource.run(RemoteCall(name_of(implementation), implementation, args, kwargs, is_staged))
        for line in ran.notes:
            context.note(line)
        return ran.result


def _run_task(resource: DaskResource, job: Job) -> None:
    if not job.claim():
        return
    try:
        call = RemoteCall(job.task.name, job.implementation, job.args, job.kwargs, job.task.staged)
        ran = job.call(resource.run, call)
    except BaseException as error:
        job.fail(error)
    else:
        finish_with(job, ran)


def _await_dask_future(resource: DaskResource, job: Job, future: distributed.Future) -> None:
    try:
        result = resource.space.connection.result_of(future)
    except BaseException as error:
        job.fail(error)
    else:
        finish_launch(job, result)


def _end_launch(job: Job, future: Future[Any]) -> None:
    if isinstance(future, TimedFuture):
        end_with(job, lambda job, _: finish_with(job, future.ran), future)
    else:
        end_with(job, finish_launch, future)
