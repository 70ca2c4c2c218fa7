"""What back ends share when a task runs in another process."""

import inspect
import time
from collections.abc import Callable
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
    notes: list[str]
    transfer_seconds: float
    transfer_bytes: int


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


class Portability:
    """Says which calls cannot go to another process. What depends on the task alone is worked out once."""

    def __init__(self, pickle: Callable[[Any], object]) -> None:
        self._pickle = pickle
        self._known: WeakKeyDictionary[Task, dict[str, tuple[str | None, list[str]]]] = WeakKeyDictionary()

    def refusal(self, task: Task, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        by_kind = self._known.setdefault(task, {})
        if kind not in by_kind:
            function = task.implementations[kind]
            by_kind[kind] = self._pickling_refusal(function), _parameters(function)[kind != "cpu" :]
        pickling_refusal, parameters = by_kind[kind]
        bound = unwrap(task.implementations[kind])[2]
        out = (bound | dict(zip(parameters, args, strict=False)) | kwargs).get("out")
        if any(hasattr(each, "shape") for each in (out if isinstance(out, tuple) else (out,))):
            return "is another process, which would write to a copy of out= (use the returned array instead)"
        return pickling_refusal

    def _pickling_refusal(self, function: Callable[..., Any]) -> str | None:
        try:
            self._pickle(function)
        except Exception as error:
            return (
                f"is another process, and the task cannot be pickled ({error}): "
                "use a top-level function that captures only plain data"
            )
        return None


def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []
