"""What back ends share when a task runs in another process."""

import inspect
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from dselect.core.context import Scope
from dselect.core.job import Job
from dselect.core.keys import unwrap
from dselect.core.task import Task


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
    job.finish(
        ran.result, ran.seconds, transfer_seconds=ran.transfer_seconds, transfer_bytes=ran.transfer_bytes
    )


OUT_REFUSAL = "is another process, which would write to a copy of out= (use the returned array instead)"


def has_out(task: Task, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call gives an array as `out`, by keyword, by position or through `functools.partial`."""
    function = task.implementations[kind]
    by_kind = _parameters.setdefault(task, {})
    if kind not in by_kind:
        by_kind[kind] = _parameter_names(function)[kind != "cpu" :]
    out = (unwrap(function)[2] | dict(zip(by_kind[kind], args, strict=False)) | kwargs).get("out")
    return any(hasattr(each, "shape") for each in (out if isinstance(out, tuple) else (out,)))


_parameters: WeakKeyDictionary[Task, dict[str, list[str]]] = WeakKeyDictionary()


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []


class Portability:
    """Says which calls cannot go to another process. Each implementation is pickled once, to find out."""

    def __init__(self, pickle: Callable[[Any], object]) -> None:
        self._pickle = pickle
        self._known: WeakKeyDictionary[Task, dict[str, str | None]] = WeakKeyDictionary()

    def refusal(self, task: Task, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if has_out(task, kind, args, kwargs):
            return OUT_REFUSAL
        by_kind = self._known.setdefault(task, {})
        if kind not in by_kind:
            by_kind[kind] = self.pickling_refusal(task.implementations[kind], "the task")
        return by_kind[kind]

    def pickling_refusal(self, function: Callable[..., Any], role: str) -> str | None:
        try:
            self._pickle(function)
        except Exception as error:
            return (
                f"is another process, and {role} cannot be pickled ({error}): "
                "use a top-level function that captures only plain data"
            )
        return None
