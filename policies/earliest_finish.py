"""The resource that gets the work done soonest: backlog, transfer and run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from dselect.core.selection import Candidate, Outcome, Request
from dselect.policies.learning import LearningPolicy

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
        from dselect.policies.planning.schedule import Schedule

        super().initialize_impl()
        self._schedule = Schedule(self.candidates, self.now)

    def try_select_impl(self, request: Request) -> Candidate | None:
        chosen = super().try_select_impl(request)
        if chosen is None:
            self._schedule.note_refusal()
        return chosen

    def _choose(self, call: Call, request: Request) -> Forecast | None:
        # A resource that is only full may be worth waiting for.
        offered = considered = request.candidates
        if len(offered) < len(request.eligible):
            considered = [each for each in request.eligible if each.in_flight or each in offered]
        call.forecasts = known = on_offer = self._forecasts(call, request, considered)
        if len(request.eligible) == 1:
            call.reason = "no other resource can run it"
            return known[0]
        if considered is not offered:
            on_offer = [each for each in known if each.candidate in offered]

        if not call.family.is_calibrated:
            if newcomer := self._newcomer(call, on_offer):
                return None if self._schedule.is_held(newcomer) else newcomer
            known = [each for each in known if each.seconds < math.inf]
            # With nothing to compare, any place is a gamble, and a timing that is on its way is worth a wait.
            stake_seconds = known[0].seconds if known else math.inf
            if len(known) < 2 and self._schedule.expects_first_timing(call.forecasts, stake_seconds):
                return None
            if not known:
                return min(self._schedule.free(on_offer), key=call.family.tries_of, default=None)
        return self._soonest(call, known, on_offer)

    def _soonest(self, call: Call, known: list[Forecast], on_offer: list[Forecast]) -> Forecast | None:
        schedule = self._schedule
        known = schedule.without_gambles(call, known)
        best = schedule.cheapest(known)
        call.reason = "it should finish the work soonest"
        rivals = schedule.rivals(best, on_offer)
        if trial := self._explorer.pick_trial(call, best, rivals, schedule.can_afford):
            return None if schedule.is_held(trial) else trial
        if best in on_offer and schedule.has_room(call, best):
            return best

        # The best place is worth waiting for, unless that leaves another idle for want of little.
        call.reason = "it is idle, and the resource that would finish sooner has enough to do"
        idle = [each for each in schedule.free(known) if each in on_offer]
        second = min(idle, key=_by_finish, default=None)
        return second if second and schedule.is_within_slack(second, best) else None

    def _newcomer(self, call: Call, on_offer: list[Forecast]) -> Forecast | None:
        """A resource that lacks a timing, if this call is a safe one to give it."""
        schedule, family = self._schedule, call.family
        untried = [each for each in call.forecasts if not (each.is_timed or family.tries_of(each))]
        if len(call.forecasts) - len(untried) < 2:
            # One resource's time says nothing of how it compares, so a second is no more of a risk than it.
            for each in schedule.free(on_offer):
                if each in untried:
                    call.reason = "it has yet to be timed, and no other is known to be better"
                    return each

        untimed = [each for each in on_offer if not each.is_timed]
        for each in sorted(untimed, key=lambda each: (each.candidate.in_flight, family.tries_of(each))):
            if self._wants_a_run(call, each, on_offer) and self._explorer.is_small(call):
                call.reason = "it has yet to be timed, and this call is small enough to find out with"
                return each
        return None

    def _wants_a_run(self, call: Call, untimed: Forecast, on_offer: list[Forecast]) -> bool:
        schedule, profile = self._schedule, call.family.profile_of(untimed)
        if schedule.is_free(untimed):
            # One with more workers than calibration needs, or with a broken timer, still helps a burst.
            return profile.needs_calibration or bool(self._in_flight and not profile.last_run_failed)
        if schedule.is_held(untimed) and schedule.free(on_offer):
            return False  # Waiting for its processor would leave another resource idle.
        # Other tasks, or a sibling, may keep it busy for good.
        return profile.needs_calibration and not profile.in_flight and schedule.is_within_horizon(untimed)

    def _forecasts(self, call: Call, request: Request, candidates: Sequence[Candidate]) -> list[Forecast]:
        forecasts = self._model.forecast(call, request, candidates)
        self._schedule.add_backlogs(forecasts)
        return forecasts

    def _begin(self, call: Call, candidate: Candidate, request: Request) -> None:
        super()._begin(call, candidate, request)
        self._schedule.begin(call, candidate, request.eligible)

    def _end(self, call: Call, report: Outcome) -> bool:
        has_changed = super()._end(call, report)
        self._schedule.end(call, report.candidate, has_changed)
        return has_changed
