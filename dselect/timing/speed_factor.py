"""Follows a whole resource that slows down or recovers."""

from typing import NamedTuple

from dselect.timing.series import OUTLIERS_FOR_A_CHANGE, Series

# Shorter runs are mostly thread wake-ups and launch overhead, which say little about a resource's speed.
_TELLING_SECONDS = 0.0005
_LIMIT = 1e6


class Surprise(NamedTuple):
    series: Series
    expected_seconds: float
    ratio: float
    weight: float


class SpeedFactor:
    """A factor on all of a resource's times, so that a few cases speak for those that have not run since."""

    __slots__ = ("_streak", "value")

    def __init__(self) -> None:
        self.value = 1.0
        self._streak: list[Surprise] = []

    def confirm(self, seconds: float) -> None:
        """Note a run that took as long as expected."""
        if seconds >= _TELLING_SECONDS:
            self._streak.clear()

    def weigh(self, surprise: Surprise) -> bool:
        """Change, and say so, if different cases have been off the same way several times in a row."""
        if surprise.expected_seconds * self.value * max(surprise.ratio, 1.0) < _TELLING_SECONDS:
            return False
        streak = self._streak
        if streak and (surprise.ratio > 1) != (streak[0].ratio > 1):
            streak.clear()
        streak.append(surprise)
        if sum(each.weight for each in streak) < OUTLIERS_FOR_A_CHANGE:
            return False
        # One case alone may have changed by itself, which its own series follows.
        is_general = any(each.series is not surprise.series for each in streak)
        if is_general:
            ratios = sorted(each.ratio for each in streak)
            self.value = min(max(self.value * ratios[len(ratios) // 2], 1 / _LIMIT), _LIMIT)
            for each in reversed(streak):  # The factor now explains what they had begun to absorb.
                each.series.jump_to(each.expected_seconds)
        streak.clear()
        return is_general
