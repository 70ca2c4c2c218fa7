"""When a planned task should run in another variant or place, in order to learn."""

import math
from operator import attrgetter
from weakref import WeakSet

from dselect.core.selection import Request
from dselect.policies.planning.estimates import Estimate
from dselect.timing.decision import Decision
from dselect.timing.exploration import CALIBRATION, LIKELY_REGRET, Explorer
from dselect.timing.forecast import Forecast
from dselect.timing.profile import Basis, Profile

# A trial in a graph may hold up all that follows, so together they may cost this share of the work.
TRIAL_BUDGET = 0.01
# No idle resource times a variant in passing, so one such trial may cost this share.
VARIANT_BUDGET = 0.1
# Other tasks give only a guess, so once a task has run this often, a model that has never run it may risk
# this share of the task's time so far.
FIRST_TRIAL_RUNS, FIRST_TRIAL_BUDGET = 32, 0.05


class Trials:
    def __init__(self, explorer: Explorer) -> None:
        self._explorer = explorer
        self._saved_seconds = 0.0  # Earned by the tasks so far, and not spent.
        self._once_fastest: WeakSet[Profile] = WeakSet()

    def pick(
        self,
        decision: Decision,
        request: Request,
        best: Forecast,
        rivals: list[Forecast],
        estimate: Estimate,
        work_seconds: float,
    ) -> Forecast:
        """`best`, or one of `rivals`. `work_seconds` is how long all pending tasks will take."""
        # A task that runs alone takes all of the machine's time, and its moves may keep it off the fastest.
        is_whole = decision.is_alone and best.is_timed
        self._saved_seconds += TRIAL_BUDGET * (best.seconds if is_whole else estimate.machine_seconds)
        if best.is_timed and best.candidate is estimate.fastest and not estimate.untried:
            self._once_fastest.add(best.profile)

        def can_afford(rival: Forecast, best: Forecast) -> bool:
            if rival.keeps_failing:  # Another failure would take its dependents with it.
                return not request.dependents
            if rival.profile in decision.case.rechecks.owed or rival.profile in decision.family.rechecks.owed:
                return True  # By `resample_seconds`, or to finish a look that has been paid for.
            if rival.profile in self._once_fastest and rival.basis is Basis.SAME_CALLS:
                return True  # It has slowed since, and the growing gaps between looks bound their cost.
            budget = self._saved_seconds + TRIAL_BUDGET * work_seconds
            if rival.candidate is best.candidate:
                budget = max(budget, VARIANT_BUDGET * (decision.family.spent_seconds + work_seconds))
            elif is_overdue(rival, decision):
                budget = max(budget, FIRST_TRIAL_BUDGET * decision.family.spent_seconds)
            return _regret(rival, best, estimate) <= budget

        untimed = [
            each
            for each in rivals
            if not (each.is_timed or each.keeps_failing or each.profile.in_flight)
            and each.profile.needs_calibration
            and (each.candidate is best.candidate or (best.is_timed and can_afford(each, best)))
        ]
        chosen = best
        if untimed and self._explorer.is_small(decision):
            chosen = min(untimed, key=attrgetter("profile.tries"))
            decision.reason = decision.reason if chosen is best else CALIBRATION
        elif best.is_timed:
            chosen = self._explorer.pick_trial(decision, best, rivals, can_afford) or best
        if chosen.candidate is not best.candidate and not chosen.keeps_failing:
            self._saved_seconds -= max(_regret(chosen, best, estimate), 0.0)
        return chosen


def is_overdue(rival: Forecast, decision: Decision) -> bool:
    return rival.basis is Basis.NOTHING and decision.family.runs >= FIRST_TRIAL_RUNS


def _regret(rival: Forecast, best: Forecast, estimate: Estimate) -> float:
    transfer_seconds = min(rival.transfer_seconds, rival.least_seconds)  # Less, over a link in doubt.
    if rival.is_timed:
        return rival.run_seconds + transfer_seconds - best.seconds
    seconds = estimate.seconds.get(rival.candidate, math.inf)
    seconds = seconds * (1.0 if rival.candidate in estimate.blind else estimate.doubt) + transfer_seconds
    if rival.basis is Basis.FIRST_RUN:  # Which may have included a build.
        seconds = min(seconds, (1 + LIKELY_REGRET) * best.seconds)
    return seconds - best.seconds
