"""The resource that runs this task fastest."""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING

from dselect.core.selection import Request
from dselect.policies.learning import LearningPolicy

if TYPE_CHECKING:
    from dselect.timing.decision import Decision
    from dselect.timing.forecast import Forecast

_by_seconds = attrgetter("seconds")


class AutoTunePolicy(LearningPolicy):
    """Learns which resource is fastest for each kind of call, and sends it there however busy it is.

    Knowing nothing, it goes round all resources twice, and disregards each one's first timing. After that it
    tries another only where that one might be faster, and now and then in case it has become so.
    """

    def _choose(self, decision: Decision, request: Request) -> Forecast | None:
        chosen = self._fastest(decision, self._forecast_offer(decision, request))
        if chosen is None or not request.can_wait:
            return chosen
        # An enqueued task holds nobody up by waiting, and a variant cannot be changed once it is queued.
        may_wait = request.is_enqueued or chosen.profile.variant is not None
        return None if may_wait and _is_too_early(decision, chosen) else chosen

    def _fastest(self, decision: Decision, on_offer: list[Forecast]) -> Forecast | None:
        timed = [each for each in on_offer if each.is_timed]
        if len(timed) < len(on_offer):
            untimed = [each for each in on_offer if not (each.is_timed or each.keeps_failing)]
            if untried := [each for each in untimed if each.profile.needs_calibration]:
                decision.reason = "every resource runs a new task twice, in turn"
                return min(untried, key=attrgetter("profile.tries"))
            if not timed:
                decision.reason = "no timing has arrived yet, and it has the fewest tasks in flight"
                return min(untimed, key=attrgetter("candidate.in_flight", "profile.tries"), default=None)

        fastest = min(timed, key=_by_seconds)
        decision.reason = "it is the fastest"
        return self._explorer.pick_trial(decision, fastest, on_offer) or fastest


def _is_too_early(decision: Decision, chosen: Forecast) -> bool:
    """Whether it has enough to do, and a run that is under way may yet change the choice."""
    if chosen.candidate.in_flight < 2 * chosen.candidate.concurrency or len(decision.forecasts) == 1:
        return False
    if decision.case.rechecks.calls and not chosen.profile.has_succeeded(decision.case):
        return True
    return any(_may_yet_win(each, chosen) for each in decision.forecasts)


def _may_yet_win(rival: Forecast, chosen: Forecast) -> bool:
    if not rival.is_timed:
        return rival.profile.in_flight > 0
    # At an unfamiliar size, its trial may have to wait until the chosen one has run a few such calls.
    has_trial_ahead = rival.profile.is_on_trial or (rival.is_guess and rival is not chosen)
    return has_trial_ahead and rival.least_seconds < chosen.seconds
