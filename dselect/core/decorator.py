"""`@task`: a function as a `Task`."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial, reduce
from importlib import import_module
from typing import Any, Literal, NoReturn, ParamSpec, Protocol, TypeVar, overload

from dselect.core import keys
from dselect.core.task import Task

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


@overload
def task(function: Callable[..., Any], /, *, staged: Literal[True], **options: Any) -> Task: ...
@overload
def task(function: Callable[P, R], /, **options: Any) -> Task[P, R]: ...
@overload
def task(*, staged: Literal[True], **options: Any) -> Callable[[Callable[..., Any]], Task]: ...
@overload
def task(**options: Any) -> _Decorator: ...
def task(function: Any = None, /, **options: Any) -> Any:
    """Make a `Task` whose `cpu` is the function, named `module.qualname` unless `name=` is given.

    Write `@task`, or `@task(...)` with any of `Task`'s other arguments.
    """
    if function is None:
        return lambda function: task(function, **options)
    if not callable(function) or isinstance(function, Task):
        raise TypeError(
            f"@task takes a function, not {function!r}: give options by keyword, as in name='blur'"
        )
    if inspect.iscoroutinefunction(function):
        raise TypeError(f"{function!r} is async, but a task runs on a worker: give an ordinary function")
    name = options.pop("name", None)
    made = _FunctionTask(qualified_name(function) if name is None else name, cpu=function, **options)
    made.take_place_of(function)
    return made


def qualified_name(function: Callable[..., Any]) -> str:
    function = keys.unwrap(function)[0]
    module = getattr(function, "__module__", None) or type(function).__module__
    return f"{module}.{getattr(function, '__qualname__', None) or keys.launcher_name(function)}"


class _FunctionTask(Task):
    """Pickle finds a function by its name, which the task has taken, or which is `_` and reused."""

    _is_method = False

    def __set_name__(self, owner: type, name: str) -> None:
        """A task that was made elsewhere is an attribute like any other."""
        self._is_method |= self.__qualname__.rpartition(".")[0] == owner.__qualname__

    def __get__(self, instance: object, owner: type | None = None) -> Task:
        """The same task, with `instance` before the arguments of each call."""
        if instance is None or not self._is_method:
            return self
        bound = copy.copy(self)
        bound._is_method = False
        bound.implementations = {kind: _bind(f, instance, kind) for kind, f in self.implementations.items()}
        bound.variants = {
            kind: {name: _bind(function, instance, kind) for name, function in variants.items()}
            for kind, variants in self.variants.items()
        }
        bound.work = self.work and partial(self.work, instance)
        bound.key = self.key and partial(self.key, instance)
        bound.accepts = self.accepts and partial(_call_on_resource, self.accepts, instance)
        return bound

    def take_place_of(self, function: Any) -> None:
        self.__wrapped__, self.__doc__ = function, function.__doc__
        self.__name__ = keys.launcher_name(function)
        self.__qualname__ = getattr(function, "__qualname__", self.__name__)
        self.__module__ = getattr(function, "__module__", None) or __name__
        self._functions: dict[str, Callable[..., Any]] = {}
        for kind in self.implementations:
            for variant, each in self.variants.get(kind, {"": self.implementations[kind]}).items():
                self._list(f"{kind} {variant}", each)
        for role in "work", "key", "accepts":
            if (given := getattr(self, role)) is not None:
                self._list(role, given)

    def register(self, kind: str, variant: str | None = None) -> Callable[[F], F]:
        add = super().register(kind, variant)

        def add_and_list(function: F) -> F:
            self._list(f"{kind} {variant or ''}", add(function))
            return function

        return add_and_list

    def refusal(self, kind: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if kind == "cpu" and not isinstance(target, ThreadPoolExecutor):  # It may be about to be pickled.
            self._rename_functions()
        return super().refusal(kind, target, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """By name where it can be, but a cluster's workers do not have the client's `__main__`."""
        if self.__module__ != "__main__" and _bearer_of_name(self) is self:
            return self.__qualname__
        self._rename_functions()
        return super().__reduce_ex__(protocol)

    def __getattr__(self, name: str) -> Any:
        """Where the renamed functions are found, also in a process that has only imported the task."""
        if not name.startswith("<"):
            raise AttributeError(f"a Task has no attribute {name!r}")
        if name not in self._functions:
            with suppress(Exception):  # An error in unpickling would break the whole pool.
                import_module(name[1:].partition(":")[0].replace("/", "."))
        return self._functions.get(name) or partial(_fail_as_unregistered, self.name)

    def _list(self, role: str, function: Callable[..., Any]) -> None:
        """Whatever else another process has registered, it finds this function under its name, or none."""
        module = str(getattr(function, "__module__", None)).replace("__mp_main__", "__main__")
        name = f"<{module}: {role}>".replace(".", "/")
        while name in self._functions:
            name += "'"
        self._functions[name] = function

    def _rename_functions(self) -> None:
        if isinstance(named := _bearer_of_name(self), _FunctionTask):
            for name, function in named._functions.items():
                if _needs_name(function):
                    with suppress(AttributeError, TypeError):  # A bound method or a built-in.
                        function.__qualname__ = f"{self.__qualname__}.{name}"
                        function.__module__ = self.__module__


def _needs_name(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__qualname__", None)
    if name is None or "<locals>" in name:  # Importing its module would not make it again.
        return False
    return name == "_" or _bearer_of_name(function) is not function


def _fail_as_unregistered(task: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise LookupError(
        f"task {task!r} lacks this implementation in the worker's process: "
        "register it at the top level of a module that the worker imports"
    )


def _bind(function: Callable[..., Any], instance: object, kind: str) -> Callable[..., Any]:
    return partial(function, instance) if kind == "cpu" else partial(_call_on_resource, function, instance)


def _call_on_resource(
    function: Callable[..., Any], instance: object, resource: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return function(resource, instance, *args, **kwargs)


def _bearer_of_name(value: Any) -> object:
    module = sys.modules.get(getattr(value, "__module__", ""))
    return reduce(lambda owner, part: getattr(owner, part, None), value.__qualname__.split("."), module)
