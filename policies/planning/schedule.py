"""The work in flight on all resources, and what it means for one more task."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter

from dselect.core.selection import Candidate
from dselect.policies.planning.affinity import Affinity
from dselect.policies.planning.backlog import Backlog, ReportClock
from dselect.policies.planning.burst import Burst
from dselect.timing.forecast import Basis, Forecast
from dselect.timing.model import Call

# How long a large task waits for a first timing, before it goes to a resource of which nothing is known.
BLIND_WAIT_SECONDS = 0.25
# A resource that has run this much longer than planned has stalled, and no longer keeps its siblings waiting.
STALLED_LATENESS = 8.0
STALLED_SECONDS = 2.0

# Moving to a sibling idles the processor while `submit` and then a worker wake, and the threads of the one
# that left spin for a while. So it is done only once staying has cost as much as moving there and back.
SWITCH_SECONDS = 0.003
# Between resources that differ by less, keeping unknown calls off the slower one loses more than it saves.
_FAR_SLOWER = 8.0
_LEAST_GRACE_SECONDS = 1e-9

_by_seconds = attrgetter("seconds")
_by_finish = attrgetter("finish_seconds")


class Schedule:
    """Its answers hold for the moment of the latest `add_backlogs`, which starts each decision."""

    def __init__(self, candidates: Sequence[Candidate], now: Callable[[], float]) -> None:
        self._clock = ReportClock(now)
        self._burst = Burst()
        self._affinity = Affinity(candidates)
        self._backlogs = [Backlog(candidate) for candidate in candidates]
        processors = defaultdict(list)
        for candidate in candidates:
            processors[candidate.silicon].append(candidate)
        self._siblings = [[s for s in processors[c.silicon] if s is not c] for c in candidates]
        self._heard_at = [0.0] * len(candidates)
        self._staying_seconds = [0.0] * len(candidates)  # By processor: lost lately by not moving.
        self._held: set[Candidate] = set()  # Those whose processor a sibling is using.

    def add_backlogs(self, forecasts: Sequence[Forecast]) -> None:
        """Bring the schedule up to now, and note in each forecast what the call would wait for."""
        self._held.clear()
        if not self._burst.in_flight:
            return
        now, grace = self._clock.read(), self._burst.mean_seconds + _LEAST_GRACE_SECONDS
        for each in forecasts:
            device = each.candidate.index
            each.wait_seconds, lateness = self._backlogs[device].outlook(now, grace)
            if lateness > 1 and each.is_timed:
                each.wait_seconds += (lateness - 1) * each.seconds
            for sibling in self._siblings[device]:
                if sibling.in_flight:
                    wait, lateness = self._backlogs[sibling.index].outlook(now, grace, alone=True)
                    if lateness < STALLED_LATENESS or now - self._heard_at[sibling.index] < STALLED_SECONDS:
                        each.wait_seconds += wait
                        self._held.add(each.candidate)

    def is_free(self, forecast: Forecast) -> bool:
        """Whether a task would start there at once, and slow nothing else."""
        candidate = forecast.candidate
        return candidate.in_flight < candidate.concurrency and candidate not in self._held

    def is_held(self, forecast: Forecast) -> bool:
        """Whether a sibling is using its processor."""
        return forecast.candidate in self._held

    def free(self, forecasts: list[Forecast]) -> list[Forecast]:
        return [each for each in forecasts if self.is_free(each)] if self._burst.in_flight else forecasts

    def rivals(self, best: Forecast, forecasts: list[Forecast]) -> list[Forecast]:
        """Where a trial can run: on a free resource, or on a slower sibling once `best` has drained."""
        if not self._held:
            return self.free(forecasts)
        siblings = [each for each in self._siblings[best.candidate.index] if not each.in_flight]
        return [
            each
            for each in forecasts
            if self.is_free(each) or (each.candidate in siblings and each.seconds > best.seconds)
        ]

    def without_gambles(self, call: Call, forecasts: list[Forecast]) -> list[Forecast]:
        """Leave out a far slower resource if the call is of unknown size, and may be large enough to hurt."""
        sizes = call.family.sizes
        if call.case.size is not None or not self._burst.in_flight or not sizes.are_scattered:
            return forecasts
        profiles = map(call.family.profile_of, forecasts)
        if_largest = [sizes.largest * (profile.level or 0.0) * profile.pace.factor for profile in profiles]
        least = min(filter(None, if_largest), default=0.0)
        limit = _FAR_SLOWER * least + self._burst.slack_seconds(self._clock.seconds)
        return [each for each, seconds in zip(forecasts, if_largest, strict=True) if seconds <= limit]

    def cheapest(self, forecasts: Sequence[Forecast]) -> Forecast:
        """The least of finish time plus a charge for using a resource that other work suits better."""
        if self._held:
            forecasts = self._one_per_processor(forecasts)
        fastest = min(forecasts, key=_by_seconds)
        if not fastest.wait_seconds:
            return fastest
        prices = self._affinity.log_prices
        if prices is None:
            return min(forecasts, key=_by_finish)
        weight = self._burst.affinity_seconds(self._clock.seconds, fastest.wait_seconds)

        def cost(each: Forecast) -> float:
            return each.finish_seconds + weight * (math.log(each.seconds) + prices[each.candidate.index])

        return min(forecasts, key=cost)

    def has_room(self, call: Call, forecast: Forecast) -> bool:
        """Whether enough is known to commit to `forecast` now."""
        candidate = forecast.candidate
        if self.is_held(forecast):
            return False
        rounds = candidate.in_flight // candidate.concurrency
        if rounds <= 1:  # One task behind each running one hides the time that `submit` takes to wake.
            return True
        return rounds <= call.family.profile_of(forecast).timings and self.is_within_horizon(forecast)

    def is_within_horizon(self, forecast: Forecast) -> bool:
        horizon = self._burst.horizon_seconds(self._clock.seconds)
        return forecast.wait_seconds <= horizon

    def is_within_slack(self, second: Forecast, best: Forecast) -> bool:
        return second.finish_seconds - best.finish_seconds <= self._burst.slack_seconds(self._clock.seconds)

    def can_afford(self, rival: Forecast, best: Forecast) -> bool:
        """Whether a trial on `rival` is unlikely to hold up the end of a burst."""
        is_safe = not self._burst.in_flight or rival.basis is Basis.NOTHING
        return is_safe or self.is_within_slack(rival, best)

    def expects_first_timing(self, forecasts: Sequence[Forecast], stake_seconds: float) -> bool:
        """Whether a first timing is on its way, and has not yet taken too long beside what is at stake."""
        awaited = [each.candidate for each in forecasts if each.basis is Basis.NOTHING]
        heard = [self._heard_at[candidate.index] for candidate in awaited if candidate.in_flight]
        patience = min(BLIND_WAIT_SECONDS, stake_seconds / 4)
        return bool(heard) and self._clock.seconds - min(heard) < patience

    def note_refusal(self) -> None:
        self._burst.has_waiting_work = True

    def begin(self, call: Call, candidate: Candidate, eligible: tuple[Candidate, ...]) -> None:
        now = self._clock.read()
        if candidate.in_flight == 1:
            self._heard_at[candidate.index] = now
        self._burst.begin(now)
        assert call.forecast is not None
        seconds = call.forecast.seconds
        call.planned_seconds = seconds if seconds < math.inf else self._burst.mean_seconds
        self._backlogs[candidate.index].add(call, now)
        if self._siblings[candidate.index]:
            self._staying_seconds[candidate.silicon] = self._lost_by_staying(call, call.forecast)
        if self._burst.in_flight > 1 and len(self._backlogs) > 1:
            self._affinity.count(call, eligible)

    def end(self, call: Call, candidate: Candidate, has_changed: bool) -> None:
        if call.took_seconds is not None:
            self._clock.hear_of(call.started_at + call.took_seconds)
        self._heard_at[candidate.index] = now = self._clock.seconds
        self._burst.end(now, call.planned_seconds, call.took_seconds)
        backlog = self._backlogs[candidate.index]
        backlog.remove(call, now)
        if has_changed and candidate.in_flight:
            backlog.replan(_replanned_seconds)
            self._affinity.hurry()

    def _one_per_processor(self, forecasts: Sequence[Forecast]) -> list[Forecast]:
        """Siblings share one backlog, so only the fastest of them can be the best choice."""

        def seconds(each: Forecast) -> float:
            if each.candidate not in self._held:
                return each.seconds
            return each.seconds + max(SWITCH_SECONDS - self._staying_seconds[each.candidate.silicon], 0.0)

        fastest: dict[int, Forecast] = {}
        for each in sorted(forecasts, key=seconds):
            fastest.setdefault(each.candidate.silicon, each)
        return list(fastest.values())

    def _lost_by_staying(self, call: Call, chosen: Forecast) -> float:
        """The running total of what `chosen` has lost to its siblings since it took their processor."""
        candidate = chosen.candidate
        if call.passed_over is not None or not chosen.is_timed:
            return SWITCH_SECONDS  # A trial earns no right to stay.
        siblings = self._siblings[candidate.index]
        others = [each.seconds for each in call.forecasts if each.candidate in siblings and each.is_timed]
        if not others or candidate.in_flight == 1:
            return 0.0
        return max(self._staying_seconds[candidate.silicon] + chosen.seconds - min(others), 0.0)


def _replanned_seconds(call: Call) -> float:
    assert call.forecast is not None
    _, seconds, _ = call.family.profile_of(call.forecast).predict(call.case)
    return seconds + call.forecast.transfer_seconds if seconds < math.inf else call.planned_seconds
