"""Places a task whose caller is waiting, and so shows the policy one task at a time."""

import math
from collections.abc import Sequence
from operator import attrgetter

from dselect.core.selection import Candidate, Request
from dselect.policies.planning.affinity import Affinity
from dselect.policies.planning.backlog import Booking
from dselect.policies.planning.schedule import BLIND_WAIT_SECONDS, SWITCH_SECONDS, Schedule
from dselect.timing.decision import Decision
from dselect.timing.exploration import CALIBRATION, Explorer
from dselect.timing.forecast import Forecast
from dselect.timing.profile import Basis

_by_seconds = attrgetter("seconds")
_by_finish = attrgetter("finish_seconds")
_is_timed = attrgetter("is_timed")
_by_load = attrgetter("candidate.in_flight", "profile.tries")


class Pacer:
    """It refuses while it cannot place well, which paces a burst, but never while everything is idle."""

    def __init__(self, candidates: Sequence[Candidate], schedule: Schedule, explorer: Explorer) -> None:
        self._schedule = schedule
        self._burst, self._clock = schedule.burst, schedule.clock
        self._explorer = explorer
        self._affinity = Affinity(candidates)
        self._staying_seconds = [0.0] * len(candidates)  # By processor: lost lately by not changing hands.
        self._blocked: set[Candidate] = set()  # At the time of the decision in hand.

    def choose(self, decision: Decision, request: Request, on_offer: list[Forecast]) -> Forecast | None:
        """One of `on_offer`. The decision's other forecasts are for resources that may be worth a wait."""
        self._blocked = self._schedule.add_waits(decision.forecasts, request.priority)
        if len(decision.forecasts) == 1 == len(request.eligible):
            decision.reason = "no other resource can run it"
            return on_offer[0]
        if chosen := self._choose_or_wait(decision, request.priority, on_offer):
            return chosen
        if request.can_wait:
            self._burst.has_waiting_work = True
            return None
        decision.passed_over = decision.recheck = None
        if known := [each for each in on_offer if each.seconds < math.inf]:
            decision.reason = "the call cannot wait, and should finish there soonest"
            return self._cheapest(known)
        decision.reason = "the call cannot wait, and no timing has arrived yet"
        return min(on_offer, key=lambda each: (each.keeps_failing, _by_load(each)))

    def note_placed(self, decision: Decision, booking: Booking) -> None:
        chosen = booking.forecast
        if self._schedule.has_siblings:
            self._staying_seconds[chosen.candidate.silicon] = self._lost_by_staying(decision, chosen)
        if self._burst.in_flight > 1 and len(self._schedule.backlogs) > 1:
            self._affinity.count(decision, booking.request.eligible, booking.planned_seconds)

    def note_change(self) -> None:
        """A resource has changed speed."""
        self._affinity.hurry()

    def _choose_or_wait(
        self, decision: Decision, priority: float, on_offer: list[Forecast]
    ) -> Forecast | None:
        known = decision.forecasts
        if not all(map(_is_timed, known)):
            if newcomer := self._newcomer(decision, on_offer):
                return None if newcomer.candidate in self._blocked else newcomer
            known = [each for each in known if each.seconds < math.inf]
            # With nothing to compare, any place is a gamble, and a timing that is on its way is worth a wait.
            stake_seconds = known[0].seconds if known else math.inf
            if len(known) < 2 and self._expects_first_timing(decision.forecasts, stake_seconds):
                return None
            if not known:
                decision.reason = "no timing has arrived yet, and it is idle"
                idle = [each for each in self._free(on_offer) if not each.keeps_failing]
                return min(idle, key=attrgetter("profile.tries"), default=None)

        known = self._schedule.without_gambles(decision, known)
        best = self._cheapest(known)
        decision.reason = "it should finish the work soonest"
        if trial := self._explorer.pick_trial(decision, best, self._rivals(best, on_offer), self._can_afford):
            return None if trial.candidate in self._blocked else trial
        if best in on_offer and self._has_room(best, priority):
            return best

        # The best place is worth waiting for, unless that leaves another idle for want of little.
        decision.reason = "it is idle, and the resource that would finish sooner has enough to do"
        second = min(self._free(_common(known, on_offer)), key=_by_finish, default=None)
        return second if second and self._is_within_slack(second, best) else None

    def _newcomer(self, decision: Decision, on_offer: list[Forecast]) -> Forecast | None:
        """A resource or variant that lacks a timing, if this call is a safe one to give it."""
        untimed = [each for each in on_offer if not each.is_timed and not each.keeps_failing]
        if sum([each.is_timed or each.profile.tries > 0 for each in decision.forecasts]) < 2:
            # One resource's time says nothing of how it compares, so a second is no more of a risk than it.
            for each in self._free(untimed):
                if not each.profile.tries:
                    decision.reason = "it has yet to be timed, and no other is known to be better"
                    return each

        is_any_free = bool(self._free(on_offer))
        wanting = [each for each in untimed if self._wants_a_run(each, is_any_free)]
        if not wanting or not self._explorer.is_small(decision):
            return None
        decision.reason = CALIBRATION
        return min(wanting, key=_by_load)

    def _wants_a_run(self, untimed: Forecast, is_any_free: bool) -> bool:
        profile = untimed.profile
        if self._is_free(untimed):
            # One with more workers than calibration needs, or with a broken timer, still helps a burst.
            return profile.needs_calibration or bool(self._burst.in_flight)
        if is_any_free and untimed.candidate in self._blocked:
            return False  # Waiting for its processor would leave another resource idle.
        # Other tasks, or a sibling, may keep it busy for good.
        return profile.needs_calibration and not profile.in_flight and self._is_within_horizon(untimed)

    def _expects_first_timing(self, forecasts: Sequence[Forecast], stake_seconds: float) -> bool:
        """Whether a first timing is on its way, and has not yet taken too long beside what is at stake."""
        awaited = [each.candidate for each in forecasts if each.basis is Basis.NOTHING]
        heard = [self._schedule.heard_at[candidate.index] for candidate in awaited if candidate.in_flight]
        patience = min(BLIND_WAIT_SECONDS, stake_seconds / 4)
        return bool(heard) and self._clock.seconds - min(heard) < patience

    def _cheapest(self, forecasts: Sequence[Forecast]) -> Forecast:
        """The least of finish time plus a charge for using a resource that other work suits better."""
        if self._blocked:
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

    def _rivals(self, best: Forecast, forecasts: list[Forecast]) -> list[Forecast]:
        """Where a trial can run: in another variant, on a free resource, or next on a slower sibling."""
        if not self._burst.in_flight:
            return forecasts
        return [
            each
            for each in forecasts
            if each.candidate is best.candidate
            or self._is_free(each)
            or (
                each.candidate.silicon == best.candidate.silicon
                and not each.candidate.in_flight
                and each.seconds > best.seconds
            )
        ]

    def _can_afford(self, rival: Forecast, best: Forecast) -> bool:
        """Whether a trial on `rival` is unlikely to hold up the end of a burst."""
        return not self._burst.in_flight or rival.seconds == math.inf or self._is_within_slack(rival, best)

    def _has_room(self, forecast: Forecast, priority: float) -> bool:
        """Whether enough is known to commit to `forecast` now."""
        candidate = forecast.candidate
        if candidate in self._blocked:
            return False
        if candidate.in_flight < 2 * candidate.concurrency:
            return True  # One task behind each running one hides the time that `submit` takes to wake.
        rounds = self._schedule.count_ahead(candidate, priority) // candidate.concurrency
        return rounds <= 1 or (rounds <= forecast.profile.timings and self._is_within_horizon(forecast))

    def _is_free(self, forecast: Forecast) -> bool:
        """Whether a task would start there at once, and slow nothing else."""
        candidate = forecast.candidate
        return candidate.in_flight < candidate.concurrency and candidate not in self._blocked

    def _free(self, forecasts: list[Forecast]) -> list[Forecast]:
        return list(filter(self._is_free, forecasts))

    def _is_within_horizon(self, forecast: Forecast) -> bool:
        return forecast.wait_seconds <= self._burst.horizon_seconds(self._clock.seconds)

    def _is_within_slack(self, second: Forecast, best: Forecast) -> bool:
        return second.finish_seconds - best.finish_seconds <= self._burst.slack_seconds(self._clock.seconds)

    def _one_per_processor(self, forecasts: Sequence[Forecast]) -> list[Forecast]:
        """Siblings share one backlog, so only the fastest of them can be the best choice."""

        def seconds(each: Forecast) -> float:
            if each.candidate not in self._blocked:
                return each.seconds
            return each.seconds + max(SWITCH_SECONDS - self._staying_seconds[each.candidate.silicon], 0.0)

        fastest: dict[int, Forecast] = {}
        for each in sorted(forecasts, key=seconds):
            fastest.setdefault(each.candidate.silicon, each)
        return list(fastest.values())

    def _lost_by_staying(self, decision: Decision, chosen: Forecast) -> float:
        """The running total of what `chosen` has lost to its siblings since it took their processor."""
        candidate = chosen.candidate
        if decision.passed_over is not None or not chosen.is_timed:
            return SWITCH_SECONDS  # A trial earns no right to stay.
        others = [
            each.seconds
            for each in decision.forecasts
            if each.candidate.silicon == candidate.silicon
            and each.candidate is not candidate
            and each.is_timed
        ]
        if not others or candidate.in_flight == 1:
            return 0.0
        return max(self._staying_seconds[candidate.silicon] + chosen.seconds - min(others), 0.0)


def _common(forecasts: Sequence[Forecast], others: Sequence[Forecast]) -> list[Forecast]:
    wanted = set(others)
    return [each for each in forecasts if each in wanted]
