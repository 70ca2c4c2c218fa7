"""When to run a call somewhere other than the best-known place, in order to learn."""

import math
from collections.abc import Callable, Sequence

from dselect.timing.decision import Decision
from dselect.timing.forecast import Forecast
from dselect.timing.profile import MOST_UNTIMED_RUNS, Basis
from dselect.timing.rechecks import Rechecks

# What a run is taken to waste, in calls, on a device that has never given a timing, or where the call fails.
_UNTIMED_REGRET = 10.0
# A trial must promise more than this to be worth its risk.
_LEAST_GAIN = 0.97
# Without `work`, a new key must recur once more before it is tried elsewhere for each such waste so far,
_WASTED_CALLS_PER_DELAY = 10
# up to the point where a trial costs it a quarter of its time. So keys that hardly repeat soon stop costing.
_CALLS_PER_WASTED_CALL = 4
# A step to an unfamiliar size may risk as much time as the task has taken so far. Guesses are pessimistic, so
# it is taken to waste at most this many calls.
LIKELY_REGRET = 4.0
_COMMON_SIZE_RUNS = 3

# Even a device that is twenty times slower ends such a call before a person notices.
_HARMLESS_SECONDS = 0.005

CALIBRATION = "it has yet to be timed, and this call is small enough to find out with"

Affordable = Callable[[Forecast, Forecast], bool]


def _always(rival: Forecast, best: Forecast) -> bool:
    return True


class Explorer:
    """A *trial* settles a doubt about this call. A *second look* checks whether a device has changed."""

    def __init__(self, now: Callable[[], float], resample_seconds: float | None) -> None:
        self._now = now
        self._resample_seconds = resample_seconds

    @staticmethod
    def is_small(decision: Decision) -> bool:
        """Whether a device that turns out to be very slow would lose little time over this call."""
        is_brief = min([each.seconds for each in decision.forecasts]) <= _HARMLESS_SECONDS
        return is_brief or decision.family.sizes.is_small(decision.case.size)

    def pick_trial(
        self, decision: Decision, best: Forecast, rivals: Sequence[Forecast], can_afford: Affordable = _always
    ) -> Forecast | None:
        """The rival to run the call on instead of `best`, if any. It notes the reason on the decision."""
        if len(decision.forecasts) == 1:
            return None
        family, case = decision.family, decision.case
        decision.passed_over = decision.recheck = None  # It may have been offered before.
        if self._resample_seconds is not None:
            self._resample(decision, self._resample_seconds)
        trial = self._promising(decision, best, rivals, can_afford)
        for rechecks in (case.rechecks, family.rechecks):
            if trial is None and (rechecks.calls >= rechecks.next_recheck or rechecks.owed):
                trial = self._recheck(decision, rechecks, best, rivals, can_afford)
        if trial is not None:
            decision.passed_over = best
        return trial

    def _promising(
        self, decision: Decision, best: Forecast, rivals: Sequence[Forecast], can_afford: Affordable
    ) -> Forecast | None:
        """A rival of which too little is known to rule out that it is faster."""
        case = decision.case
        to_beat = _LEAST_GAIN * best.seconds
        for rival in rivals:
            if rival.least_seconds >= to_beat or not rival.is_timed or rival is best:
                continue
            profile = rival.profile
            if profile.is_on_trial or max(profile.untimed_streak, case.barren_trials) >= MOST_UNTIMED_RUNS:
                continue
            if _is_worth_a_trial(decision, rival, best, can_afford):
                decision.reason = "it might be the fastest for this call, and one run will tell"
                return rival
        return None

    def _recheck(
        self,
        decision: Decision,
        rechecks: Rechecks,
        best: Forecast,
        rivals: Sequence[Forecast],
        can_afford: Affordable,
    ) -> Forecast | None:
        family = decision.family
        is_time = rechecks.calls >= rechecks.next_recheck
        # For the task as a whole any call will do, so the look falls to a small one.
        if rechecks is family.rechecks and not family.sizes.is_ordinary(decision.case.size):
            return None
        call_seconds = (rechecks is family.rechecks and family.mean_seconds) or best.seconds
        for rival in rivals:
            profile = rival.profile
            if rival is best or profile.is_on_trial:
                continue
            is_due = profile in rechecks.owed or (
                is_time
                and not family.rechecks.trusted_calls(profile)
                and rechecks.is_due(profile, _regret(rival, best, call_seconds), len(decision.forecasts) - 1)
            )
            if is_due and can_afford(rival, best):
                decision.recheck = rechecks
                decision.reason = "it has not been tried lately, and may have got better"
                return rival
        if is_time:
            rechecks.postpone()
        return None

    def _resample(self, decision: Decision, period_seconds: float) -> None:
        """Owe every device a run of this key once a period, or of any key if they do not repeat."""
        now = self._now()
        is_new = decision.case.rechecks.sampled_at is None
        if is_new:
            decision.case.rechecks.sampled_at = now
        rechecks = decision.family.rechecks if is_new else decision.case.rechecks
        if rechecks.sampled_at is None:
            rechecks.sampled_at = now
        elif now - rechecks.sampled_at >= period_seconds:
            rechecks.sampled_at = decision.family.rechecks.sampled_at = now
            rechecks.owed = frozenset(each.profile for each in decision.forecasts)


def _is_worth_a_trial(decision: Decision, rival: Forecast, best: Forecast, can_afford: Affordable) -> bool:
    family, case = decision.family, decision.case
    if case.work is None and rival.basis is not Basis.TWIN:
        longest_delay = _CALLS_PER_WASTED_CALL * max(rival.seconds / best.seconds, len(decision.forecasts))
        if case.rechecks.calls <= min(family.wasted_calls // _WASTED_CALLS_PER_DELAY, longest_delay):
            return False
    elif rival.basis is Basis.DISTANT_CALLS:
        # Cheap steps up in size usually settle the matter. Where none comes, a common size is worth a leap.
        anchor = best.profile.curve.anchor_in(case.cell)
        is_common = anchor is not None and anchor.series.runs >= _COMMON_SIZE_RUNS
        regret_seconds = min(rival.seconds - best.seconds, LIKELY_REGRET * best.seconds)
        if not is_common and regret_seconds > family.spent_seconds:
            return False
    return can_afford(rival, best)


def _regret(rival: Forecast, best: Forecast, call_seconds: float) -> float:
    if rival.seconds == math.inf:
        return _UNTIMED_REGRET
    return max(rival.seconds - best.seconds, 0.0) / call_seconds
