"""A running estimate of one repeated timing."""

import math

# No clock resolves less, and no task takes four months: anything outside is a broken timer.
SHORTEST_SECONDS = 1e-10
LONGEST_SECONDS = 1e7

# Two spikes in a row are common on a busy machine. Three are a change.
OUTLIERS_FOR_A_CHANGE = 3

# A timing is an outlier beyond this many mean deviations, and never within a factor of 1.5 of the estimate.
_OUTLIER_DEVIATIONS = 4.0
_LEAST_TOLERANCE = math.log(1.5)
# Steady timings are averaged over about four runs, to follow drift; scattered ones over up to fifty.
_STEADY_WEIGHT = 0.25
_SCATTERED_WEIGHT = 0.02
_DEVIATION_WEIGHT = 0.1


def is_plausible(seconds: float) -> bool:
    """False for zero, negative, non-finite and absurd timings."""
    return SHORTEST_SECONDS <= seconds <= LONGEST_SECONDS


class Series:
    """A moving mean that skips outliers, and jumps when they persist.

    The first timing may include compiling and cold caches, so it only stands in until the second.
    """

    __slots__ = ("_deviation", "_outliers", "_tolerance", "doubt", "plain_mean_seconds", "runs", "seconds")

    def __init__(self, seconds: float, *, runs: int = 1, doubt: float = 1.0) -> None:
        self.seconds = seconds
        self.plain_mean_seconds = seconds  # With the outliers, and without jumps.
        self.runs = runs
        self.doubt = doubt  # The least fraction of `seconds` that the second timing may turn out to be.
        self._deviation = 0.0  # Mean absolute logarithm of timing over estimate.
        self._tolerance = _LEAST_TOLERANCE
        self._outliers: tuple[float, ...] = ()

    @property
    def is_settled(self) -> bool:
        return self.runs > 1

    def is_outlier(self, seconds: float) -> bool:
        return abs(math.log(seconds / self.seconds)) > self._tolerance

    def add(self, seconds: float) -> bool:
        """Take in a timing, and say whether the estimate jumped."""
        self.plain_mean_seconds += max(1 / self.runs, _SCATTERED_WEIGHT) * (seconds - self.plain_mean_seconds)
        self.runs += 1
        miss, tolerance = abs(math.log(seconds / self.seconds)), self._tolerance
        # Spikes only ever add time, so a lone trusted timing gives way to a faster one.
        if self.runs == 2 or (self.runs == 3 and miss > tolerance and seconds < self.seconds):
            self.jump_to(seconds)
            return miss > tolerance

        self._deviation += _DEVIATION_WEIGHT * (min(miss, 2 * tolerance) - self._deviation)
        self._tolerance = max(_OUTLIER_DEVIATIONS * self._deviation, _LEAST_TOLERANCE)
        if miss <= tolerance:
            weight = max(_STEADY_WEIGHT * _LEAST_TOLERANCE / tolerance, _SCATTERED_WEIGHT, 1 / self.runs)
            self.seconds += weight * (seconds - self.seconds)
            self._outliers = ()
            return False

        if self._outliers and (self._outliers[0] > self.seconds) != (seconds > self.seconds):
            self._outliers = ()
        self._outliers += (seconds,)
        if len(self._outliers) < OUTLIERS_FOR_A_CHANGE:
            return False
        self.jump_to(sorted(self._outliers)[OUTLIERS_FOR_A_CHANGE // 2])
        return True

    def jump_to(self, seconds: float) -> None:
        self.seconds = seconds
        self.doubt = 1.0
        self._outliers = ()
