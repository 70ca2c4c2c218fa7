"""Bells: any thread rings one, and its owner, a thread or a coroutine, wakes. An early ring is kept."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX
from typing import Any, Protocol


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


class LoopBell:
    """For asyncio and Trio. Make it on the event loop."""

    def __init__(self) -> None:
        import anyio.lowlevel  # Here, so that programs without coroutines never pay for the import.

        # anyio's own `from_thread` blocks the ringer until the loop has answered.
        loop: Any = anyio.lowlevel.current_token().native_token
        self._call_soon: Callable[..., Any] = (
            getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        )
        self._anyio = anyio
        self._event = anyio.Event()

    def ring(self) -> bool:
        try:
            self._call_soon(self._set)
        except RuntimeError:  # The loop has closed.
            return False
        return True

    async def wait(self) -> None:
        await self._event.wait()

    async def sleep(self, seconds: float | None) -> None:
        if seconds is None:
            await self.wait()
        else:
            with self._anyio.move_on_after(seconds):
                await self.wait()
        if self._event.is_set():
            self._event = self._anyio.Event()

    def _set(self) -> None:
        self._event.set()
