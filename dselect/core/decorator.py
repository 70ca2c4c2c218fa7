"""`@task`: a function as a `Task`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import reduce
from types import FunctionType
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, overload

from dselect.core import keys
from dselect.core.task import Task

P = ParamSpec("P")
R = TypeVar("R")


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
    made = _FunctionTask(options.pop("name", None) or qualified_name(function), cpu=function, **options)
    made.take_place_of(function)
    return made


def qualified_name(function: Callable[..., Any]) -> str:
    function = keys.unwrap(function)[0]
    module = getattr(function, "__module__", None) or type(function).__module__
    name = getattr(function, "__qualname__", None) or keys.launcher_name(function)
    return f"{module}.{name.removesuffix(_BEHIND_TASK)}"


_BEHIND_TASK = ".__wrapped__"


class _FunctionTask(Task):
    """Pickle finds a function by its name, which now belongs to the task."""

    def take_place_of(self, function: Any) -> None:
        self.__wrapped__, self.__doc__ = function, function.__doc__
        self.__name__ = keys.launcher_name(function)
        self.__qualname__ = getattr(function, "__qualname__", self.__name__)
        self.__module__ = getattr(function, "__module__", None) or __name__
        is_global = isinstance(function, FunctionType) and "<" not in function.__qualname__
        if is_global and self._bearer_of_name() is not function:
            function.__qualname__ += _BEHIND_TASK

    def __reduce_ex__(self, protocol: Any) -> Any:
        """By name where it can be, since functions that were registered as `_` have none of their own.

        A cluster's workers do not have the client's `__main__`.
        """
        if self.__module__ != "__main__" and self._bearer_of_name() is self:
            return self.__qualname__
        return super().__reduce_ex__(protocol)

    def _bearer_of_name(self) -> object:
        module = sys.modules.get(self.__module__)
        return reduce(lambda owner, part: getattr(owner, part, None), self.__qualname__.split("."), module)
