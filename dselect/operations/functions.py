"""The NumPy functions that users give to an operation: prologues, epilogues and scores."""

import zlib
from collections.abc import Callable, Hashable
from functools import lru_cache
from types import CodeType
from typing import Any

from dselect.core.keys import launcher_name, unwrap
from dselect.fusion import Fused

Function = Callable[[Any], Any]


def check_function(name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"{name} is a {type(function).__name__}; pass a function of one array")


def call_function(name: str, function: Function, array: Any) -> Any:
    result = function(array)
    if result is None:
        raise TypeError(f"the {name} returned None; return the array that it computes")
    return result


def function_key(function: Function | None) -> Hashable:
    """Names its code, in numbers and text. Tracing would tell more, but it is called only when it runs."""
    if function is None:
        return None
    if isinstance(function, Fused):
        return " ".join(step.operation for step in function.steps)
    code = getattr(unwrap(function)[0], "__code__", None)
    return launcher_name(function) if code is None else _code_key(code)


@lru_cache(maxsize=1024)
def _code_key(code: CodeType) -> Hashable:
    return code.co_qualname, code.co_firstlineno, zlib.crc32(code.co_code + " ".join(code.co_names).encode())
