"""`concurrent.futures` executors: threads, processes, and any other."""

import os
import platform
import sys
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import Any

from dselect.backends.remote import Elsewhere, Portability, finish_with, run_and_time
from dselect.core.backend import HOST_PROCESSOR, BackendBase
from dselect.core.context import Scope
from dselect.core.interrupts import shielded
from dselect.core.job import Job
from dselect.core.task import Task


class HostExecutor(ThreadPoolExecutor):
    """The CPU as `discover` offers it. It has one worker, because NumPy's BLAS takes every core itself."""

    def __init__(self) -> None:
        super().__init__(max_workers=1, thread_name_prefix="dselect-cpu")

    def __repr__(self) -> str:
        return "<CPU executor>"


class ExecutorBackend(BackendBase):
    """Any executor. Tasks are timed where they run, and may be pickled on the way."""

    kind = "cpu"

    def accepts(self, resource: Any) -> bool:
        return isinstance(resource, Executor)

    def concurrency(self, resource: Executor) -> int:
        return getattr(resource, "_max_workers", None) or 1  # Executors have no public way to ask.

    def silicon(self, resource: Executor) -> Hashable:
        return HOST_PROCESSOR

    def identity(self, resource: Executor) -> str:
        return f"{processor_name()}, {type(resource).__name__} of {self.concurrency(resource)}"

    def submit(self, resource: Executor, job: Job) -> None:
        if job.is_launcher:
            _launch(job)
        else:
            shielded(self._submit_task, resource, job)

    def _submit_task(self, executor: Executor, job: Job) -> None:
        scope = _TravellingScope(job.resource, executor, self)
        future = executor.submit(run_and_time, scope, job.implementation, job.args, job.kwargs)
        future.add_done_callback(partial(end_with, job, finish_with))


class ThreadBackend(ExecutorBackend):
    claims_jobs = True

    def accepts(self, resource: Any) -> bool:
        # A pool of interpreters is a `ThreadPoolExecutor` too, but pickles its tasks.
        return (
            isinstance(resource, ThreadPoolExecutor) and type(resource).__name__ != "InterpreterPoolExecutor"
        )

    def submit(self, resource: Executor, job: Job) -> None:
        if job.queues:
            resource.submit(job.execute).add_done_callback(partial(_end_if_never_run, job))
        else:
            _launch(job)


class ProcessBackend(ExecutorBackend):
    @cached_property
    def _portability(self) -> Portability:
        from multiprocessing.reduction import ForkingPickler

        return Portability(ForkingPickler.dumps)

    def accepts(self, resource: Any) -> bool:
        process = sys.modules.get("concurrent.futures.process")  # Importing it would slow every start.
        return process is not None and isinstance(resource, process.ProcessPoolExecutor)

    def call_refusal(
        self, resource: Any, task: Task, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        return self._portability.refusal(task, self.kind, args, kwargs)


@cache
def processor_name() -> str:
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            model = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        model = platform.processor() or platform.machine()
    return f"{model} ({os.cpu_count()} cores)"


class _TravellingScope(Scope):
    """An executor cannot be pickled, so in another process a stand-in takes its place."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Scope, (Elsewhere(),)


def end_with(job: Job, finish: Callable[[Job, Any], None], future: Future[Any]) -> None:
    """End `job` as `future` ended, through `finish` if it has a result."""
    if future.cancelled():
        job.cancel()
    elif (error := future.exception()) is not None:
        job.fail(error)
    else:
        finish(job, future.result())


def finish_launch(job: Job, result: Any) -> None:
    job.finish(result, job.unqueued_seconds())


def _launch(job: Job) -> None:
    launched = job.run()
    if isinstance(launched, Future):
        shielded(launched.add_done_callback, partial(end_with, job, finish_launch))
    else:
        job.finish(launched)


def _end_if_never_run(job: Job, future: Future[None]) -> None:
    """The executor was shut down with `cancel_futures`, or its initializer broke it."""
    if not job.ended:
        if future.cancelled():
            job.withdraw()
        elif (error := future.exception()) is not None:
            job.abandon(error)
