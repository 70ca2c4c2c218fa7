"""The back ends' own threads.

Unlike an executor's, they take work after the main thread has ended, and never hold up an exit after Ctrl-C.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from dselect.core import lifecycle
from dselect.core.failures import log
from dselect.core.interrupts import shielded

# Past this many unfinished waits, completions are noticed in the order of submission.
MAX_WAITING_THREADS = 1024


class WorkerThread:
    """Runs calls in order on one thread, from the first of them until this is closed or dropped."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._calls,), name=name, daemon=True)
        self._starting = threading.Lock()
        weakref.finalize(self, self._calls.put, None).atexit = False

    def put(self, call: Callable[[], None]) -> None:
        if self._thread.ident is None:
            shielded(self._start)
        self._calls.put(call)

    def close(self) -> None:
        self._calls.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _start(self) -> None:
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()


class WaitingThreads:
    """Runs calls that mostly wait, in order, on up to so many threads, which end when idle."""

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
            _run(call)

    def _next(self) -> Callable[[], None] | None:
        with self._lock:
            if self._calls:
                return self._calls.popleft()
            self._threads.remove(threading.current_thread())
            return None


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        _run(call)
        del call  # An idle thread must not keep a job alive, nor through it a dropped policy.


def _run(call: Callable[[], None]) -> None:
    try:
        call()
    except BaseException:  # The calls behind it must still run.
        log.exception("a done-callback raised")
