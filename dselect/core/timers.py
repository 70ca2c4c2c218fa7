"""Calls at a set time, on threads that are used again: starting one takes longer than a whole round."""

from __future__ import annotations

import heapq
import itertools
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

# A thread with nothing to wait for ends after this long.
LINGER_SECONDS = 0.05
# One makes a call while the other watches. More end as soon as their calls return.
MOST_WATCHERS = 2


class Timers:
    """A call may block, in a done-callback for one, so another thread then watches those that are left."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._calls: list[tuple[float, int, Callable[[], None]]] = []  # A heap.
        self._numbers = itertools.count()
        self._watchers = 0

    def call_in(self, seconds: float, call: Callable[[], None]) -> None:
        with self._changed:
            heapq.heappush(self._calls, (time.monotonic() + seconds, next(self._numbers), call))
            self._alert_watcher()

    def _alert_watcher(self) -> None:
        if self._watchers:
            self._changed.notify()
            return
        with suppress(RuntimeError):  # The interpreter is finalising.
            threading.Thread(target=self._serve, name="dselect-timer", daemon=True).start()

    def _serve(self) -> None:
        while (call := self._next_due()) is not None:
            call()
            del call  # A thread that watches for other policies must not keep this one alive.

    def _next_due(self) -> Callable[[], None] | None:
        with self._changed:
            if self._watchers >= MOST_WATCHERS:
                return None
            self._watchers += 1
            while self._changed.wait_for(lambda: self._calls, LINGER_SECONDS):
                if (seconds := self._calls[0][0] - time.monotonic()) <= 0:
                    break
                self._changed.wait(seconds)
            self._watchers -= 1
            call = heapq.heappop(self._calls)[2] if self._calls else None
            if self._calls:
                self._alert_watcher()
            return call


timers = Timers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=timers.reset)
