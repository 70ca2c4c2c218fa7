"""The line in which threads and coroutines wait for a resource, first come, first served."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter, OrderedDict

from dselect.core.errors import SubmitTimeoutError
from dselect.core.selection import Candidate, Request
from dselect.core.wakeups import Bell

# A policy may change its mind with time alone, so the first in line looks again on a growing timer.
FIRST_NAP_SECONDS = 0.002
LONGEST_NAP_SECONDS = 0.032


class Waiter:
    """One caller's place in line."""

    __slots__ = (
        "_deadline",
        "_nap",
        "_timeout",
        "bell",
        "blocks_thread",
        "is_first",
        "request",
        "thread",
        "ticket",
    )

    def __init__(self, request: Request, bell: Bell, timeout: float | None, *, blocks_thread: bool) -> None:
        self.request = request
        self.blocks_thread = blocks_thread
        self.bell = bell
        self.thread = threading.get_ident()
        self.ticket = 0
        """Zero until it has joined the line."""
        self.is_first = False
        self._timeout = timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._nap = FIRST_NAP_SECONDS

    def nap_seconds(self) -> float | None:
        """How long to sleep if the bell stays silent; `None` is for ever. Raises once time is up."""
        left = None if self._deadline is None else self._deadline - time.monotonic()
        if left is not None and left <= 0:
            raise SubmitTimeoutError(
                f"no resource took task {self.request.name!r} within {self._timeout:g} s, so it has not run: "
                "raise submit_timeout or capacity, or submit less"
            )
        if not self.is_first:
            return left
        nap, self._nap = self._nap, min(2 * self._nap, LONGEST_NAP_SECONDS)
        return nap if left is None else min(nap, left)


class Line:
    """Waiters queue by the set of resources that can serve them, and only each queue's first is woken.

    So a completion costs the same however many wait, and nobody is held up by callers who wait for other
    resources. The caller holds the policy's lock.
    """

    def __init__(self) -> None:
        self.queues: dict[tuple[Candidate, ...], OrderedDict[Waiter, None]] = {}
        self._tickets = itertools.count(1)
        self._threads: Counter[int] = Counter()

    def join(self, waiter: Waiter) -> None:
        # Coroutines on a thread that is about to block cannot move, so waiting behind them is a deadlock.
        goes_first = waiter.blocks_thread and waiter.thread in self._threads
        waiter.ticket = -next(self._tickets) if goes_first else next(self._tickets)
        queue = self.queues.setdefault(waiter.request.eligible, OrderedDict())
        self._threads[waiter.thread] += 1
        queue[waiter] = None
        if goes_first:
            queue.move_to_end(waiter, last=False)

    def leave(self, waiter: Waiter) -> None:
        if self._remove(waiter):
            self.ring_first()

    def promised(self, waiter: Waiter | None) -> set[Candidate]:
        """The resources that callers ahead of `waiter` are waiting for. `None` is a newcomer."""
        promised: set[Candidate] = set()
        for first in self._firsts():
            if waiter is None or first.ticket < waiter.ticket:
                promised.update(first.request.eligible)
        if waiter is not None:
            waiter.is_first = not promised.issuperset(waiter.request.eligible)
        return promised

    def ring_first(self) -> None:
        while gone := [first for first in self._firsts() if not first.bell.ring()]:
            for waiter in gone:
                self._remove(waiter)

    def ring_all(self) -> None:
        for waiter in [waiter for queue in self.queues.values() for waiter in queue]:
            waiter.bell.ring()

    def _firsts(self) -> list[Waiter]:
        return [next(iter(queue)) for queue in self.queues.values() if queue]

    def _remove(self, waiter: Waiter) -> bool:
        queue = self.queues.get(waiter.request.eligible)
        if queue is None or waiter not in queue:
            return False
        del queue[waiter]
        if not queue:
            del self.queues[waiter.request.eligible]
        self._threads[waiter.thread] -= 1
        if not self._threads[waiter.thread]:
            del self._threads[waiter.thread]
        return True
