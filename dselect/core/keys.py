"""Default keys: which calls are expected to cost the same."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from numbers import Integral
from typing import Any

# Keys outlive their calls, so they must stay small whatever the arguments are.
MAX_TEXT = 200
MAX_ITEMS = 8
MAX_DEPTH = 3
MAX_WRAPPERS = 32


def call_key(args: tuple[Any, ...], kwargs: Mapping[str, Any], *, scalars: bool = True) -> tuple[Any, ...]:
    """Arrays' shapes and dtypes, and with `scalars` also bools, integers and strings."""
    if not args and not kwargs:
        return ()
    key = tuple([_describe(value, scalars) for value in args])
    if kwargs:
        key += tuple([(name, _describe(kwargs[name], scalars)) for name in sorted(kwargs)])
    return key


def unwrap(launcher: Callable[..., Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function behind partials, decorators and bound methods, and the arguments bound on the way."""
    function: Any = launcher
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    for _ in range(MAX_WRAPPERS):
        if isinstance(function, partial):
            args, kwargs = function.args + args, function.keywords | kwargs
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        else:
            break
    return function, args, kwargs


def launcher_family(launcher: Callable[..., Any]) -> Hashable:
    """A launcher's code, which a lambda made anew for every call still shares, and which holds no data."""
    function = unwrap(launcher)[0]
    code: Hashable = getattr(function, "__code__", None)
    return code or (type(function).__module__, type(function).__qualname__, launcher_name(function))


def launcher_name(launcher: Callable[..., Any]) -> str:
    function = unwrap(launcher)[0]
    return str(getattr(function, "__name__", type(function).__name__))


def _describe(value: Any, scalars: bool, depth: int = 0) -> Hashable:
    if value is None:
        return None
    if isinstance(value, str):
        return _describe_text(value) if scalars else None
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and shape:
        return tuple(shape), _dtype_name(getattr(value, "dtype", None))
    if isinstance(value, int | Integral):
        return int(value) if scalars else None
    if isinstance(value, bytes | bytearray):
        return "bytes", len(value)
    if isinstance(value, list | tuple | dict):
        if len(value) > MAX_ITEMS or depth == MAX_DEPTH:
            return "items", len(value)
        items = value.values() if isinstance(value, dict) else value
        return tuple([_describe(item, scalars, depth + 1) for item in items])
    if shape == () and getattr(getattr(value, "dtype", None), "kind", None) == "b":
        return bool(value) if scalars else None
    return type(value).__name__


def _describe_text(text: str) -> Hashable:
    # An instance of a subclass might hold more than its text.
    return str.__str__(text) if len(text) <= MAX_TEXT else ("text", len(text))


def _dtype_name(dtype: Any) -> str:
    # NumPy builds `str(dtype)` in Python, some fifty times slower than `dtype.str`.
    return getattr(dtype, "str", None) or str(dtype)
