"""One job with an implementation for each kind of resource."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from numbers import Integral
from typing import Any, Self

from dselect.core.backend import backend_for
from dselect.core.context import Scope, local
from dselect.core.errors import NoResourceError

Work = float | tuple[float, ...]

# A back end that fails inline retries recursively; this keeps that within Python's stack.
MAX_RETRIES = 100


class Task:
    """One job with an implementation for each kind of resource.

    Args:
        name: With `version`, says which tasks share their timings, in memory and in the store.
        cpu: `cpu(*args, **kwargs)` runs on an executor or Dask worker.
        opencl: `opencl(queue, *args, **kwargs)` runs on a thread that belongs to the queue.
        work: Gives a number, or a tuple of numbers, that run time grows with.
        key: Gives a hashable value that is equal for calls that cost the same.
        accepts: `accepts(resource, *args, **kwargs)` gives `None`, or why the call cannot run there.
        retries: How often a failed call runs again, on another resource where there is one.
        version: Change it when the task's speed changes, to leave its stored timings behind.
    """

    def __init__(
        self,
        name: str,
        *,
        cpu: Callable[..., Any] | None = None,
        opencl: Callable[..., Any] | None = None,
        work: Callable[..., Work] | None = None,
        key: Callable[..., Hashable] | None = None,
        accepts: Callable[..., str | None] | None = None,
        retries: int = 0,
        version: str | int | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a task's name must be a string, not {name!r}: write Task('name', cpu=...)")
        if not name:
            raise ValueError("a task's name must not be empty: its timings are kept under it")
        if not isinstance(retries, int | Integral) or not 0 <= retries <= MAX_RETRIES:
            raise ValueError(f"retries must be a whole number from 0 to {MAX_RETRIES}, not {retries!r}")
        if not isinstance(version, Hashable):
            raise TypeError(f"version must be a string or a number, not {version!r}")
        _given_functions(name, work=work, key=key, accepts=accepts)
        self.name = name
        self.version = version
        self.work = work
        self.key = key
        self.accepts = accepts
        self.retries = retries
        self.implementations = _given_functions(name, cpu=cpu, opencl=opencl)

    def extend(self, /, **implementations: Callable[..., Any]) -> Self:
        """A new task that also runs `f(resource, *args, **kwargs)` on the back end of each `kind=f`."""
        extended = copy.copy(self)
        extended.implementations = self.implementations | _given_functions(self.name, **implementations)
        return extended

    def run(self, resource: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run on `resource` now, in the calling thread, without a policy."""
        outer = local.scope
        is_current = outer is not None and (resource is outer.resource or resource is outer.target)
        if outer is not None and is_current and outer.backend is not None:
            backend, target = outer.backend, outer.target
        else:
            backend, target = backend_for(resource, self.implementations), resource
        kind = backend.resource_kind(target)
        if reason := self.refusal(kind, target, args, kwargs):
            raise NoResourceError(f"{resource!r} cannot run task {self.name!r}: {reason}")
        call = (target, self.implementations[kind], args, kwargs)
        return (
            backend.call_implementation(*call)
            if is_current
            else Scope(resource, target, backend).call(backend.call_implementation, *call)
        )

    def refusal(self, kind: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why this call cannot run on `target`, a resource of the given kind."""
        if kind not in self.implementations:
            return missing_implementation(kind)
        reason = None if self.accepts is None else self.accepts(target, *args, **kwargs)
        if reason is None or isinstance(reason, str):
            return "refused by accepts" if reason == "" else reason
        raise TypeError(
            f"accepts of task {self.name!r} returned {reason!r}: return None to accept, or the reason as text"
        )

    def should_retry(self, error: Exception, is_fault: bool) -> bool:
        """Whether this failure is worth one of the task's `retries`."""
        return True

    def __repr__(self) -> str:
        return f"<Task {self.name!r} for {', '.join(self.implementations) or 'nothing yet'}>"


def missing_implementation(kind: str) -> str:
    if not kind:
        return "runs launchers only (give the policy an adapter= or backend= for it)"
    remedy = f"pass {kind}=..." if kind in ("cpu", "opencl") else f"use task.extend({kind}=...)"
    return f"has no implementation ({remedy})"


def _given_functions(task: str, /, **functions: Callable[..., Any] | None) -> dict[str, Callable[..., Any]]:
    for role, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{role}= of task {task!r} must be a function, not {function!r}")
    return {role: function for role, function in functions.items() if function is not None}
