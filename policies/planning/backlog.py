"""How long each resource needs for the work that it already has."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable

from dselect.core.selection import Candidate
from dselect.timing.model import Call

# Shorter silences are ignored: between the reports of a simulation, they are only the time that it computes.
_NOTICEABLE_SILENCE_SECONDS = 0.01
# Bounds the cost of replanning a queue that nested submits have made very long.
_MOST_REPLANNED = 256


class ReportClock:
    """Time as the reports tell it: when a task ends, it is at least its start plus its run time.

    A back end's clock need not match the times that it reports, so it only serves to notice silence.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.seconds = 0.0
        self._now = now
        self._looked_at = now()

    def read(self) -> float:
        now = self._now()
        if now - self._looked_at > _NOTICEABLE_SILENCE_SECONDS:
            self.seconds += now - self._looked_at
            self._looked_at = now
        return self.seconds

    def hear_of(self, seconds: float) -> None:
        if seconds > self.seconds:
            self.seconds = seconds
            self._looked_at = self._now()


class Backlog:
    """One resource's calls in flight, taken to start in order as its workers become free."""

    def __init__(self, candidate: Candidate) -> None:
        self._workers = candidate.concurrency
        self._running: list[Call] = []
        self._queued: OrderedDict[Call, None] = OrderedDict()
        self._queued_seconds = 0.0

    def add(self, call: Call, now: float) -> None:
        call.started_at = now
        if len(self._running) < self._workers:
            self._running.append(call)
        else:
            self._queued[call] = None
            self._queued_seconds += call.planned_seconds

    def remove(self, call: Call, now: float) -> None:
        if call in self._queued:
            del self._queued[call]
        else:
            self._running.remove(call)
            if not self._queued:
                return
            call, _ = self._queued.popitem(last=False)
            call.started_at = now
            self._running.append(call)
        self._queued_seconds = max(self._queued_seconds - call.planned_seconds, 0.0) if self._queued else 0.0

    def replan(self, plan: Callable[[Call], float]) -> None:
        for call in self._running:
            call.planned_seconds = plan(call)
        for call in itertools.islice(self._queued, _MOST_REPLANNED):
            seconds = plan(call)
            self._queued_seconds += seconds - call.planned_seconds
            call.planned_seconds = seconds

    def outlook(self, now: float, grace_seconds: float, *, alone: bool = False) -> tuple[float, float]:
        """How long until a worker is free (with `alone`, all of them), and by what factor it is running late.

        A task that is overdue is taken to need as long again as it has overrun, and what follows it to be
        as slow, so a stalled resource soon looks worse than any other. Overruns within the grace are noise.
        """
        if len(self._running) < (1 if alone else self._workers):
            return 0.0, 1.0
        remaining, lateness = [], math.inf
        for call in self._running:
            elapsed, planned = now - call.started_at, call.planned_seconds
            remaining.append(abs(planned - elapsed))
            lateness = min(lateness, elapsed / (planned + grace_seconds))
        lateness = max(lateness, 1.0)
        wait = max(remaining) if alone else min(remaining)
        return wait + lateness * self._queued_seconds / self._workers, lateness
