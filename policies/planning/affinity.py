"""What each resource is best kept for, when all of them have enough to do.

A second on each resource gets a price, such that sending every recent call to where it costs least would
keep all equally busy. These are the dual values of the linear program that bounds the makespan.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dselect.core.selection import Candidate
from dselect.timing.case import Case
from dselect.timing.decision import Decision
from dselect.timing.family import Family

# Prices come from the kinds of call that took most of the time among the recent ones.
RECENT_CALLS = 512
HEAVIEST_CASES = 48
CALLS_PER_PRICING = 64
FIRST_PRICING_CALLS = 16

# Each round splits a call among the resources whose costs are within about this fraction of each other.
_SOFTNESS = np.geomspace(0.3, 0.05, 12)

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
        heaviest = sorted(totals, key=totals.__getitem__, reverse=True)[:HEAVIEST_CASES]

        # One column per processor, since siblings count as one queue.
        times = [[math.inf] * len(self._candidates) for _ in heaviest]
        workers = np.ones(len(self._candidates))
        for row, kind in zip(times, heaviest, strict=True):
            family, case, eligible = kind
            for each in eligible:
                for profile in family.profiles[each.index].values():
                    row[each.silicon] = min(row[each.silicon], profile.expected_seconds(case) * counts[kind])
                workers[each.silicon] = each.concurrency
        prices = balancing_log_prices(np.array(times) / workers) - np.log(workers)
        self.log_prices = [float(prices[each.silicon]) for each in self._candidates]


def balancing_log_prices(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """A price for each column, such that giving each row to its cheapest column balances their loads."""
    can_run = np.isfinite(seconds)
    rows, columns = can_run.any(axis=1), can_run.any(axis=0)
    result = np.zeros(seconds.shape[1])
    if not rows.any():
        return result
    seconds, can_run = seconds[rows][:, columns], can_run[rows][:, columns]
    finite = np.where(can_run, seconds, 0.0)

    # Start from each column's speed on the rows that it can run.
    least = seconds.min(axis=1, keepdims=True)
    prices = np.log((least * can_run).sum(axis=0) / finite.sum(axis=0))
    logs = np.log(seconds)
    with np.errstate(under="ignore"):
        for softness in _SOFTNESS:
            costs = logs + prices
            shares = np.exp((costs.min(axis=1, keepdims=True) - costs) / softness)
            loads = (finite * shares / shares.sum(axis=1, keepdims=True)).sum(axis=0)
            prices += softness * np.log(np.maximum(loads / loads.mean(), 0.1))
    result[columns] = prices
    return result
