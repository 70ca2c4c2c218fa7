"""The threads and coroutines that wait in `submit`."""

from __future__ import annotations

import threading
import time
from collections import Counter
from itertools import takewhile

from dselect.core.record import Record
from dselect.core.wakeups import Wakeup

# A coroutine that has not come for its place within this time is passed over: its loop is paused or blocked.
COLLECT_SECONDS = 0.1


class Caller:
    __slots__ = ("error", "is_coroutine", "thread", "wakeup")

    def __init__(self, wakeup: Wakeup, *, is_coroutine: bool) -> None:
        self.wakeup = wakeup
        self.is_coroutine = is_coroutine
        self.thread = threading.get_ident()
        self.error: Exception | None = None
        """Why it was turned away."""


class Callers:
    """Used under the policy's lock."""

    def __init__(self) -> None:
        self.of: dict[Record, Caller] = {}
        self.uncollected: dict[Record, float] = {}
        """When each task was placed that starts only once its caller has come for it, in that order."""
        self.away: dict[int, list[Record]] = {}
        """The threads whose coroutines cannot run, with those of their tasks that have been set aside."""
        self.on_thread: Counter[int] = Counter()

    def add(self, record: Record, caller: Caller) -> None:
        self.of[record] = caller
        self.on_thread[caller.thread] += 1

    def remove(self, record: Record) -> Caller | None:
        caller = self.of.pop(record, None)
        if caller is not None:
            self.uncollected.pop(record, None)
            self.on_thread[caller.thread] -= 1
            if not self.on_thread[caller.thread]:
                del self.on_thread[caller.thread]
                self.away.pop(caller.thread, None)
        return caller

    def uncollected_by(self, thread: int) -> list[Record]:
        return [record for record in self.uncollected if self.of[record].thread == thread]

    def uncollected_up_to(self, record: Record) -> list[Record]:
        """It, after the `Task`s placed before it that its thread may start for their callers."""
        thread, earlier = self.of[record].thread, []
        for each in takewhile(lambda each: each is not record, self.uncollected):
            caller = self.of[each]
            if caller.is_coroutine:
                may_start = caller.thread == thread and not caller.wakeup.is_abandoned()
            else:  # Any other back end may run the job inside `submit`, which its own thread should do.
                may_start = each.candidate is not None and each.candidate.can_take_back
            if may_start and not each.is_launcher:
                earlier.append(each)
        return [*earlier, record]

    def late_threads(self) -> set[int]:
        long_ago = time.monotonic() - COLLECT_SECONDS
        late = [self.of[record] for record, placed_at in self.uncollected.items() if placed_at < long_ago]
        return {caller.thread for caller in late if caller.is_coroutine}

    def hold_up_others(self, waiting: int) -> bool:
        """Whether a coroutine has a place, while some of the `waiting` tasks are not its thread's."""
        callers = [self.of[record] for record in self.uncollected]
        placed = Counter([caller.thread for caller in callers if caller.is_coroutine])
        return any(self.on_thread[thread] - count < waiting for thread, count in placed.items())
