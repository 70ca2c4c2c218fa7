"""Moves a task that has not started, when another resource will finish it sooner."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import islice

from dselect.core.graph import Graph
from dselect.core.selection import Candidate, Request
from dselect.policies.planning.backlog import Booking
from dselect.policies.planning.schedule import FAR_SLOWER, LATE, Schedule
from dselect.timing.decision import Decision
from dselect.timing.forecast import Forecast, duration

# A move must promise to take at most this share of the time that staying would.
WORTHWHILE = 0.9
# A resource that runs dry looks at the ends of this many of the longest queues,
_QUEUES_SEARCHED = 3
# and a queue is left alone once this many of its tasks have stayed.
_MOST_STAYING = 4


class Mover:
    """Uneven queues are often meant, so it acts only when a resource runs dry, slows, fails or is late."""

    def __init__(self, candidates: Sequence[Candidate], schedule: Schedule) -> None:
        self._candidates, self._schedule = candidates, schedule
        self._may_steal = False  # Whether idle resources should look at the others' queues.
        self._troubled: dict[Candidate, None] = {}
        self._check_at = math.inf  # For late resources.
        self._behind_seconds = 0.0  # What is queued after the task on offer.
        self._only_to_idle = False

    def note_end(self, candidate: Candidate, *, is_troubled: bool) -> None:
        if self._schedule.queueing:
            self._may_steal |= candidate.in_flight < candidate.concurrency
            if is_troubled and candidate in self._schedule.queueing:
                self._troubled[candidate] = None

    def offers(self, graph: Graph) -> Iterator[Request]:
        schedule = self._schedule
        now = schedule.clock.read()
        troubled, self._troubled = self._troubled, {}
        if now >= self._check_at:
            troubled |= dict.fromkeys(filter(schedule.is_late, schedule.queueing))
            self._may_steal = True  # Any overrun may be reason enough for a resource that is idle.
        for candidate in troubled:
            yield from self._offers_from(candidate, only_to_idle=False)
        if self._may_steal:
            longest = heapq.nlargest(_QUEUES_SEARCHED, schedule.queueing, key=schedule.outlook)
            for candidate in longest:
                yield from self._offers_from(candidate, only_to_idle=True)
        self._may_steal = False

        if not schedule.queueing:
            self._check_at = math.inf
            return
        if not now < self._check_at < math.inf:
            self._check_at = now + schedule.seconds_until_late(schedule.queueing)
        graph.replan_in(self._check_at - now)

    def choose(self, decision: Decision, request: Request, on_offer: list[Forecast]) -> Forecast | None:
        """Where to move a placed task. None leaves it."""
        schedule = self._schedule
        booking = schedule.bookings[request]
        here = booking.forecast.candidate
        blocked = schedule.add_waits(decision.forecasts, request.priority)
        wait, lateness = schedule.outlook(here, request.priority)
        own = booking.planned_seconds
        staying = wait + lateness * (own - (own + self._behind_seconds) / here.concurrency)
        is_failing = any(each.keeps_failing and each.profile is booking.forecast.profile for each in on_offer)
        is_needed = is_failing or lateness >= LATE
        safe = set(on_offer)
        if not (is_failing or schedule.has_stalled(here)):
            safe = set(schedule.without_gambles(decision, decision.forecasts))
            if decision.family.sizes.are_scattered or decision.case.size is None:
                # Without `work`, an overrun may only be a large call, and so may this one.
                safe = {each for each in safe if not FAR_SLOWER * own < each.seconds < math.inf}

        def finish(each: Forecast) -> float:
            """A resource that has never been timed is better than none."""
            return each.wait_seconds + (own if is_needed and each.seconds == math.inf else each.seconds)

        others = [
            each
            for each in on_offer
            if each.candidate is not here
            and each in safe
            and not (each.keeps_failing or each.candidate in blocked)
            and (not self._only_to_idle or each.candidate.in_flight < each.candidate.concurrency)
        ]
        best = min(others, key=finish, default=None)
        if best is None or not (is_failing or finish(best) < WORTHWHILE * staying):
            return None
        if is_failing:
            decision.reason = f"calls like this keep failing on {here.name!r}"
        else:
            why = "is running late" if lateness >= LATE else "has work ahead of it"
            decision.reason = (
                f"{here.name!r} {why}, and would have finished it in {duration(staying)}, "
                f"against {duration(finish(best))}"
            )
        return best

    def _offers_from(self, candidate: Candidate, *, only_to_idle: bool) -> Iterator[Request]:
        backlog = self._schedule.backlogs[candidate.index]
        for priority in sorted(backlog.queues, reverse=True):
            stayed: list[Booking] = []
            while len(stayed) < _MOST_STAYING and (queue := backlog.queues.get(priority)):
                booking = next(islice(reversed(queue), len(stayed), None), None)
                if booking is None:
                    break
                if only_to_idle and not any(each.in_flight < each.concurrency for each in self._candidates):
                    return
                self._behind_seconds = sum([each.planned_seconds for each in stayed])
                self._only_to_idle = only_to_idle
                yield booking.request
                if booking in queue:
                    stayed.append(booking)
