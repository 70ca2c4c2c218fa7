"""Any thread sends a wake-up, and its owner, a thread or a coroutine, wakes. An early one is kept."""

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


class Wakeup(Protocol):
    def send(self) -> object:
        """Wake the owner, without blocking."""

    def is_abandoned(self) -> bool:
        """Whether the owner has been cancelled in its sleep, or can never wake again."""


class ThreadWakeup(SimpleQueue[None]):
    __slots__ = ()

    def send(self) -> None:
        self.put(None)

    def is_abandoned(self) -> bool:
        return False

    def sleep(self, seconds: float | None) -> None:
        with suppress(Empty):
            self.get(timeout=None if seconds is None else min(max(seconds, 0.0), TIMEOUT_MAX))


class LoopWakeup(ABC):
    """Its owner is a coroutine. An early one is kept because the loop delivers it only once that sleeps.

    The loop is called directly: anyio's `from_thread` would block the sender until the loop had answered.
    """

    __slots__ = ()

    def send(self) -> bool:
        try:
            self._schedule_wake()
        except RuntimeError:  # The loop has closed.
            return False
        return True

    @abstractmethod
    def is_abandoned(self) -> bool: ...

    @abstractmethod
    def sleep(self, seconds: float | None) -> Awaitable[None]: ...

    @abstractmethod
    def _schedule_wake(self) -> None: ...


def loop_wakeup() -> LoopWakeup:
    """A wake-up for the calling coroutine, on asyncio or Trio."""
    import asyncio

    # Asked first, because importing anyio would stall an asyncio loop for tens of milliseconds.
    with suppress(RuntimeError):
        if (task := asyncio.current_task()) is not None:
            return _AsyncioWakeup(task.get_loop())
    import anyio.lowlevel

    return _TrioWakeup(anyio.lowlevel.current_token().native_token)


class _AsyncioWakeup(LoopWakeup):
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

    def is_abandoned(self) -> bool:
        return self._loop.is_closed() or (self._sleep is not None and self._sleep.cancelled())

    def _schedule_wake(self) -> None:
        self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._sleep is not None and not self._sleep.done():
            self._sleep.set_result(None)


class _TrioWakeup(LoopWakeup):
    __slots__ = ("_event", "_token")

    def __init__(self, token: Any) -> None:
        self._token = token
        self._event: anyio.Event | None = None

    async def sleep(self, seconds: float | None) -> None:
        import anyio

        self._event = anyio.Event()
        with anyio.move_on_after(seconds):
            await self._event.wait()

    def is_abandoned(self) -> bool:
        return False  # Trio can be asked only on its own thread, and always lets the owner clean up.

    def _schedule_wake(self) -> None:
        self._token.run_sync_soon(self._wake)

    def _wake(self) -> None:
        if self._event is not None:
            self._event.set()
