"""Carries any exception to another process, where it arrives as it would from a thread.

Pickle rebuilds an exception by calling its class with `args`, which breaks, or changes the message, for most
classes that have an `__init__`. It also drops the cause.
"""

import pickle
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

# The first may be any object, of any size. The others are rebuilt apart.
_FIELDS_LEFT_BEHIND = {
    (AttributeError, "obj"),
    (BaseExceptionGroup, "exceptions"),
    (BaseException, "__suppress_context__"),
}


class RemoteTraceback(Exception):
    """The last cause of an error from another process: its traceback there, as text."""

    def __init__(self, text: str, is_fault: bool = False) -> None:
        super().__init__(text, is_fault)
        self.is_fault = is_fault

    def __str__(self) -> str:
        return f"in the worker process:\n{self.args[0].rstrip()}"


def is_remote_fault(error: BaseException) -> bool:
    """Whether the process that raised `error`, which has the driver, took it for its device's."""
    return any(isinstance(link, RemoteTraceback) and link.is_fault for link in _causes(error))


class PackedError:
    """An exception and its causes, in a form that any pickler can carry."""

    def __init__(self, error: BaseException, *, is_fault: bool = False) -> None:
        self._chain = [_PackedLink(link) for link in _causes(error)]
        self._traceback = RemoteTraceback(_traceback_text(error), is_fault)

    def unpack(self) -> BaseException:
        error: BaseException = self._traceback
        for link in reversed(self._chain):
            cause, error = error, link.unpack()
            object.__setattr__(error, "__cause__", cause)  # A frozen dataclass refuses `setattr`.
        return error


class _PackedLink:
    """One exception. Each part is pickled apart, so that one that cannot travel costs only itself."""

    def __init__(self, error: BaseException) -> None:
        kind = type(error)
        built_in = _built_in_base(kind)
        self._summary = _summary(error)
        self._whole = _dumps(error) if kind.__reduce__ is not built_in.__reduce__ else None
        self._classes = [_dumps(base) for base in kind.__mro__ if issubclass(base, BaseException)]
        self._members = list(
            map(PackedError, error.exceptions if isinstance(error, BaseExceptionGroup) else ())
        )
        reduced: Any = built_in.__reduce__(error)
        _, arguments, *state = reduced
        if isinstance(error, BaseExceptionGroup):
            arguments = (error.message,)
        # An argument that cannot travel is replaced by text: a sole one by the message that it makes.
        self._arguments = [(_dumps(each), _text(each if len(arguments) > 1 else error)) for each in arguments]
        attributes = dict(*state) | _fields(error)
        self._attributes = {name: _dumps(value) for name, value in attributes.items()}

    def unpack(self) -> BaseException:
        error = _loads(self._whole)
        if not isinstance(error, BaseException):
            error = self._rebuild()
        for name, data in self._attributes.items():
            if (value := _loads(data, default=_LOST)) is not _LOST:
                with suppress(Exception):
                    object.__setattr__(error, name, value)
        return error

    def _rebuild(self) -> BaseException:
        """Without its class's `__init__`. A class that this process cannot have gives way to its base."""
        arguments = [_loads(data, default=text) for data, text in self._arguments]
        if self._members:
            arguments.append([member.unpack() for member in self._members])
        for position, data in enumerate(self._classes):
            kind = _loads(data)
            if position and kind is Exception:  # That would say nothing.
                break
            with suppress(Exception):
                error: BaseException = _built_in_base(kind).__new__(kind, *arguments)
                _built_in_base(kind).__init__(error, *arguments)
                return error
        return RuntimeError(f"the task raised an error that cannot be rebuilt here: {self._summary}")


_LOST = object()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _built_in_base(kind: type[BaseException]) -> type[BaseException]:
    """The class that lays it out in memory. `OSError` is that, even behind `ValueError` among the bases."""
    base: Any = kind
    while base.__module__ != "builtins":
        base = base.__base__
    return base if issubclass(base, BaseException) else BaseException


def _fields(error: BaseException) -> dict[str, Any]:
    """What its classes keep outside `__dict__`: in `__slots__`, or built in, as `NameError.name` is."""
    fields = {}
    for kind in type(error).__mro__:
        for name, member in vars(kind).items():
            if isinstance(member, MemberDescriptorType) and (kind, name) not in _FIELDS_LEFT_BEHIND:
                with suppress(AttributeError):  # The slot is empty.
                    fields[name] = member.__get__(error)
                    if (
                        fields[name] is None and kind.__module__ == "builtins"
                    ):  # Unset, which prints otherwise.
                        del fields[name]
    return fields


def _traceback_text(error: BaseException) -> str:
    try:
        return "".join(traceback.format_exception(error))
    except Exception:  # Its `__getattr__` raises something else than AttributeError, when asked for notes.
        return "".join(traceback.format_tb(error.__traceback__)) + _summary(error)


def _summary(error: BaseException) -> str:
    return f"{type(error).__qualname__}: {_text(error)}"


def _dumps(value: Any) -> bytes | None:
    # A pool that uses cloudpickle sends the classes of `__main__` by value, and only it can send them back.
    for pickler in filter(None, (pickle, sys.modules.get("cloudpickle"))):
        with suppress(Exception):
            return bytes(pickler.dumps(value))
    return None


def _loads(data: bytes | None, default: Any = None) -> Any:
    try:
        return default if data is None else pickle.loads(data)
    except Exception:
        return default


def _text(value: Any) -> str:
    try:
        return str(value)
    except Exception:
        return type(value).__name__
