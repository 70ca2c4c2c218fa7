"""The work in flight on all resources, and what it means for one more task."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError

from dselect.core.selection import Candidate, Outcome, Request
from dselect.policies.planning.backlog import Backlog, Booking
from dselect.policies.planning.burst import Burst
from dselect.policies.planning.clock import Clock
from dselect.timing.decision import Decision
from dselect.timing.forecast import Forecast
from dselect.timing.profile import Basis

# How long a large task waits for a first timing, before it goes to a resource of which nothing is known.
BLIND_WAIT_SECONDS = 0.25
# A resource that has run this many times longer than planned is late, and its queue may leave it.
LATE = 2.0
# One that is this late has stalled, and no longer keeps its siblings waiting.
STALLED_LATENESS = 8.0
STALLED_SECONDS = 2.0
# Moving to a sibling idles the processor while `submit` and then a worker wake, and the threads of the one
# that left spin for a while. So it is done only once staying has cost as much as moving there and back.
SWITCH_SECONDS = 0.003

# Between resources that differ by less, keeping unknown calls off the slower one loses more than it saves.
FAR_SLOWER = 8.0
# A call is large from this many times its task's mean.
LARGE = 3.0
# Waking a thread can take this long, which makes no resource late.
_LEAST_GRACE_SECONDS = 0.001
# On a real clock, each look at the time wakes a thread.
_SHORTEST_WATCH_SECONDS = 0.01


class Schedule:
    """Siblings are resources that share a processor. While one of them works, the others are *blocked*."""

    def __init__(self, candidates: Sequence[Candidate], now: Callable[[], float]) -> None:
        self.clock = Clock(now)
        self.burst = Burst()
        self.backlogs = [Backlog(workers(candidate)) for candidate in candidates]
        self.heard_at = [0.0] * len(candidates)  # When it last ended a task, or got one while idle.
        self.queueing: dict[Candidate, None] = {}  # Those with calls that could still be moved.
        self.bookings: dict[Request, Booking] = {}
        self._working: defaultdict[int, dict[Candidate, None]] = defaultdict(dict)  # By processor.
        self.workers = sum(map(workers, candidates))
        self.by_identity: dict[str, list[Candidate]] = {}
        for candidate in candidates:
            self.by_identity.setdefault(candidate.identity, []).append(candidate)
        self.has_siblings = len({candidate.silicon for candidate in candidates}) < len(candidates)

    @property
    def grace_seconds(self) -> float:
        return self.burst.mean_seconds + _LEAST_GRACE_SECONDS

    def outlook(self, candidate: Candidate, priority: float = -math.inf) -> tuple[float, float]:
        """What a call would wait for there, and its lateness, when the clock was last read."""
        return self.backlogs[candidate.index].outlook(
            self.clock.seconds, self.grace_seconds, priority if candidate.can_take_back else -math.inf
        )

    def seconds_until_late(self, candidates: Iterable[Candidate]) -> float:
        """When to look at them again. For one that is late already, it is as long as it has been silent."""
        gaps = []
        for candidate in candidates:
            for booking in self.backlogs[candidate.index].running:
                elapsed = self.clock.seconds - booking.started_at
                until_late = LATE * (booking.planned_seconds + self.grace_seconds) - elapsed
                gaps.append(until_late if until_late > 0 else elapsed)
        return max(min(gaps, default=0.0), _SHORTEST_WATCH_SECONDS)

    def add_waits(self, forecasts: Sequence[Forecast], priority: float) -> set[Candidate]:
        """Note in each forecast what a call would wait for now. Returns the resources that are blocked."""
        blocked: set[Candidate] = set()
        if not self.bookings:
            return blocked
        self.clock.read()
        for each in forecasts:
            candidate = each.candidate
            each.wait_seconds, lateness = self.outlook(candidate, priority)
            if lateness > 1 and each.is_timed:
                each.wait_seconds += (lateness - 1) * each.seconds
            if self.has_siblings and (wait := self.wait_for_siblings(candidate)) is not None:
                each.wait_seconds += wait
                blocked.add(candidate)
        return blocked

    def wait_for_siblings(self, candidate: Candidate) -> float | None:
        """How long its processor will be in other hands. None if it is not blocked."""
        waits = [
            self.backlogs[sibling.index].outlook(self.clock.seconds, self.grace_seconds, alone=True)[0]
            for sibling in self._working[candidate.silicon]
            if sibling is not candidate and not self.has_stalled(sibling)
        ]
        return sum(waits) if waits else None

    def is_late(self, candidate: Candidate) -> bool:
        """A call that had never been timed there may simply be large, so it takes a stall."""
        if all(each.forecast.basis is Basis.SAME_CALLS for each in self.backlogs[candidate.index].running):
            return self.outlook(candidate)[1] >= LATE
        return self.has_stalled(candidate)

    def has_stalled(self, candidate: Candidate) -> bool:
        now = self.clock.seconds
        if now - self.heard_at[candidate.index] < STALLED_SECONDS:
            return False
        return (
            self.backlogs[candidate.index].outlook(now, self.grace_seconds, alone=True)[1] >= STALLED_LATENESS
        )

    def count_ahead(self, candidate: Candidate, priority: float) -> int:
        return self.backlogs[candidate.index].count_ahead(priority if candidate.can_take_back else -math.inf)

    def without_gambles(self, decision: Decision, forecasts: Sequence[Forecast]) -> Sequence[Forecast]:
        """Without `work`, keep calls that are or may be large off resources that are or may be far slower."""
        family, case = decision.family, decision.case
        if case.work is not None or not self.burst.in_flight:
            return forecasts
        measured = [each.seconds for each in forecasts if each.basis is Basis.SAME_CALLS]
        if min(measured, default=0.0) > LARGE * family.mean_seconds:
            return [
                each
                for each in forecasts
                if each.basis is Basis.SAME_CALLS
                or (case.size is not None and each.profile.level is not None)
            ]
        sizes = family.sizes
        if case.size is not None or not sizes.are_scattered:
            return forecasts
        profiles = [each.profile for each in forecasts]
        if_largest = [sizes.largest * (each.level or 0.0) * each.speed_factor.value for each in profiles]
        least = min(filter(None, if_largest), default=0.0)
        limit = FAR_SLOWER * least + self.burst.slack_seconds(self.clock.seconds)
        return [each for each, seconds in zip(forecasts, if_largest, strict=True) if seconds <= limit]

    def begin(self, request: Request, decision: Decision, forecast: Forecast) -> Booking:
        candidate, now = forecast.candidate, self.clock.read()
        backlog = self.backlogs[candidate.index]
        if not backlog.running:
            self.heard_at[candidate.index] = now
            self._working[candidate.silicon][candidate] = None
        self.burst.begin(now)
        seconds = decision.planned_seconds or forecast.seconds
        if seconds == math.inf:
            seconds = self.burst.mean_seconds
        priority = request.priority if candidate.can_take_back else 0
        booking = self.bookings[request] = Booking(request, decision.case, forecast, seconds, now, priority)
        backlog.add(booking)
        if backlog.queues and candidate.can_take_back and len(self.backlogs) > 1:
            self.queueing[candidate] = None
        return booking

    def end(self, report: Outcome, took_seconds: float | None, has_changed: bool) -> bool:
        """True if the work that is left there will take much longer than was planned."""
        candidate, booking = report.candidate, self.bookings.pop(report.request)
        if took_seconds is not None:
            self.clock.hear_of(report, booking.started_at, took_seconds)
        now = self.clock.read()
        if not isinstance(report.error, CancelledError):
            self.heard_at[candidate.index] = now
        self.burst.end(now, booking.planned_seconds, took_seconds)
        backlog = self.backlogs[candidate.index]
        backlog.remove(booking, now, has_run=took_seconds is not None)
        if not backlog.queues:
            self.queueing.pop(candidate, None)
        if not backlog.running:
            del self._working[candidate.silicon][candidate]
        elif has_changed:
            planned_seconds = backlog.queued_seconds
            backlog.replan()
            return backlog.queued_seconds > LATE * planned_seconds
        return False


def workers(candidate: Candidate) -> int:
    return int(min(candidate.concurrency, candidate.capacity))
