"""One job with an implementation for each kind of resource."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, cast, overload

from dselect.core import staging
from dselect.core.backend import BackendBase, backend_for
from dselect.core.context import Scope, local
from dselect.core.errors import NoResourceError
from dselect.core.options import UNCHANGED, CallOptions, Work
from dselect.core.submission import Submission

if TYPE_CHECKING:  # The defaults keep a bare `Task` a valid annotation.
    from typing_extensions import ParamSpec, TypeVar

    P = ParamSpec("P", default=...)
    R = TypeVar("R", default=Any)
else:
    from typing import ParamSpec, TypeVar

    P = ParamSpec("P")
    R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

__all__ = ["Task", "Work", "missing_implementation"]

Implementation = Callable[..., Any] | Mapping[str, Callable[..., Any]]
"""One function, or its variants by name."""

MAX_RETRIES = 100  # More is surely a mistake, and each adds to `explain()`.
UNNAMED_VARIANT = "default"


class Task(Generic[P, R]):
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
        staged: Arrays arrive as the resource's own kind, and those returned stay there as residents.
        torch: `torch(device, *args, **kwargs)` runs on that PyTorch device's thread and stream.

    In place of a function for a kind, a mapping of names to functions gives variants to choose among.
    """

    call_options = CallOptions()
    runs_on_caller = False
    """Whether `submit_and_wait` may run it on the caller's thread, on a resource that is idle."""
    prepare_call: Any = None
    """Given a call's `args` and `kwargs`, it returns those to place and run it with, its work and its key."""

    if TYPE_CHECKING:
        __sizeof__: None  # type: ignore[assignment]  # See `Launcher`.

    @overload
    def __init__(
        self, name: str, *, cpu: Callable[P, R] | Mapping[str, Callable[P, R]] | None = None,
        opencl: Implementation | None = None, work: Callable[..., Work] | None = None,
        key: Callable[..., Hashable] | None = None, accepts: Callable[..., str | None] | None = None,
        retries: int = 0, version: str | int | None = None, staged: Literal[False] = False,
        torch: Implementation | None = None,
    ) -> None: ...  # fmt: skip
    @overload
    def __init__(
        self: Task[..., Any], name: str, *, cpu: Implementation | None = None,
        opencl: Implementation | None = None, work: Callable[..., Work] | None = None,
        key: Callable[..., Hashable] | None = None, accepts: Callable[..., str | None] | None = None,
        retries: int = 0, version: str | int | None = None, staged: bool = False,
        torch: Implementation | None = None,
    ) -> None: ...  # fmt: skip
    def __init__(
        self,
        name: str,
        *,
        cpu: Implementation | None = None,
        opencl: Implementation | None = None,
        work: Callable[..., Work] | None = None,
        key: Callable[..., Hashable] | None = None,
        accepts: Callable[..., str | None] | None = None,
        retries: int = 0,
        version: str | int | None = None,
        staged: bool = False,
        torch: Implementation | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a task's name must be a string, not {name!r}: write Task('name', cpu=...)")
        if not name:
            raise ValueError("a task's name must not be empty: its timings are kept under it")
        if not isinstance(retries, int | Integral) or not 0 <= retries <= MAX_RETRIES:
            raise ValueError(f"retries must be a whole number from 0 to {MAX_RETRIES}, not {retries!r}")
        if not isinstance(version, Hashable):
            raise TypeError(f"version must be a string or a number, not {version!r}")
        if not isinstance(staged, bool):
            raise TypeError(f"staged= of task {name!r} must be True or False, not {staged!r}")
        for role, function in (("work", work), ("key", key), ("accepts", accepts)):
            if function is not None:
                _check_function(name, role, function)
        self.name = name
        self.version = version
        self.work = work
        self.key = key
        self.accepts = accepts
        self.retries = retries
        self.staged = staged
        self.implementations: dict[str, Callable[..., Any]] = {}
        """By kind. Of variants, the first."""
        self.variants: dict[str, dict[str, Callable[..., Any]]] = {}
        self._implement({"cpu": cpu, "opencl": opencl, "torch": torch})

    def extend(self, /, **implementations: Implementation) -> Self:
        """A new task that also runs `f(resource, *args, **kwargs)` on the back end of each `kind=f`."""
        extended = copy.copy(self)
        extended.implementations, extended.variants = dict(self.implementations), dict(self.variants)
        extended._implement(implementations)
        return extended

    def register(self, kind: str, variant: str | None = None) -> Callable[[F], F]:
        """A decorator that adds an implementation to this very task, or one more variant of it."""
        if not isinstance(kind, str) or not kind:
            raise TypeError(
                f"register needs a kind of resource, not {kind!r}: write @task.register('opencl')"
            )

        def add(function: F) -> F:
            if variant is None and kind not in self.variants:
                self._implement({kind: function})
            else:
                unnamed = (
                    {UNNAMED_VARIANT: self.implementations[kind]} if kind in self.implementations else {}
                )
                name = UNNAMED_VARIANT if variant is None else variant
                self._implement({kind: {**self.variants.get(kind, unnamed), name: function}})
            return function

        return add

    def options(
        self,
        *,
        priority: float = UNCHANGED,
        after: Submission[Any] | Iterable[Submission[Any]] = UNCHANGED,
        on: str | Iterable[str] | None = UNCHANGED,
        work: Work | None = UNCHANGED,
    ) -> Self:
        """The same task, sharing its timings, with those of these set that are named.

        Args:
            priority: A higher one goes first. The default is 0.
            after: Submissions to wait for, without taking their results.
            on: The name of the resource to run on, or several.
            work: An estimate of this call's work, for planning before its inputs exist.
        """
        task = copy.copy(self)
        task.call_options = self.call_options.changed(priority, after, on, work)
        return task

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the `cpu` implementation here and now."""
        if "cpu" not in self.implementations:
            raise TypeError(f"task {self.name!r} has no cpu implementation to call: submit it to a policy")
        return cast(R, self.implementations["cpu"](*args, **kwargs))

    def run(self, resource: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run on `resource` now, in the calling thread, without a policy."""
        scope = local.scope
        if scope is None or not (resource is scope.resource or resource is scope.target):
            scope = Scope(resource, resource, backend_for(resource, self.implementations))
        backend, target = scope.backend, scope.target
        if backend is None:
            backend, target = backend_for(resource, self.implementations), resource
        kind = backend.resource_kind(target)
        if reason := self.refusal(kind, target, args, kwargs):
            raise NoResourceError(f"{resource!r} cannot run task {self.name!r}: {reason}")
        call = self._call_staged if self.staged else type(backend).call_implementation
        return cast(R, scope.call(call, backend, target, self.implementations[kind], args, kwargs))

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

    def operand_bytes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """The size of the host's arrays that it copies to a device itself, as part of its run time."""
        return 0

    def should_retry(self, error: Exception, is_fault: bool) -> bool:
        """Whether this failure is worth one of the task's `retries`."""
        return True

    def __copy__(self) -> Self:
        """Three times as fast as the default, which matters where each call has options."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __repr__(self) -> str:
        return f"<Task {self.name!r} for {', '.join(self.implementations) or 'nothing yet'}>"

    def _implement(self, implementations: Mapping[str, Implementation | None]) -> None:
        for kind, given in implementations.items():
            if isinstance(given, Mapping) and not callable(given):
                self.variants[kind] = variants = _checked_variants(self.name, kind, given)
                self.implementations[kind] = next(iter(variants.values()))
            elif given is not None:
                self.implementations[kind] = _check_function(self.name, kind, given)
                self.variants.pop(kind, None)

    def _call_staged(
        self,
        backend: BackendBase,
        target: Any,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        memory = staging.memory_of(backend.memory_space(target), target)
        name = backend.resource_kind(target) if memory is None else memory.name
        arrays = staging.call_arrays(self, args, kwargs)
        if reason := arrays.refusal(memory):
            raise NoResourceError(f"{target!r} cannot run task {self.name!r}: it {reason}")
        scope = cast(Scope, local.scope)
        outer = scope.arrays  # An enclosing task's, if it runs on the same resource.
        try:
            scope.arrays = arrays
            arrays.bring_now(memory, target)
            return arrays.keep(
                backend.call_implementation(target, function, arrays.args, arrays.kwargs), name
            )
        finally:
            scope.arrays = outer
            arrays.release()


def missing_implementation(kind: str) -> str:
    if not kind:
        return "runs launchers only (give the policy an adapter= or backend= for it)"
    remedy = f"pass {kind}=..." if kind in ("cpu", "opencl", "torch") else f"use task.extend({kind}=...)"
    return f"has no implementation ({remedy})"


def _check_function(task: str, role: str, function: Any) -> Callable[..., Any]:
    if not callable(function):
        raise TypeError(f"{role}= of task {task!r} must be a function, not {function!r}")
    return cast(Callable[..., Any], function)


def _checked_variants(task: str, kind: str, given: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    if not given:
        raise ValueError(f"{kind}= of task {task!r} has no variants: map at least one name to a function")
    for name in given:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a variant of task {task!r} is named {name!r}: name it with text")
    return {name: _check_function(task, f"{kind}[{name!r}]", function) for name, function in given.items()}
