"""How long one resource needs for the work that it already has."""

import itertools
import math
from collections import OrderedDict
from dataclasses import dataclass

from dselect.core.selection import Request
from dselect.timing.case import Case
from dselect.timing.forecast import Forecast

# Bounds the cost of replanning a queue that nested submits have made very long.
_MOST_REPLANNED = 256


@dataclass(slots=True, eq=False)
class Booking:
    """One call's place in a backlog."""

    request: Request
    case: Case
    forecast: Forecast
    planned_seconds: float
    started_at: float
    priority: float

    def replan(self) -> float:
        """Plan with the latest prediction. Returns the time that this adds."""
        seconds = self.forecast.profile.expected_seconds(self.case) + self.forecast.transfer_seconds
        added = seconds - self.planned_seconds if seconds < math.inf else 0.0
        self.planned_seconds += added
        return added


class _Queue(OrderedDict[Booking, None]):
    seconds = 0.0


class Backlog:
    """Calls in flight, taken to start by priority and then in order, as workers become free."""

    def __init__(self, workers: int) -> None:
        self.running: list[Booking] = []
        self.queues: dict[float, _Queue] = {}  # By priority; none is empty.
        self._workers = workers

    @property
    def queued_seconds(self) -> float:
        return sum([queue.seconds for queue in self.queues.values()])

    def add(self, booking: Booking) -> None:
        if len(self.running) < self._workers:
            self.running.append(booking)
            return
        queue = self.queues.get(booking.priority)
        if queue is None:
            queue = self.queues[booking.priority] = _Queue()
        queue[booking] = None
        queue.seconds += booking.planned_seconds

    def remove(self, booking: Booking, now: float, *, has_run: bool) -> None:
        if booking in self.queues.get(booking.priority, ()):
            self._unqueue(booking)
            if has_run:  # It overtook one that was taken to be running.
                self.running[-1].started_at = now
            return
        self.running.remove(booking)
        if self.queues:
            booking = next(iter(self.queues[max(self.queues)]))
            self._unqueue(booking)
            booking.started_at = now
            self.running.append(booking)

    def replan(self) -> None:
        for booking in self.running:
            booking.replan()
        for queue in self.queues.values():
            queue.seconds += sum(map(Booking.replan, itertools.islice(queue, _MOST_REPLANNED)))

    def count_ahead(self, priority: float) -> int:
        """How many calls one of this priority would start after."""
        return len(self.running) + sum(
            [len(queue) for each, queue in self.queues.items() if each >= priority]
        )

    def outlook(
        self, now: float, grace_seconds: float, priority: float = -math.inf, *, alone: bool = False
    ) -> tuple[float, float]:
        """How long until a worker is free (with `alone`, all of them), and by what factor it is running late.

        A task that is overdue is taken to need as long again as it has overrun, and what follows it to be
        as slow, so a stalled resource soon looks worse than any other. Overruns within the grace are noise.
        """
        if len(self.running) < (1 if alone else self._workers):
            return 0.0, 1.0
        remaining, lateness = [], math.inf
        for booking in self.running:
            elapsed, planned = now - booking.started_at, booking.planned_seconds
            remaining.append(abs(planned - elapsed))
            lateness = min(lateness, elapsed / (planned + grace_seconds))
        lateness = max(lateness, 1.0)
        wait = max(remaining) if alone else min(remaining)
        for each, queue in self.queues.items():
            if each >= priority:
                wait += lateness * queue.seconds / self._workers
        return wait, lateness

    def _unqueue(self, booking: Booking) -> None:
        queue = self.queues[booking.priority]
        del queue[booking]
        queue.seconds = max(queue.seconds - booking.planned_seconds, 0.0)
        if not queue:
            del self.queues[booking.priority]
