"""What each resource is best kept for, going by the calls that have been submitted lately."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from dselect.core.selection import Candidate
from dselect.policies.planning.prices import HEAVIEST_KINDS, log_prices
from dselect.timing.case import Case
from dselect.timing.decision import Decision
from dselect.timing.family import Family

RECENT_CALLS = 512
CALLS_PER_PRICING = 64
FIRST_PRICING_CALLS = 16

_Kind = tuple[Family, Case, tuple[Candidate, ...]]


class Affinity:
    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self.log_prices: list[float] | None = None
        self._candidates = candidates
        self._recent: deque[tuple[_Kind, float]] = deque(maxlen=RECENT_CALLS)
        self._calls_to_pricing = FIRST_PRICING_CALLS

    def count(self, decision: Decision, eligible: tuple[Candidate, ...], seconds: float) -> None:
        self._recent.append(((decision.family, decision.case, eligible), seconds))
        self._calls_to_pricing -= 1
        if self._calls_to_pricing <= 0:
            self._calls_to_pricing = min(len(self._recent), CALLS_PER_PRICING)
            self._reprice()

    def hurry(self) -> None:
        """A resource has changed speed, so the prices are out of date."""
        self._calls_to_pricing = min(self._calls_to_pricing, FIRST_PRICING_CALLS)

    def _reprice(self) -> None:
        counts: Counter[_Kind] = Counter()
        totals: defaultdict[_Kind, float] = defaultdict(float)
        for kind, seconds in self._recent:
            counts[kind] += 1
            totals[kind] += seconds
        heaviest = sorted(totals, key=totals.__getitem__, reverse=True)[:HEAVIEST_KINDS]

        # One column per processor, since siblings count as one queue.
        times = [[math.inf] * len(self._candidates) for _ in heaviest]
        workers = [1] * len(self._candidates)
        for row, kind in zip(times, heaviest, strict=True):
            family, case, eligible = kind
            for each in eligible:
                for profile in family.profiles[each.index].values():
                    row[each.silicon] = min(row[each.silicon], profile.expected_seconds(case) * counts[kind])
                workers[each.silicon] = each.concurrency
        prices = log_prices(times, workers)
        self.log_prices = [prices[each.silicon] for each in self._candidates]
