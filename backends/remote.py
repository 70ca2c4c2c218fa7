"""What back ends share when a task runs in another process."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

from dselect.context import Scope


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


def output_refusal(kwargs: Mapping[str, Any]) -> str | None:
    if hasattr(kwargs.get("out"), "shape"):
        return "is another process, which would write to a copy of out= (use the returned array instead)"
    return None
