"""The base of every back end."""

from __future__ import annotations

import enum
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager
from typing import Any

from dselect.core import registry
from dselect.core.alarms import Alarm, set_real_alarm
from dselect.core.errors import DeviceError
from dselect.core.job import Job

HOST_PROCESSOR = "host"
"""The `silicon` of whatever competes for all of this machine's CPU cores."""


class Report(enum.Flag):
    """The reports that a policy needs, or that a back end can give."""

    SUBMISSION = enum.auto()
    COMPLETION = enum.auto()
    TIME = enum.auto()


class BackendBase(ABC):
    """Runs jobs on one kind of resource. Only `accepts` and `submit` are required.

    Every `resource` here is the adapted one.
    """

    kind: str = ""
    """`task.extend(<kind>=f)` runs here. Without a kind, the back end runs launchers only."""
    claims_jobs = False
    """Whether it calls `job.claim` or `job.execute` as a task starts. Until then that can be taken back."""
    holds_only_enqueued = False
    """Whether `handover_limit` spares what is not enqueued, as the resource may close first."""
    is_last_resort = False
    """Whether `adapter=` and other back ends come first, and its resources are named `resourceN`."""
    missing_report_remedy = "use a policy that does not need it"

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

    def set_alarm(self, seconds: float, alarm: Alarm) -> None:
        """Have `alarm.ring()` called within `seconds` on that clock. A simulation overrides it."""
        set_real_alarm(seconds, alarm)

    def memory_space(self, resource: Any) -> Any:
        """The `MemorySpace` in which the resource keeps its arrays. `None` is the host's."""
        return None

    def handover_limit(self, resource: Any) -> int | None:
        """The most tasks to hand over at once. dselect holds the rest, and can reorder, move or cancel them.

        `None` gives the back end each job as soon as it is placed.
        """
        return None if self.memory_space(resource) is None else self.concurrency(resource)

    def takes_moved_tasks(self, resource: Any) -> bool:
        """False of a resource that is closing: a task would give up its place elsewhere only to fail."""
        return True

    def resource_kind(self, resource: Any) -> str:
        """For a back end whose resources are of several kinds."""
        return self.kind

    def call_refusal(
        self, resource: Any, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        """Why the back end cannot take this call of a `Task` to `resource`."""
        return None

    def bytes_to_transfer(self, resource: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """What the back end itself would send for a call, beside the moves between memory spaces."""
        return 0

    def call_implementation(
        self, resource: Any, implementation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a task's implementation to its end in this thread, for `job.run` and `Task.run`."""
        if self.kind == "cpu":
            return implementation(*args, **kwargs)
        return implementation(resource, *args, **kwargs)

    def caller_state(self) -> Callable[[Any], AbstractContextManager[Any]] | None:
        """Asked on the submitting thread. `job.run` runs the task inside what this gives for its resource."""
        return None

    def caller_turn(self, resource: Any) -> AbstractContextManager[Any] | None:
        """What a waiting caller must hold to run a task on the idle resource itself. `None` if it may not."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release threads. A policy closes only the back ends that it made."""


def overrides(backend: BackendBase, hook: str) -> bool:
    return getattr(getattr(backend, hook), "__func__", None) is not getattr(BackendBase, hook)


custom_backends: weakref.WeakValueDictionary[int, BackendBase] = weakref.WeakValueDictionary()
"""Those that have been given to a policy, by `id`, so that `Task.run` can find them."""


def backend_for(resource: Any, kinds: Container[str] = ()) -> BackendBase:
    """The back end that drives `resource` outside any policy. A custom one must be of one of `kinds`."""
    built_in: list[BackendBase]
    default: BackendBase
    *built_in, default = registry.built_ins.shared_backends()
    ours = next((backend for backend in built_in if backend.accepts(resource)), default)
    if ours is not default and not ours.is_last_resort:
        return ours
    custom = [
        each for reference in reversed(custom_backends.valuerefs()) if (each := reference()) is not None
    ]
    return next((each for each in custom if each.kind in kinds and each.accepts(resource)), ours)
