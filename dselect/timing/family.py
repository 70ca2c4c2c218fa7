"""All that is known about one task."""

import math
from collections.abc import Iterator, Sequence

from dselect.core.selection import Candidate
from dselect.timing.case import Case
from dselect.timing.failures import telling_streak
from dselect.timing.fit import Amounts
from dselect.timing.profile import Profile, Twins
from dselect.timing.rechecks import Rechecks
from dselect.timing.scatter import Scatter
from dselect.timing.sizes import MEAN_CALLS, Sizes

# Where other identities compete, two resources speak for theirs until a trial or a second look.
_TWINS_CALIBRATED = 2
# Keeps squares and ratios of amounts of work within floating point.
_LEAST_WORK, _MOST_WORK = 1e-30, 1e30


class Family:
    """The calls of one task that involve the same amounts of `work`, on every resource."""

    def __init__(self, axes: tuple[bool, ...] | None, candidates: Sequence[Candidate]) -> None:
        self.axes = axes  # Which amounts of `work` are not zero; None for a task without `work`.
        self.profiles: list[dict[str | None, Profile]] = [{} for _ in candidates]  # By resource and variant.
        self.rechecks = Rechecks()
        self.stored_as: tuple[str, str] | None = None  # The task's name and version in the store.
        self.spent_seconds = 0.0
        self.mean_seconds = 0.0
        self.wasted_calls = 0.0  # What trials of new keys have cost, in calls on the best resource.
        self.sizes = Sizes()
        self.scatter = Scatter()
        self.runs = self.failures = self.failures_among_successes = 0
        self.changes = 0  # Grows whenever earlier predictions turn out to be far off.
        self._twins: dict[tuple[str, str | None], Twins] = {}
        are_all_twins = len({each.identity for each in candidates}) == 1
        self._twins_calibrated = len(candidates) if are_all_twins else _TWINS_CALIBRATED
        self._timings = 0
        self._has_scale = False

    def add_profile(self, candidate: Candidate, variant: str | None) -> Profile:
        twins = self._twins.setdefault((candidate.identity, variant), Twins(self._twins_calibrated))
        profile = self.profiles[candidate.index][variant] = Profile(candidate, variant, twins)
        return profile

    def all_profiles(self) -> Iterator[Profile]:
        for by_variant in self.profiles:
            yield from tuple(by_variant.values())  # The store's thread reads them too.

    def full_work(self, work: Amounts | None) -> Amounts:
        """`work` with its zeros put back."""
        amounts = iter(work or ())
        return tuple([next(amounts) if is_present else 0.0 for is_present in self.axes or ()])

    def relate_sizes(self, profile: Profile, case: Case) -> None:
        """Without `work`, sizes are learned in the seconds of the first profile that is timed."""
        if self.axes is None and not self._has_scale and profile in case.series:
            profile.set_the_scale(case)
            self._has_scale = True

    def keeps_failing(self, profile: Profile, case: Case) -> bool:
        failures = profile.failures
        if not failures.streaks:
            return False
        # Only a place where the task can succeed tells how often its calls are at fault themselves.
        by_chance = self.failures_among_successes - failures.among_successes
        return failures.rule_out(
            case,
            telling_streak(by_chance, by_chance + self.runs - self.failures - profile.timings),
            key_succeeded=profile.has_succeeded(case),
            size_succeeded=profile.curve.anchor_in(case.cell) is not None,
        )

    def count_call(self, case: Case, profile: Profile) -> None:
        self.rechecks.count_call(profile)
        case.rechecks.count_call(profile)
        self.sizes.count(case.size)

    def count_timing(self, seconds: float) -> None:
        self._timings = count = min(self._timings + 1, MEAN_CALLS)
        self.spent_seconds += seconds
        self.mean_seconds += (seconds - self.mean_seconds) / count


def split_work(work: float | tuple[float, ...] | None) -> tuple[tuple[bool, ...] | None, Amounts | None]:
    """Which amounts of work are present, and those amounts. Nonsense counts as absent."""
    if work is None:
        return None, None
    amounts = work if isinstance(work, tuple) else (work,)
    axes = tuple([bool(0 < amount < math.inf) for amount in amounts])
    present = [amount for amount, is_present in zip(amounts, axes, strict=True) if is_present]
    return axes, tuple([float(min(max(amount, _LEAST_WORK), _MOST_WORK)) for amount in present])
