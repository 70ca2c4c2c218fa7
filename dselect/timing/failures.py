"""Which of a task's calls keep failing on one resource, though the resource itself works."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from dselect.timing.case import Case

# Failures in a row that turn calls away. It takes more of them where the task often fails elsewhere too,
LEAST_STREAK, MOST_STREAK = 3, 12
# so that bad luck does it no more often than this.
_CHANCE = 0.002
_MOST_STREAKS = 1024
_ANY_SIZE = "any size"


@dataclass(slots=True)
class _Streak:
    failures: int = 0
    regressions: int = 0  # Those of calls that used to succeed.


class Failures:
    """Runs of failures: of one key, of different keys of one size, and of different sizes."""

    __slots__ = ("among_successes", "streaks", "successes_at_fault")

    def __init__(self) -> None:
        self.streaks: dict[Hashable, _Streak] = {}
        self.among_successes = 0  # Failures since the first success there.
        self.successes_at_fault = 0  # The resource's, with any task, as of the latest device fault here.

    def record_failure(self, case: Case, used_to_succeed: bool) -> None:
        for scope in case, case.cell, _ANY_SIZE:
            streak = self.streaks.setdefault(scope, _Streak())
            streak.failures += 1
            streak.regressions += used_to_succeed
            if streak.failures > 1:  # A repeat says nothing of other calls.
                break
        while len(self.streaks) > _MOST_STREAKS:
            del self.streaks[next(iter(self.streaks))]

    def record_success(self, case: Case) -> None:
        for scope in case, case.cell, _ANY_SIZE:
            self.streaks.pop(scope, None)

    def rule_out(self, case: Case, limit: int, *, key_succeeded: bool, size_succeeded: bool) -> bool:
        """What has succeeded before is only ruled out by other calls' failures if they too had succeeded."""
        scopes = (case, False), (case.cell, key_succeeded), (_ANY_SIZE, key_succeeded or size_succeeded)
        return any(
            (streak.regressions if has_succeeded else streak.failures) >= limit
            for scope, has_succeeded in scopes
            if (streak := self.streaks.get(scope))
        )


def telling_streak(failures_elsewhere: int, runs_elsewhere: int) -> int:
    """How many failures in a row are more than chance."""
    if not failures_elsewhere:
        return LEAST_STREAK
    share = failures_elsewhere / (runs_elsewhere + 1)
    return min(max(math.ceil(math.log(_CHANCE) / math.log(share)), LEAST_STREAK), MOST_STREAK)
