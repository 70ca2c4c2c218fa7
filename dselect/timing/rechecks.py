"""When a profile that is not being used deserves a second look."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

# In the long run, second looks cost this share of the time that the work itself takes.
RECHECK_BUDGET = 0.02
# Fresh bad news may be a passing spike, so it is checked after this many calls, then at growing gaps.
FIRST_RECHECK_CALLS = 32
RECHECK_GROWTH = 1.6
# However many resources there are, at most one call in this many is a second look.
RECHECK_SPACING_CALLS = 16

# A look that wastes more calls' time than this waits longer than FIRST_RECHECK_CALLS even the first time.
_CHEAP_REGRET = 10.0
_SEARCH_SPACING_CALLS = 8
_MOST_RECHECKS = 50


@dataclass(slots=True)
class _Visit:
    call: int = 0
    rechecks: int = 0
    trusted_until: int | None = None  # The call up to which its stored timing stands, if it has not run.


class Rechecks:
    """Counts calls rather than seconds, so that its cost is a share of the work and it needs no clock."""

    __slots__ = ("_visits", "calls", "next_recheck", "owed", "sampled_at")

    def __init__(self) -> None:
        self.calls = 0
        self.next_recheck = FIRST_RECHECK_CALLS
        self.owed: frozenset[Hashable] = frozenset()  # To look at next, whatever the schedule says.
        self.sampled_at: float | None = None  # For `resample_seconds`.
        self._visits: defaultdict[Hashable, _Visit] = defaultdict(_Visit)

    def count_call(self, profile: Hashable) -> None:
        self.calls += 1
        visit = self._visits[profile]
        visit.call, visit.trusted_until = self.calls, None
        if profile in self.owed:
            self.owed -= {profile}

    def trust(self, profile: Hashable, calls: int) -> None:
        """Look at `profile` after this many calls, and no sooner."""
        self._visits[profile].trusted_until = until = self.calls + calls
        self.next_recheck = min(self.next_recheck, until)

    def trusted_calls(self, profile: Hashable) -> int | None:
        """What is left of that. None if it has run since, or was never trusted."""
        until = self._visits.get(profile, _NEVER).trusted_until
        return None if until is None else max(until - self.calls, 0)

    def is_due(self, profile: Hashable, regret: float, rivals: int) -> bool:
        """`regret` is the time that the look is expected to waste, in calls."""
        visit = self._visits.get(profile, _NEVER)
        if visit.trusted_until is not None:
            return self.calls >= visit.trusted_until
        absence = self.calls - visit.call
        if absence < FIRST_RECHECK_CALLS:
            return False
        while_fresh = (
            FIRST_RECHECK_CALLS * math.sqrt(max(regret / _CHEAP_REGRET, 1)) * RECHECK_GROWTH**visit.rechecks
        )
        return absence >= min(while_fresh, regret * rivals / RECHECK_BUDGET)

    def count_recheck(self, profile: Hashable) -> None:
        visit = self._visits[profile]
        visit.rechecks = min(visit.rechecks + 1, _MOST_RECHECKS)
        self.next_recheck = self.calls + RECHECK_SPACING_CALLS

    def postpone(self) -> None:
        """No look is due, so spare the next few calls the search for one."""
        self.next_recheck = self.calls + _SEARCH_SPACING_CALLS

    def note_change(self, profile: Hashable) -> None:
        self._visits[profile].rechecks = 0


_NEVER = _Visit()
