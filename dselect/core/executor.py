"""A policy as a `concurrent.futures.Executor`."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor
from itertools import filterfalse
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from dselect.core.context import local
from dselect.core.decorator import qualified_name
from dselect.core.dependencies import with_dependents
from dselect.core.submission import Submission, still_alive
from dselect.core.task import Task

T = TypeVar("T")


class PolicyExecutor(Executor):
    """Enqueues each call. Shutting it down waits for its own work, and leaves the policy open."""

    def __init__(self, enqueue: Callable[..., Submission[Any]], workers: int) -> None:
        self._enqueue = enqueue
        self._max_workers = workers  # Dask reads this, to know how many tasks to keep in flight.
        self._submitted: WeakKeyDictionary[Submission[Any], None] = WeakKeyDictionary()
        self._is_shut_down = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Submission[T]:
        if self._is_shut_down:
            raise RuntimeError(
                "cannot schedule new futures after shutdown: ask the policy for a new executor"
            )
        if not callable(fn):
            raise TypeError(f"cannot submit {fn!r}: give a function or a Task")
        task = fn if isinstance(fn, Task) else Task(qualified_name(fn), cpu=fn)
        submission = self._enqueue(task, *args, **kwargs)
        self._submitted[submission] = None
        return submission

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        pending = self._submitted.keyrefs()
        if cancel_futures:
            for submission in still_alive(reversed(pending)):
                submission.cancel()
        if wait:
            lineage = [] if local.parent is None else list(local.parent._lineage())
            own = with_dependents(lineage)  # A task cannot wait for itself, nor for those that wait for it.
            may_hold_up_callback = any(each.done() for each in lineage)
            for submission in filterfalse(own.__contains__, still_alive(pending)):
                submission.wait()
                if not may_hold_up_callback:
                    submission._wait_for_callbacks(None)
