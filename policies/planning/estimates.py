"""What a task that is not yet placed should take on each resource, whether or not it has been timed."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from dselect.core.selection import Candidate, Request
from dselect.policies.planning.schedule import workers
from dselect.timing.case import Case
from dselect.timing.decision import Decision
from dselect.timing.family import Family
from dselect.timing.forecast import Forecast
from dselect.timing.model import MAX_TASKS, Model
from dselect.timing.pooling import Pool

# How many times as long a call may take, at a size that no resource has come near.
DISTANT_DOUBT = 8.0
# Without `work`, any new key may be of such a size, if new keys have been off by this factor.
_ERRATIC_DOUBT = 2.5
# However widely times scatter, five in six stay under this many times their mean, if they are log-normal.
_MOST_DOUBT = 1.65

# Estimates are made anew once the timings have grown by this share, or by this number.
_STALE_SHARE = 0.125
_STALE_TIMINGS = 64
_MOST_ESTIMATES = 1024
# Before the first timing, all tasks take this long everywhere.
_NOMINAL_SECONDS = 0.01


@dataclass(frozen=True, slots=True, eq=False)
class Estimate:
    """For the calls of one key that the same resources can run. It leaves out moves between memories."""

    seconds: dict[Candidate, float]  # In its best variant, without the resources where it keeps failing.
    fastest: Candidate
    best_seconds: float
    machine_seconds: float  # Its share of the time, if all those resources ran nothing but such calls.
    doubt: float  # How many times as long it may well take.
    untried: frozenset[Candidate]  # Those whose model has never run the task.
    blind: frozenset[Candidate]  # Those of them that cannot be compared by other tasks either.
    is_known: bool  # Whether the task has run anywhere.
    is_distant: bool  # Whether it has, but only at very different sizes.
    family: Family
    size: float  # Orders the calls of that family; 0 if unknown.
    version: tuple[int, int]  # Of all estimates, and of the family's.


class Estimator:
    def __init__(self, model: Model) -> None:
        self.made = self._version = 0
        self.surprises = 0  # Grows when estimates may have changed enough to change ranks.
        self._model = model
        self._pool = Pool()
        self._estimates: dict[tuple[Case, Sequence[Candidate]], Estimate] = {}
        self._latest: dict[Hashable, Estimate] = {}  # By task.
        self._timings = self._stale_at = 0
        self._mean_seconds = _NOMINAL_SECONDS  # Of a run, on a resource of slowness 0.

    def estimate(self, decision: Decision, request: Request, eligible: Sequence[Candidate]) -> Estimate:
        estimate = self._estimates.get((decision.case, eligible))
        if estimate is None or not self.is_current(estimate):
            self.made += 1
            if len(self._estimates) >= _MOST_ESTIMATES or len(self._latest) >= MAX_TASKS:
                self._estimates.clear()
                self._latest.clear()
            estimate = self._estimates[decision.case, eligible] = self._make(decision, request, eligible)
            if estimate.is_known:
                self._latest[request.family] = estimate
        if estimate.is_known or request.is_ready:
            return estimate
        return self._latest.get(request.family, estimate)  # Its `work` may have to wait for its inputs.

    def is_current(self, estimate: Estimate) -> bool:
        return estimate.version == (self._version, estimate.family.changes)

    def note_end(self, decision: Decision, forecast: Forecast, has_changed: bool) -> None:
        if decision.took_seconds is not None:
            self._timings += 1
            slowness = math.exp(self._pool.slowness.get(forecast.candidate.identity, 0.0))
            weight = 1 / min(self._timings, _STALE_TIMINGS)
            self._mean_seconds += weight * (decision.took_seconds / slowness - self._mean_seconds)
        is_stale = self._timings >= self._stale_at
        if is_stale:
            gap = min(math.ceil(_STALE_SHARE * self._timings), _STALE_TIMINGS)
            self._stale_at = self._timings + gap
            self._estimates.clear()
            self._version += 1
            self.surprises += gap < _STALE_TIMINGS
        if has_changed:
            decision.family.changes += 1
            self.surprises += 1
        if has_changed or is_stale:
            self._pool.note_timed(decision.family, decision.case)

    def _make(self, decision: Decision, request: Request, eligible: Sequence[Candidate]) -> Estimate:
        family, case = decision.family, decision.case
        best: dict[Candidate, Forecast] = {}
        for each in self._model.forecast(decision, request, eligible, with_moves=False):
            if not each.keeps_failing and each.seconds <= best.get(each.candidate, each).seconds:
                best[each.candidate] = each
        profiles = [each.profile for each in best.values()]
        pooled = self._pool.predict(family, case, profiles)
        least = min(filter(None, pooled), default=None)

        slowness = self._pool.slowness
        seconds, blind = {}, set()
        for (candidate, forecast), run in zip(best.items(), pooled, strict=True):
            if run is None and (least is not None or candidate.identity not in slowness):
                blind.add(candidate)
            guess = least or self._mean_seconds * math.exp(slowness.get(candidate.identity, 0.0))
            seconds[candidate] = (run or guess) + forecast.transfer_seconds

        tried = {each.candidate.identity for each in profiles if each.has_run or each.is_timed}
        is_distant = bool(tried) and not any(each.has_run_near(case) for each in profiles)
        is_repeat = any(each.has_succeeded(case) for each in profiles)
        doubt = math.exp(math.sqrt(family.scatter.of_repeats if is_repeat else family.scatter.of_new_keys))
        is_unsized = case.work is None and not is_repeat and doubt > _ERRATIC_DOUBT
        fastest = min(seconds, key=seconds.__getitem__)
        return Estimate(
            seconds=seconds,
            fastest=fastest,
            best_seconds=seconds[fastest],
            machine_seconds=1 / sum([workers(candidate) / each for candidate, each in seconds.items()]),
            doubt=min(doubt, _MOST_DOUBT) * (DISTANT_DOUBT if is_distant or is_unsized else 1.0),
            untried=frozenset([each for each in seconds if each.identity not in tried]),
            blind=frozenset(blind),
            is_known=bool(tried),
            is_distant=is_distant,
            family=family,
            size=case.size or 0.0,
            version=(self._version, family.changes),
        )
