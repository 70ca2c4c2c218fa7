"""Bells: any thread rings one, and its owner, a thread or a coroutine, wakes. An early ring is kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import asyncio

    import anyio


class Bell(Protocol):
    def ring(self) -> bool:
        """Wake the owner without blocking. False if it can never wake again."""


class ThreadBell:
    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> bool:
        if self._rings.empty():
            self._rings.put(None)
        return True

    def sleep(self, seconds: float | None) -> None:
        with suppress(Empty):
            self._rings.get(timeout=None if seconds is None else min(seconds, TIMEOUT_MAX))


class LoopBell(ABC):
    """Its owner is a coroutine. An early ring is kept because the loop delivers it only once that sleeps.

    The loop is called directly: anyio's `from_thread` would block the ringer until the loop had answered.
    """

    __slots__ = ()

    def ring(self) -> bool:
        try:
            self._schedule_wake()
        except RuntimeError:  # The loop has closed.
            return False
        return True

    @abstractmethod
    def sleep(self, seconds: float | None) -> Awaitable[None]: ...

    @abstractmethod
    def _schedule_wake(self) -> None: ...


def loop_bell() -> LoopBell:
    """A bell for the calling coroutine, on asyncio or Trio."""
    import asyncio

    # Asked first, because importing anyio would stall an asyncio loop for tens of milliseconds.
    with suppress(RuntimeError):
        if (task := asyncio.current_task()) is not None:
            return _AsyncioBell(task.get_loop())
    import anyio.lowlevel

    return _TrioBell(anyio.lowlevel.current_token().native_token)


class _AsyncioBell(LoopBell):
    """One bare future. An `Event` would double what the garbage collector walks for each waiter."""

    __slots__ = ("_loop", "_sleep", "_timer")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._sleep: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def sleep(self, seconds: float | None) -> Awaitable[None]:
        self._sleep = self._loop.create_future()
        self._timer = None if seconds is None else self._loop.call_later(seconds, self._wake)
        return self._sleep

    def _schedule_wake(self) -> None:
        self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._sleep is not None and not self._sleep.done():
            self._sleep.set_result(None)


class _TrioBell(LoopBell):
    __slots__ = ("_event", "_token")

    def __init__(self, token: Any) -> None:
        self._token = token
        self._event: anyio.Event | None = None

    async def sleep(self, seconds: float | None) -> None:
        import anyio

        self._event = anyio.Event()
        with anyio.move_on_after(seconds):
            await self._event.wait()

    def _schedule_wake(self) -> None:
        self._token.run_sync_soon(self._wake)

    def _wake(self) -> None:
        if self._event is not None:
            self._event.set()
