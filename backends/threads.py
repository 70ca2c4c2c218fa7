"""Threads for calls that do nothing but wait on something outside this process's control."""

import threading
from collections import deque
from collections.abc import Callable

from dselect.core import lifecycle
from dselect.core.failures import log
from dselect.core.interrupts import shielded

# Past this many unfinished waits, completions are noticed in the order of submission.
MAX_WAITING_THREADS = 1024


class WaitingThreads:
    """Runs calls in order on up to so many threads, which end when idle.

    Unlike an executor's, they need no closing and never hold up an exit after Ctrl-C.
    """

    def __init__(self, name: str, most: int = MAX_WAITING_THREADS) -> None:
        self._name = name
        self._most = most
        self._lock = threading.Lock()
        self._calls: deque[Callable[[], None]] = deque()
        self._threads: set[threading.Thread] = set()

    def put(self, call: Callable[[], None]) -> None:
        shielded(self._put, call)

    def join(self) -> None:
        for thread in () if lifecycle.exiting else self._threads.copy():
            thread.join()

    def _put(self, call: Callable[[], None]) -> None:
        with self._lock:
            if len(self._threads) < self._most:
                thread = threading.Thread(target=self._drain, name=self._name, daemon=True)
                thread.start()
                self._threads.add(thread)
            self._calls.append(call)

    def _drain(self) -> None:
        while call := self._next():
            try:
                call()
            except BaseException:  # The calls behind it must still run.
                log.exception("a done-callback raised")

    def _next(self) -> Callable[[], None] | None:
        with self._lock:
            if self._calls:
                return self._calls.popleft()
            self._threads.remove(threading.current_thread())
            return None
