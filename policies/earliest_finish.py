"""The resource that gets the work done soonest: backlog, transfer and run time."""

import math
from collections.abc import Sequence
from operator import attrgetter

from dselect.policies.learning import LearningPolicy
from dselect.selection import Candidate, Outcome, Request
from dselect.timing.exploration import MOST_UNTIMED_RUNS, is_small, needs_calibration
from dselect.timing.forecast import Basis, Forecast
from dselect.timing.model import Call
from dselect.timing.schedule import Schedule

_by_finish = attrgetter("finish_seconds")


class EarliestFinishPolicy(LearningPolicy):
    """Keeps every resource busy with what suits it, so that all of them finish together.

    A task cannot be taken back, so the policy refuses while it cannot place well, and `submit` paces a burst.
    It never refuses while all the resources that could run the task are idle.
    """

    def initialize_impl(self) -> None:
        super().initialize_impl()
        self._schedule = Schedule(self.candidates, self.now)

    def _choose(self, call: Call, request: Request) -> Forecast | None:
        schedule = self._schedule
        offered = request.candidates
        # A resource that is only full may be worth waiting for.
        considered = offered
        if len(offered) < len(request.eligible):
            considered = [each for each in request.eligible if each.in_flight or each in offered]
        call.forecasts = forecasts = self._forecasts(call, request, considered)
        if len(request.eligible) == 1:
            call.reason = "no other resource can run it"
            return forecasts[0]

        free = [each for each in forecasts if schedule.is_free(each.candidate) and each.candidate in offered]
        if not call.family.is_calibrated:
            if newcomer := self._calibrate(call, free):
                return newcomer
            forecasts = [each for each in forecasts if each.seconds < math.inf]
            if not forecasts:
                return None

        best = schedule.cheapest(forecasts)
        call.reason = "it should finish the work soonest"
        if trial := self._explorer.pick_trial(call, best, free, schedule.can_afford):
            return trial
        if best.candidate in offered and schedule.has_room(call, best):
            return best

        # The best place is worth waiting for, unless that leaves another idle for want of little.
        call.reason = "it is idle, and the resource that would finish sooner has enough to do"
        second = min(free, key=_by_finish, default=None)
        return second if second and schedule.is_within_slack(second, best) else None

    def _calibrate(self, call: Call, free: Sequence[Forecast]) -> Forecast | None:
        """A free resource that lacks a timing, if this call is a safe one to get it with."""
        profile = call.family.profile_of
        untimed = [each for each in free if not each.is_timed]
        untimed.sort(key=lambda each: (each.candidate.in_flight, profile(each).tries))
        call.reason = "it is free, and has yet to be timed"
        is_blind = all(each.basis is Basis.NOTHING for each in call.forecasts)
        if is_blind and untimed and self._schedule.has_waited_enough(call.forecasts):
            return untimed[0]
        for each in untimed:
            if needs_calibration(profile(each)):
                if is_small(call):
                    return each
            # More workers than calibration needs, or a broken timer: it can still take what is left over.
            elif not profile(each).last_run_failed and self._schedule.in_flight:
                if profile(each).untimed_streak >= MOST_UNTIMED_RUNS or is_small(call):
                    return each
        return None

    def _forecasts(self, call: Call, request: Request, candidates: Sequence[Candidate]) -> list[Forecast]:
        forecasts = self._model.forecast(call, request, candidates)
        self._schedule.add_backlogs(forecasts)
        return forecasts

    def _begin(self, call: Call, report: Outcome) -> None:
        super()._begin(call, report)
        self._schedule.begin(call, report.candidate)

    def _end(self, call: Call, report: Outcome) -> None:
        has_changed = self._model.end(call, report)
        self._schedule.end(call, report.candidate, has_changed)
