"""What a running task can learn about where it is, and tell about what it did."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from dselect.core.staging import CallArrays

T = TypeVar("T")


class Scope:
    """One run of a task or launcher, as the code inside it sees it."""

    __slots__ = ("arrays", "backend", "notes", "resource", "target", "transfer_bytes", "transfer_seconds")

    def __init__(self, resource: Any, target: Any = None, backend: Any = None) -> None:
        self.resource = resource
        self.target = target
        self.backend = backend
        self.arrays: CallArrays | None = None
        self.notes: list[str] = []
        self.transfer_seconds = 0.0
        self.transfer_bytes = 0

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        outer = local.scope
        try:
            local.scope = self
            return function(*args, **kwargs)
        finally:
            local.scope = outer


class _Local(threading.local):
    scope: Scope | None = None
    """The task or launcher that this thread is running."""
    parent: Any = None
    """The submission whose task, launcher or done-callback this thread is running."""
    serving: tuple[Any, AbstractContextManager[Any] | None] | None = None
    """The executor or queue whose worker this thread is, and the turn that its tasks hold."""


local = _Local()


def current_resource() -> Any:
    """The user's own resource, before any adapter, that the calling task or launcher runs on."""
    if local.scope is None:
        raise RuntimeError("current_resource() was called outside a task: call it from a task or launcher")
    return local.scope.resource


def note(text: str) -> None:
    """Add a line to the running task's `explain()`."""
    if local.scope is not None:
        local.scope.notes.append(text)


def record_transfer(seconds: float, nbytes: int) -> None:
    """Count part of the running task's time as an upload that later tasks will not repeat."""
    if local.scope is not None:
        local.scope.transfer_seconds += seconds
        local.scope.transfer_bytes += nbytes
