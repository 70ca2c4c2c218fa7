"""Fills in and steadies one resource's predictions from the others', for plans that cannot wait for timings.

In logarithms, a run time is the call's size plus the resource's slowness, give or take. Steady timings speak
for themselves; few or scattered ones are drawn towards their twins', and then towards that sum.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from dselect.timing.case import Case
from dselect.timing.family import Family
from dselect.timing.profile import Basis, Profile

# Until timings show more, twins differ by about 10%, and one task compares two models within 40% of another.
_TWIN_VARIANCE = 0.1**2
_TASK_VARIANCE = 0.4**2
# A prediction from very different calls may be off severalfold.
_DISTANT_VARIANCE = 1.0
# Whether a task's calls tell anything of each other shows only after some have run.
_UNPROVEN_VARIANCE = 4.0
# Where repeats are usually off by more than a factor of two, outliers are the rule, and three are no change.
_ERRATIC_VARIANCE = math.log(2) ** 2
# A first run that took this many times the usual time included a build.
_LIKELY_BUILD = 8.0
# A moving mean gains nothing from more timings than this.
_MOST_TIMINGS = 8
_MOST_COMPARISONS = 64
_ROUNDS = 2
# A difference counts as real from three standard deviations.
_NOISE_VARIANCES = 9.0

_Key = TypeVar("_Key", bound=Hashable)


class Belief(NamedTuple):
    """The logarithm of a time, and how far off it may be."""

    mean: float
    variance: float


class Pool:
    def __init__(self) -> None:
        self.slowness: dict[str, float] = {}  # By identity, for those that have been compared with another.
        self._comparisons: OrderedDict[Case, dict[str, Belief]] = OrderedDict()
        self._to_compare: dict[Family, Case] = {}

    def predict(self, family: Family, case: Case, profiles: Sequence[Profile]) -> list[float | None]:
        """Seconds for each profile. None where the task has not run, and cannot be compared."""
        if self._to_compare:
            for each in self._to_compare.items():
                self._compare(*each)
            self._to_compare.clear()
            for _ in range(_ROUNDS):
                self._refit()
        by_identity = _beliefs(family, case, profiles)
        means = {identity: _mean(twins) for identity, twins in by_identity.items()}
        sizes = {
            identity: Belief(mean - self.slowness[identity], variance)
            for identity, (mean, variance) in means.items()
            if identity in self.slowness
        }
        logs: dict[Hashable, float] = {}
        if sizes:
            size = _mean(sizes, _TASK_VARIANCE).mean
            logs = {identity: size + slowness for identity, slowness in self.slowness.items()}
        pooled = _shrunk(sizes, _TASK_VARIANCE)
        for identity, twins in by_identity.items():
            mean = means[identity].mean
            logs[identity] = pooled[identity] + self.slowness[identity] if identity in pooled else mean
            for profile, log in _shrunk(twins, _TWIN_VARIANCE).items():
                logs[profile] = log + logs[identity] - mean
        found = [logs.get(profile, logs.get(profile.candidate.identity)) for profile in profiles]
        return [None if log is None else math.exp(log) for log in found]

    def note_timed(self, family: Family, case: Case) -> None:
        """Have the next prediction compare the identities on this call first."""
        self._to_compare[family] = case
        if len(self._to_compare) > _MOST_COMPARISONS:
            del self._to_compare[next(iter(self._to_compare))]

    def _compare(self, family: Family, case: Case) -> None:
        profiles = [
            min(by_variant.values(), key=lambda each: each.predict(case)[1])
            for by_variant in family.profiles
            if by_variant
        ]
        means = {identity: _mean(twins) for identity, twins in _beliefs(family, case, profiles).items()}
        if len(means) < 2:
            return
        self._comparisons[case] = means
        self._comparisons.move_to_end(case)
        if len(self._comparisons) > _MOST_COMPARISONS:
            self._comparisons.popitem(last=False)

    def _refit(self) -> None:
        """One round of fitting each call's size, then each identity's slowness."""
        rows: dict[str, dict[Case, Belief]] = {}
        for case, means in self._comparisons.items():
            sizes = {key: Belief(mean - self.slowness.get(key, 0.0), v) for key, (mean, v) in means.items()}
            size = _mean(sizes, _TASK_VARIANCE).mean
            for identity, (mean, variance) in means.items():
                rows.setdefault(identity, {})[case] = Belief(mean - size, variance)
        self.slowness = {identity: _mean(row, _TASK_VARIANCE).mean for identity, row in rows.items()}


def _beliefs(family: Family, case: Case, profiles: Sequence[Profile]) -> dict[str, dict[Profile, Belief]]:
    by_identity: dict[str, dict[Profile, Belief]] = {}
    usual_size = family.sizes.usual if case.size is None else None
    # Timings of other keys agree on what is usual, but not on how this key departs from it.
    most_similar = 1 if any(profile.has_succeeded(case) for profile in profiles) else _MOST_TIMINGS
    of_new_keys = family.scatter.of_new_keys + _UNPROVEN_VARIANCE / (family.runs or _MOST_TIMINGS**2)
    for profile in profiles:
        basis, seconds, _ = profile.predict(case, usual_size)
        if basis is Basis.NOTHING:
            continue
        if basis is Basis.SAME_CALLS:
            series = case.series[profile]
            if family.scatter.of_repeats > _ERRATIC_VARIANCE:
                seconds = series.plain_mean_seconds * profile.speed_factor.value
            averaged = max(series.runs - 2, 1)  # A series may drop its first two timings.
            variance = family.scatter.of_repeats / min(averaged, _MOST_TIMINGS)
        elif (first := profile.first_run_seconds(case)) and first < _LIKELY_BUILD * seconds:
            seconds, variance = first, family.scatter.of_repeats
        elif basis is Basis.DISTANT_CALLS:
            variance = _DISTANT_VARIANCE
        else:
            variance = of_new_keys / min(profile.timings or _MOST_TIMINGS, most_similar)
        twins = by_identity.setdefault(profile.candidate.identity, {})
        twins[profile] = Belief(math.log(seconds), variance)
    return by_identity


def _mean(beliefs: Mapping[_Key, Belief], spread: float = _TWIN_VARIANCE) -> Belief:
    """What they have in common, given that the true values vary by `spread` around it."""
    total = weights = 0.0
    for mean, variance in beliefs.values():
        total += mean / (variance + spread)
        weights += 1 / (variance + spread)
    return Belief(total / weights, max(1 / weights - spread / len(beliefs), 0.0))


def _shrunk(beliefs: Mapping[_Key, Belief], least_spread: float) -> dict[_Key, float]:
    """Each mean, drawn towards the others by as much as their differences may be noise."""
    if len(beliefs) < 2:
        return {key: mean for key, (mean, _) in beliefs.items()}
    common = _mean(beliefs, least_spread).mean
    excess = sum([(mean - common) ** 2 - _NOISE_VARIANCES * variance for mean, variance in beliefs.values()])
    spread = max(excess / len(beliefs), least_spread)
    return {key: common + (mean - common) * spread / (spread + v) for key, (mean, v) in beliefs.items()}
