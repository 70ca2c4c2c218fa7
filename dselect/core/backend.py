"""The base of every back end."""

from __future__ import annotations

import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable
from concurrent.futures import BrokenExecutor
from typing import TYPE_CHECKING, Any

from dselect.core import registry
from dselect.core.errors import DeviceError
from dselect.core.pinned import pinned_arguments
from dselect.core.selection import Report

if TYPE_CHECKING:
    from dselect.core.job import Job
    from dselect.core.task import Task

HOST_PROCESSOR = "host"
"""The `silicon` of whatever competes for all of this machine's CPU cores."""


class BackendBase(ABC):
    """Runs jobs on one kind of resource. Only `accepts` and `submit` are required.

    Every `resource` here is the adapted one.
    """

    kind: str = ""
    """`task.extend(<kind>=f)` runs here. Without a kind, the back end runs launchers only."""

    @abstractmethod
    def accepts(self, resource: Any) -> bool:
        """Whether this back end drives `resource`."""

    @abstractmethod
    def submit(self, resource: Any, job: Job) -> None:
        """Start `job` and return. Later call `job.finish` or `job.fail`, once, from any thread."""

    def reports(self, resource: Any) -> Report:
        return Report.SUBMISSION | Report.COMPLETION | Report.TIME

    def concurrency(self, resource: Any) -> int:
        """How many jobs the resource runs at once."""
        return 1

    def identity(self, resource: Any) -> str:
        """The model and driver, for the tuning store. Empty means the resource's type and name."""
        return ""

    def silicon(self, resource: Any) -> Hashable:
        """Equal for resources that share a processor; `None` for one that has its own."""
        return None

    def is_fault(self, error: BaseException) -> bool:
        """Whether `error` is the device's failure rather than the task's."""
        return isinstance(error, DeviceError | BrokenExecutor)

    def read_clock(self) -> float:
        """The time in seconds. A simulation overrides it."""
        return time.perf_counter()

    def handover_limit(self, resource: Any) -> int | None:
        """The most tasks to hand over at once. dselect holds the rest, and can reorder, move or cancel them.

        `None` gives the back end each job as soon as it is placed.
        """
        return self.concurrency(resource) if self.claims_jobs else None

    def memory_space(self, resource: Any) -> Any:
        """The `MemorySpace` of a resource that has memory of its own. `None` is the host's."""
        return None

    claims_jobs = False
    """Whether tasks wait in this process until the back end calls `job.execute()`."""

    missing_report_remedy = "use a policy that does not need it"

    def resource_kind(self, resource: Any) -> str:
        return self.kind

    def call_refusal(
        self, resource: Any, task: Task, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        """Why the back end cannot take this call to `resource`."""
        return None

    def bytes_to_transfer(self, resource: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """The bytes that a call would send to `resource` outside its run time."""
        return sum(value.missing_bytes(resource) for value in pinned_arguments(args, kwargs))

    def call_implementation(
        self, resource: Any, implementation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a task's implementation to its end in this thread."""
        if self.kind == "cpu":
            return implementation(*args, **kwargs)
        return implementation(resource, *args, **kwargs)

    def close(self) -> None:  # noqa: B027
        """Release threads. A policy closes only the back ends that it made."""


custom_backends: weakref.WeakValueDictionary[int, BackendBase] = weakref.WeakValueDictionary()
"""Those that have been given to a policy, by `id`, so that `Task.run` can find them."""


def backend_for(resource: Any, kinds: Container[str] = ()) -> BackendBase:
    """The back end that drives `resource` outside any policy. A custom one must be of one of `kinds`."""
    built_in: list[BackendBase]
    default: BackendBase
    *built_in, default = registry.built_ins.shared_backends()
    for backend in built_in:
        if backend.accepts(resource):
            return backend
    custom = [
        each for reference in reversed(custom_backends.valuerefs()) if (each := reference()) is not None
    ]
    return next((each for each in custom if each.kind in kinds and each.accepts(resource)), default)
