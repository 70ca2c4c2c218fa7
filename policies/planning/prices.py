"""What a second on each resource is worth, when all of them have enough to do.

The prices are such that sending every call to where it costs least would keep all equally busy. They are the
dual values of the linear program that bounds the makespan.
"""

import numpy as np
from numpy.typing import NDArray

# Prices come from this many kinds of call: those that take most of the time.
HEAVIEST_KINDS = 48

# Each round splits a call among the resources whose costs are within about this fraction of each other.
_SOFTNESS = np.geomspace(0.3, 0.05, 12)


def log_prices(seconds: list[list[float]], workers: list[int]) -> list[float]:
    """For a second of one worker in each column. A row is the total time of one kind of call on each."""
    prices: list[float] = (_balance(np.array(seconds) / workers) - np.log(workers)).tolist()
    return prices


def _balance(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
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
