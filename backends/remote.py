"""What back ends share when a task runs in another process."""

import array
import inspect
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from dselect.backends.remote_errors import PackedError
from dselect.core.context import Scope
from dselect.core.interrupts import exposed
from dselect.core.job import Job
from dselect.core.keys import unwrap
from dselect.core.task import Task

T = TypeVar("T")

OUT_REFUSAL = "is another process, which would write to a copy of out= (use the returned array instead)"


class Ran(NamedTuple):
    """What comes back from a task that ran elsewhere."""

    result: Any
    seconds: float
    notes: Sequence[str] = ()
    transfer_seconds: float = 0.0
    transfer_bytes: int = 0


class Elsewhere(Executor):
    """`current_resource()` in a worker process: that process's own CPU, so that `Task.run` works there."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def run_and_time(
    scope: Scope, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Ran:
    started = time.perf_counter()
    result = scope.call(function, *args, **kwargs)
    seconds = time.perf_counter() - started - scope.transfer_seconds
    return Ran(result, seconds, scope.notes, scope.transfer_seconds, scope.transfer_bytes)


def finish_with(job: Job, ran: Ran) -> None:
    job.notes += ran.notes
    result = ran.result.unpack() if isinstance(ran.result, PackedError) else ran.result
    job.finish(result, ran.seconds, transfer_seconds=ran.transfer_seconds, transfer_bytes=ran.transfer_bytes)


def has_out(function: Callable[..., Any], kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call gives an array as `out`, by keyword, by position or through `functools.partial`."""
    names = _remembered(_parameters, _parameter_names, function)[kind != "cpu" :]
    out = (unwrap(function)[2] | dict(zip(names, args, strict=False)) | kwargs).get("out")
    outs = out if isinstance(out, tuple) else (out,)
    return any(hasattr(each, "shape") or isinstance(each, bytearray | array.array) for each in outs)


def functions_for(task: Task, kind: str) -> Iterable[Callable[..., Any]]:
    """All that a policy may choose among."""
    return task.variants[kind].values() if kind in task.variants else [task.implementations[kind]]


class PortableJob:
    """A task on its way through an executor. A copy of it, pickled or forked, has no job."""

    def __init__(self, job: Job) -> None:
        self.job: Job | None = job
        self.pid = os.getpid()
        self.call = job.implementation, job.args, job.kwargs
        self.has_out = has_out(job.implementation, "cpu", job.args, job.kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"job": None}


class Reply(NamedTuple):
    """Errors come back as values, since executors mangle some and are broken by others."""

    ran_here: bool
    outcome: Ran | PackedError | BaseException | None
    """None if it was not run, because of its `out`."""


def run_anywhere(portable: PortableJob) -> Reply:
    """What an executor of unknown kind is asked to call."""
    if (job := portable.job) is not None and portable.pid == os.getpid():
        try:
            started = time.perf_counter()
            result = exposed(job.run)
            return Reply(True, Ran(result, time.perf_counter() - started - job.transfer_seconds))
        except BaseException as error:
            return Reply(True, error)
    if portable.has_out:
        return Reply(False, None)
    try:
        ran = run_and_time(Scope(Elsewhere()), *portable.call)
    except BaseException as error:
        return Reply(False, PackedError(error))
    is_error = isinstance(ran.result, BaseException)  # One that is returned can break a pool too.
    return Reply(False, ran._replace(result=PackedError(ran.result)) if is_error else ran)


class Portability:
    """Says which calls cannot go to another process. Each implementation is pickled once, to find out."""

    def __init__(self, pickle: Callable[[Any], object]) -> None:
        self._pickle = pickle
        self._refusals: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()

    def refusal(self, task: Task, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        for function in functions_for(task, kind):
            if has_out(function, kind, args, kwargs):
                return OUT_REFUSAL
            if reason := _remembered(self._refusals, self.pickling_refusal, function):
                return reason
        return None

    def pickling_refusal(self, function: Callable[..., Any], role: str = "the task") -> str | None:
        try:
            self._pickle(function)
        except Exception as error:
            return (
                f"is another process, and {role} cannot be pickled ({error}): "
                "use a top-level function that captures only plain data"
            )
        return None


_parameters: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []


def _remembered(answers: WeakKeyDictionary[Any, T], ask: Callable[[Any], T], function: Any) -> T:
    try:
        return answers[function]
    except KeyError:
        return answers.setdefault(function, ask(function))
    except TypeError:  # It cannot be hashed, or referred to weakly.
        return ask(function)
