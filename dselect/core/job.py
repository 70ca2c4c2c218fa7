"""One attempt at one task, as its back end sees it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import Context
from typing import Any

from dselect.core.context import Scope


class Job(Scope, ABC):
    """The back end calls `run`, then `finish` or `fail`, once. The rest is for back ends that need more.

    A back end that has replaced a broken resource may set `resource` and `target` before `run`.
    """

    __slots__ = ("args", "context", "ended", "implementation", "is_launcher", "kwargs", "started_at", "task")

    task: Any
    is_launcher: bool
    implementation: Callable[..., Any]
    """The task's function for this kind of resource, in the chosen variant; or the launcher."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    context: Context
    """The caller's context variables. Each attempt runs in a copy."""
    started_at: float
    ended: bool

    @abstractmethod
    def run(self) -> Any:
        """Call the launcher or the task's implementation, and return its value."""

    @abstractmethod
    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `run`, for a back end that runs the task through a function of its own."""

    @abstractmethod
    def finish(
        self,
        result: Any = None,
        seconds: float | None = None,
        *,
        transfer_seconds: float = 0.0,
        transfer_bytes: int = 0,
    ) -> None:
        """End with `result`. `seconds` is the run time; by default, the time since `run` was called."""

    @abstractmethod
    def fail(self, error: BaseException) -> None:
        """End with `error`, which lands on the submission unless the task is retried."""

    @abstractmethod
    def claim(self) -> bool:
        """Say that the job starts now. False if it has been taken back, and needs no ending.

        It may exchange its task for a more urgent one on the same resource, so read `args` afterwards.
        """

    @abstractmethod
    def execute(self, turn: AbstractContextManager[Any] | None = None) -> None:
        """Claim the job and run it in this thread, both while holding `turn`, and then end it."""

    @abstractmethod
    def cancel(self) -> bool:
        """End as cancelled. False if it had ended."""

    @abstractmethod
    def withdraw(self) -> bool:
        """The same, unless it has been claimed."""

    @abstractmethod
    def abandon(self, error: BaseException) -> bool:
        """Fail, over the head of a worker that may still end it later. False if it had ended."""

    @abstractmethod
    def refuse(self, reason: str) -> None:
        """End without having run, as the resource turns out unable to. The task goes to another."""

    @abstractmethod
    def unqueued_seconds(self) -> float:
        """The time since the job reached the front of a resource that serves in order."""
