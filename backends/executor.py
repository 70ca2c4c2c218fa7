"""`concurrent.futures` executors: threads, processes, and any other."""

import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from types import FunctionType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from dselect.backends.remote import (
    OUT_REFUSAL,
    Elsewhere,
    Portability,
    PortableJob,
    Ran,
    Reply,
    finish_with,
    functions_for,
    has_out,
    run_anywhere,
)
from dselect.backends.remote_errors import PackedError
from dselect.backends.silicon import processor_name
from dselect.core import lifecycle
from dselect.core.backend import HOST_PROCESSOR, BackendBase
from dselect.core.interrupts import shielded
from dselect.core.job import Job
from dselect.core.task import Task

T = TypeVar("T")


class HostExecutor(ThreadPoolExecutor):
    """The CPU as `discover` offers it. It has one worker, because NumPy's BLAS takes every core itself."""

    def __init__(self) -> None:
        super().__init__(max_workers=1, thread_name_prefix="dselect-cpu")
        self.turn = threading.RLock()
        """Held by whoever runs a task for it: its worker, or a caller who would only sit and wait."""
        self._is_closed = False  # Python sets `_shutdown` itself when the main thread ends.

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            return super().submit(fn, *args, **kwargs)
        except RuntimeError:
            if self._is_closed or not lifecycle.exiting:
                raise
        # Pools stop when the main thread ends, but the program's other threads may go on for long.
        return Elsewhere().submit(fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_closed = True
        super().shutdown(wait, cancel_futures=cancel_futures)

    def __repr__(self) -> str:
        return "<CPU executor>"


class _CpuBackend(BackendBase):
    kind = "cpu"

    def submit(self, resource: Executor, job: Job) -> None:
        try:
            if job.is_launcher:
                _launch(job)
            else:
                self._submit_task(resource, job)
        except RuntimeError as error:
            # Executors refuse work in these words, with no class of their own. As a fault, it rests them.
            if str(error).startswith("cannot schedule new futures"):
                raise BrokenExecutor(*error.args) from error
            raise

    @abstractmethod
    def _submit_task(self, executor: Executor, job: Job) -> None: ...

    def concurrency(self, resource: Executor) -> int:
        return getattr(resource, "_max_workers", None) or 1  # Executors have no public way to ask.

    def takes_moved_tasks(self, resource: Executor) -> bool:
        return not (getattr(resource, "_shutdown", False) or getattr(resource, "_shutdown_thread", False))

    def silicon(self, resource: Executor) -> Hashable:
        return HOST_PROCESSOR

    def identity(self, resource: Executor) -> str:
        return f"{processor_name()}, {type(resource).__name__} of {self.concurrency(resource)}"


class ThreadBackend(_CpuBackend):
    claims_jobs = True

    def accepts(self, resource: Any) -> bool:
        return _is_thread_pool(resource)

    def caller_turn(self, resource: Executor) -> AbstractContextManager[Any] | None:
        return resource.turn if isinstance(resource, HostExecutor) else None

    def _submit_task(self, executor: Executor, job: Job) -> None:
        future = executor.submit(job.execute, self.caller_turn(executor))
        future.add_done_callback(partial(_end_if_never_run, job))


class ExecutorBackend(_CpuBackend):
    """Any executor. Whether it runs tasks in this process is known only once it has run one."""

    def accepts(self, resource: Any) -> bool:
        return isinstance(resource, Executor)

    def call_refusal(
        self, resource: Any, task: Task, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        functions = functions_for(task, "cpu") if runs_here(resource) is False else ()
        return OUT_REFUSAL if any(has_out(function, "cpu", args, kwargs) for function in functions) else None

    def _submit_task(self, executor: Executor, job: Job) -> None:
        shielded(self._send, executor, job)

    def _send(self, executor: Executor, job: Job) -> None:
        future = executor.submit(run_anywhere, PortableJob(job))
        future.add_done_callback(partial(end_with, job, partial(_finish_task, executor)))


class ProcessBackend(ExecutorBackend):
    holds_only_enqueued = True

    def handover_limit(self, resource: Executor) -> int:
        return self.concurrency(resource)

    def accepts(self, resource: Any) -> bool:
        return _is_process_pool(resource)

    def call_refusal(
        self, resource: Any, task: Task, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        return _portability().refusal(task, self.kind, args, kwargs)


def runs_here(executor: Executor) -> bool | None:
    """Whether its tasks share this process's memory. None until that has been seen."""
    if _is_thread_pool(executor) or isinstance(executor, Elsewhere):
        return True
    with suppress(TypeError):  # It cannot be hashed.
        return False if _is_process_pool(executor) else _seen_to_run_here.get(executor)
    return None


_seen_to_run_here: WeakKeyDictionary[Executor, bool] = WeakKeyDictionary()


def pickling_refusal(resource: Any, function: Any, role: str = "a function that it is given") -> str | None:
    """Why `function`, an argument of a task, cannot go to `resource`. A function is pickled by name alone."""
    is_sent = isinstance(function, FunctionType) and _is_process_pool(resource)
    return _portability().pickling_refusal(function, role) if is_sent else None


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


def _is_thread_pool(resource: Any) -> bool:
    # A pool of interpreters is a `ThreadPoolExecutor` too, but pickles its tasks.
    return isinstance(resource, ThreadPoolExecutor) and type(resource).__name__ != "InterpreterPoolExecutor"


def _is_process_pool(resource: Any) -> bool:
    process = sys.modules.get("concurrent.futures.process")  # Importing it would slow every start.
    return process is not None and isinstance(resource, process.ProcessPoolExecutor)


@cache
def _portability() -> Portability:
    from multiprocessing.reduction import ForkingPickler

    return Portability(ForkingPickler.dumps)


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


def _finish_task(executor: Executor, job: Job, reply: Reply) -> None:
    with suppress(TypeError):
        _seen_to_run_here[executor] = reply.ran_here
    if reply.outcome is None:
        job.refuse(OUT_REFUSAL)
    elif isinstance(reply.outcome, Ran):
        finish_with(job, reply.outcome)
    else:
        job.fail(reply.outcome.unpack() if isinstance(reply.outcome, PackedError) else reply.outcome)
