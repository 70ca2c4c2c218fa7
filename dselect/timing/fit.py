"""Fits `seconds = overhead + rates . work`, with nothing negative."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul

Amounts = tuple[float, ...]

# Keeps the equations solvable when amounts of work move together, as flops and bytes often do.
_RIDGE = 1e-9


@dataclass(frozen=True, slots=True)
class Line:
    overhead_seconds: float
    rates: tuple[float, ...]

    def __call__(self, work: Amounts) -> float:
        seconds: float = self.overhead_seconds + sum(map(mul, self.rates, work))
        return seconds


def fit_line(points: Sequence[tuple[Amounts, float]]) -> Line:
    """The line of least squared relative error through positive amounts of work and their times."""
    if len(points) == 1:
        work, seconds = points[0]
        return Line(0.0 if work else seconds, tuple(seconds / len(work) / amount for amount in work))

    columns = [[1 / seconds for _, seconds in points]]
    columns += ([work[axis] / seconds for work, seconds in points] for axis in range(len(points[0][0])))
    scales = [max(column) for column in columns]
    columns = [[value / scale for value in column] for column, scale in zip(columns, scales, strict=True)]

    # There are three or four terms, so it is enough to drop the most negative one and solve again.
    terms = list(range(len(columns)))
    while True:
        weights = dict(zip(terms, _least_squares([columns[term] for term in terms]), strict=True))
        worst = min(terms, key=weights.__getitem__)
        if weights[worst] >= 0:
            overhead, *rates = (weights.get(term, 0.0) / scale for term, scale in enumerate(scales))
            return Line(overhead, tuple(rates))
        terms.remove(worst)


def _least_squares(columns: list[list[float]]) -> list[float]:
    """The weights that bring a sum of columns closest to all ones.

    Plain Python, because this runs under the policy's lock and LAPACK would wake BLAS's threads.
    """
    rows = [[sum(map(mul, a, b)) for b in columns] + [sum(a)] for a in columns]
    for index, row in enumerate(rows):
        row[index] *= 1 + _RIDGE
    for index in range(len(rows)):
        pivot = [value / rows[index][index] for value in rows[index]]
        rows = [[value - row[index] * step for value, step in zip(row, pivot, strict=True)] for row in rows]
        rows[index] = pivot
    return [row[-1] for row in rows]
