"""The resource that gets the work done soonest: backlog, transfer and run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from dselect.policies.learning import LearningPolicy
from dselect.selection import Candidate, Outcome, Request

if TYPE_CHECKING:
    from dselect.timing.forecast import Forecast
    from dselect.timing.model import Call

_by_finish = attrgetter("finish_seconds")


class EarliestFinishPolicy(LearningPolicy):
    """Keeps every resource busy with what suits it, so that all of them finish together.

    A task cannot be taken back, so the policy refuses while it cannot place well, and `submit` paces a burst.
    It never refuses while everything is idle.
    """

    def initialize_impl(self) -> None:
        from dselect.timing.schedule import Schedule

        super().initialize_impl()
        self._schedule = Schedule(self.candidates, self.now)

    def try_select_impl(self, request: Request) -> Candidate | None:
        chosen = super().try_select_impl(request)
        if chosen is None:
            self._schedule.note_refusal()
        return chosen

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

        free = forecasts
        if self._in_flight:
            free = [each for each in free if schedule.is_free(each.candidate) and each.candidate in offered]
        if not call.family.is_calibrated:
            if newcomer := self._newcomer(call, [each for each in forecasts if each.candidate in offered]):
                return newcomer
            forecasts = [each for each in forecasts if each.seconds < math.inf]
            # With nothing to compare, any place is a gamble, and a timing that is on its way is worth a wait.
            stake_seconds = forecasts[0].seconds if forecasts else math.inf
            if len(forecasts) < 2 and schedule.expects_first_timing(call.forecasts, stake_seconds):
                return None
            if not forecasts:
                return min(free, key=lambda each: call.family.profile_of(each).tries, default=None)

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

    def _newcomer(self, call: Call, offered: Sequence[Forecast]) -> Forecast | None:
        """A resource that lacks a timing, if this call is a safe one to give it."""
        call.reason = "it has yet to be timed, and this call is small enough to find out with"
        schedule, profile_of = self._schedule, call.family.profile_of
        untimed = [each for each in offered if not each.is_timed]
        for each in sorted(untimed, key=lambda each: (each.candidate.in_flight, profile_of(each).tries)):
            profile = profile_of(each)
            if schedule.is_free(each.candidate):
                # One with more workers than calibration needs, or with a broken timer, still helps a burst.
                is_wanted = profile.needs_calibration or (self._in_flight and not profile.last_run_failed)
            else:  # Other tasks may keep it busy for good.
                is_wanted = (
                    profile.needs_calibration and not profile.in_flight and schedule.is_within_horizon(each)
                )
            if is_wanted and self._explorer.is_small(call):
                return each
        return None

    def _forecasts(self, call: Call, request: Request, candidates: Sequence[Candidate]) -> list[Forecast]:
        forecasts = self._model.forecast(call, request, candidates)
        self._schedule.add_backlogs(forecasts)
        return forecasts

    def _begin(self, call: Call, report: Outcome) -> None:
        super()._begin(call, report)
        self._schedule.begin(call, report.candidate, report.request.eligible)

    def _end(self, call: Call, report: Outcome) -> bool:
        has_changed = super()._end(call, report)
        self._schedule.end(call, report.candidate, has_changed)
        return has_changed
