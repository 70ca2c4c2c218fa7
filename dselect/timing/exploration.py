"""When to run a call somewhere other than the best-known place, in order to learn."""

from collections.abc import Callable, Sequence

from dselect.timing.family import Family
from dselect.timing.forecast import Basis, Forecast
from dselect.timing.model import Call
from dselect.timing.profile import MOST_UNTIMED_RUNS
from dselect.timing.rechecks import Rota

# What a run is taken to waste, in calls, on a device that has never given a timing.
_UNTIMED_REGRET = 10.0
# A trial must promise more than this to be worth its risk.
_LEAST_GAIN = 0.97
# Without `work`, a new key must recur once more before it is tried elsewhere for each such waste so far,
_WASTED_CALLS_PER_DELAY = 10
# up to the point where a trial costs it a quarter of its time. So keys that hardly repeat soon stop costing.
_CALLS_PER_WASTED_CALL = 4
# A step to an unfamiliar size may risk as much time as the task has taken so far. Guesses are pessimistic, so
# it is taken to waste at most this many calls.
_LIKELY_REGRET = 4.0
_COMMON_SIZE_RUNS = 3
# A trial of a rival that is closer than this costs too little to be worth ruling out.
_CLEARLY_SLOWER = 2.0

# Even a device that is twenty times slower ends such a call before a person notices.
_HARMLESS_SECONDS = 0.005

Affordable = Callable[[Forecast, Forecast], bool]


def _always(rival: Forecast, best: Forecast) -> bool:
    return True


class Explorer:
    """A *trial* settles a doubt about this call. A *second look* checks whether a device has changed."""

    def __init__(self, now: Callable[[], float], resample_seconds: float | None) -> None:
        self._now = now
        self._resample_seconds = resample_seconds

    @staticmethod
    def is_small(call: Call) -> bool:
        """Whether a device that turns out to be very slow would lose little time over this call."""
        is_brief = min([each.seconds for each in call.forecasts]) <= _HARMLESS_SECONDS
        return is_brief or call.family.sizes.is_small(call.case.size)

    def pick_trial(
        self, call: Call, best: Forecast, rivals: Sequence[Forecast], can_afford: Affordable = _always
    ) -> Forecast | None:
        """The rival to run `call` on instead of `best`, if any. It notes the reason on the call."""
        if len(call.forecasts) == 1:
            return None
        family, case = call.family, call.case
        call.passed_over = call.recheck = None  # It may have been offered before.
        if self._resample_seconds is not None:
            self._resample(call, self._resample_seconds)
        trial = self._promising(call, best, rivals, can_afford)
        for rota in (case.rota, family.rota):
            if trial is None and (rota.calls >= rota.next_recheck or rota.owed):
                trial = self._recheck(call, rota, best, rivals, can_afford)
        if trial is not None:
            call.passed_over = best
        return trial

    def _promising(
        self, call: Call, best: Forecast, rivals: Sequence[Forecast], can_afford: Affordable
    ) -> Forecast | None:
        """A rival of which too little is known to rule out that it is faster."""
        family, case = call.family, call.case
        to_beat = _LEAST_GAIN * best.seconds
        for rival in rivals:
            if rival.least_seconds >= to_beat or not rival.is_timed or rival is best:
                continue
            profile = family.profiles[rival.candidate.index]
            if profile.is_on_trial or max(profile.untimed_streak, case.barren_trials) >= MOST_UNTIMED_RUNS:
                continue
            if _is_worth_a_trial(call, rival, best, can_afford):
                call.reason = "it might be the fastest for this call, and one run will tell"
                return rival
        return None

    def _recheck(
        self, call: Call, rota: Rota, best: Forecast, rivals: Sequence[Forecast], can_afford: Affordable
    ) -> Forecast | None:
        family = call.family
        is_time = rota.calls >= rota.next_recheck
        if is_time and family.rota.calls < family.trusted_calls:
            is_time = False
            rota.postpone()
        # For the task as a whole any call will do, so the look falls to a small one.
        if rota is family.rota and not family.sizes.is_ordinary(call.case.size):
            return None
        call_seconds = (rota is family.rota and family.mean_seconds) or best.seconds
        for rival in rivals:
            device = rival.candidate.index
            if rival is best or family.profiles[device].is_on_trial:
                continue
            is_owed = device in rota.owed
            if not is_owed and not (
                is_time and rota.is_due(device, _regret(rival, best, call_seconds), len(call.forecasts) - 1)
            ):
                continue
            if can_afford(rival, best):
                call.recheck = rota
                call.reason = "it has not been timed lately, and may have become faster"
                return rival
        if is_time:
            rota.postpone()
        return None

    def _resample(self, call: Call, period_seconds: float) -> None:
        """Owe every device a run of this key once a period, or of any key if they do not repeat."""
        now = self._now()
        is_new = call.case.rota.sampled_at is None
        if is_new:
            call.case.rota.sampled_at = now
        rota = call.family.rota if is_new else call.case.rota
        if rota.sampled_at is None:
            rota.sampled_at = now
        elif now - rota.sampled_at >= period_seconds:
            rota.sampled_at = call.family.rota.sampled_at = now
            rota.owed = frozenset(range(len(call.family.profiles)))


def _is_worth_a_trial(call: Call, rival: Forecast, best: Forecast, can_afford: Affordable) -> bool:
    family, case = call.family, call.case
    if case.work is None:
        longest_delay = _CALLS_PER_WASTED_CALL * max(rival.seconds / best.seconds, len(call.forecasts))
        if case.rota.calls <= min(family.wasted_calls // _WASTED_CALLS_PER_DELAY, longest_delay):
            return False
    elif _is_outclassed(family, rival, best):
        return False
    elif rival.basis is Basis.DISTANT_CALLS:
        # Cheap steps up in size usually settle the matter. Where none comes, a common size is worth a leap.
        anchor = family.profile_of(best).curve.anchor_in(case.cell)
        if anchor is not None and anchor.series.runs >= _COMMON_SIZE_RUNS:
            return True
        if min(rival.seconds - best.seconds, _LIKELY_REGRET * best.seconds) > family.spent_seconds:
            return False
    return can_afford(rival, best)


def _is_outclassed(family: Family, rival: Forecast, best: Forecast) -> bool:
    """Whether `rival` has lost so evenly at other sizes that a trial of this one would only cost time."""
    if rival.seconds < _CLEARLY_SLOWER * best.seconds or best.run_seconds <= 0 or not best.is_timed:
        return False
    ratio = family.profile_of(rival).least_ratio_to(family.profile_of(best), best.run_seconds)
    return ratio * best.run_seconds + rival.transfer_seconds > best.seconds


def _regret(rival: Forecast, best: Forecast, call_seconds: float) -> float:
    if rival.basis is Basis.NOTHING:
        return _UNTIMED_REGRET
    return max(rival.seconds - best.seconds, 0.0) / call_seconds
