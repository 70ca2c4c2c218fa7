"""Errors after their task has ended: none goes unnoticed, and none keeps the task's arguments alive."""

from __future__ import annotations

import inspect
import logging
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import TracebackType

log = logging.getLogger("dselect")

# Older failures are logged as soon as their submission is dropped, so that memory stays bounded.
HELD_UNTIL_CLOSE = 64
_NO_INSTRUCTION = -1
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Failure:
    """An error that is logged unless somebody reads it, from its task or from any that waited for that."""

    def __init__(self, origin: str, error: Exception) -> None:
        self._origin = origin
        self._unread: Exception | None = error

    def mark_read(self) -> None:
        self._unread = None

    def log_if_unread(self) -> None:
        unread, self._unread = self._unread, None
        if unread is not None:
            log.error("%s, and nobody read its error: %r", self._origin, unread, exc_info=unread)

    def __del__(self) -> None:
        if (unread := getattr(self, "_unread", None)) is not None:
            _drop_columns(unread)
            self.log_if_unread()


class Failures:
    """One policy's failures. The caller holds its lock."""

    def __init__(self) -> None:
        self._latest: deque[Failure] = deque(maxlen=HELD_UNTIL_CLOSE)
        self._alive: weakref.WeakKeyDictionary[Failure, None] = weakref.WeakKeyDictionary()

    def add(self, failure: Failure) -> Failure:
        self._latest.append(failure)
        self._alive[failure] = None
        return failure

    def take(self) -> list[Failure]:
        failures = list(self._alive)
        self._latest.clear()
        self._alive.clear()
        return failures


def add_note(error: BaseException, note: str) -> None:
    """Once, since one exception may pass through many tasks. Some, such as frozen dataclasses, take none."""
    with suppress(Exception):
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def drop_locals(error: BaseException) -> None:
    """Clear the variables of the finished frames in `error`'s tracebacks, which still print in full."""
    for link in _linked(error):
        for frame, _ in traceback.walk_tb(link.__traceback__):
            if not frame.f_code.co_flags & _RESUMABLE:  # Clearing a suspended generator would close it.
                with suppress(RuntimeError):  # The frame is still running.
                    frame.clear()


def _drop_columns(error: BaseException) -> None:
    """Printing a traceback's columns calls `ast.parse`, which the collector may have interrupted.

    Before Python 3.11.8, the program's own call would then fail with a `SystemError`.
    """
    for link in _linked(error):
        lines = None
        for frame, number in reversed(list(traceback.walk_tb(link.__traceback__))):
            lines = TracebackType(lines, frame, _NO_INSTRUCTION, number or 0)
        link.with_traceback(lines)


def _linked(error: BaseException) -> Iterator[BaseException]:
    """`error`, and those that print with it: its causes, its contexts and a group's members."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        link = pending.pop()
        if link is not None and id(link) not in seen:
            seen.add(id(link))
            pending += [link.__cause__, link.__context__]
            pending += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
            yield link


def ask(hook: Callable[..., object], *args: object) -> bool:
    """Call a hook while a job is being settled, where its error must not cost the task its ending."""
    try:
        return bool(hook(*args))
    except Exception:
        log.exception("%s raised", getattr(hook, "__qualname__", hook))
        return False
