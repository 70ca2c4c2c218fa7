"""Run time as a function of work, for sizes that a device has not run."""

import math
from dataclasses import dataclass
from operator import truediv

from dselect.timing.fit import Amounts, Line, fit_line
from dselect.timing.series import Series

Cell = tuple[int, ...]

# One per doubling of each amount. The 149 DeepBench shapes, over five orders of magnitude, take about 40.
MAX_ANCHORS = 96

# Within this factor of a measured size, the fit is good enough to queue work on.
REACH = 4.0
# A term that makes up less of a measured time than this could be noise, and is not extrapolated.
_MEANINGFUL_SHARE = 0.3
# For users whose `work` is a side's length, where time goes with the area or the volume.
_CLEARLY_SUPERLINEAR = 1.25
_STEEPEST_EXPONENT = 3.0
_NEIGHBOURS = 3
_TIMINGS_PER_REFIT = 32


def cell_of(work: Amounts) -> Cell:
    return tuple([math.frexp(amount)[1] for amount in work])


@dataclass(frozen=True, slots=True)
class Anchor:
    """The timings of all sizes in one cell, scaled to the first of them."""

    work: Amounts
    position: tuple[float, ...]
    series: Series


@dataclass(frozen=True, slots=True)
class _Neighbourhood:
    """How to get from the fitted line to a prediction, in one cell."""

    correction: float
    nearest: Anchor
    is_within_reach: bool
    exponent: float  # Time grows as this power of work, among the nearest anchors.


class Curve:
    """A line through a few anchors, bent towards the nearest ones, since real devices are not linear."""

    __slots__ = ("_anchors", "_line", "_neighbourhoods", "_timings_since_fit")

    def __init__(self) -> None:
        self._anchors: dict[Cell, Anchor] = {}
        self._line: Line | None = None
        self._neighbourhoods: dict[Cell, _Neighbourhood] = {}
        self._timings_since_fit = 0

    def __bool__(self) -> bool:
        return bool(self._anchors)

    def anchor_in(self, cell: Cell) -> Anchor | None:
        return self._anchors.get(cell)

    def set_anchor(self, work: Amounts, series: Series) -> None:
        cell = cell_of(work)
        if cell not in self._anchors and len(self._anchors) >= MAX_ANCHORS:
            del self._anchors[min(self._anchors, key=lambda each: self._anchors[each].series.runs)]
        self._anchors[cell] = Anchor(work, _position(work), series)
        self._line = None

    def add(self, work: Amounts, cell: Cell, seconds: float, *, runs: int = 1, doubt: float = 1.0) -> None:
        anchor = self._anchors.get(cell)
        if anchor is None:
            self.set_anchor(work, Series(seconds, runs=runs, doubt=doubt))
            return
        if work != anchor.work:
            seconds *= self._scale(work, anchor.work)
        self._timings_since_fit += 1
        if anchor.series.add(seconds) or self._timings_since_fit >= _TIMINGS_PER_REFIT:
            self._line = None

    def predict(self, work: Amounts, cell: Cell) -> tuple[float, float, bool]:
        """The time to plan with, the least that it might be, and whether measured sizes are near."""
        line = self._line or self._refit()
        around = self._neighbourhoods.get(cell) or self._survey(work, cell, line)
        seconds = line(work) * around.correction
        if around.is_within_reach and (anchor := self._anchors.get(cell)):
            return seconds, seconds * anchor.series.doubt, True

        nearest = around.nearest
        measured, least = nearest.series.seconds, seconds
        if len(self._anchors) == 1 < len(work):
            # One size cannot tell which amount the time follows, so it may be the one that falls most.
            least = measured * min(map(truediv, work, nearest.work))
        if around.is_within_reach:
            return seconds, least, True

        # Far from any measurement, time lies between staying level and growing in proportion.
        growth = max(map(truediv, work, nearest.work))
        overhead_share = line.overhead_seconds / line(nearest.work)
        if growth <= 1:
            least = least if overhead_share >= _MEANINGFUL_SHARE else min(least, measured * growth)
            return seconds, least, False
        if len(self._anchors) == 1:
            return measured * growth, min(least, measured), False
        if around.exponent > _CLEARLY_SUPERLINEAR:
            return measured * growth**around.exponent, seconds, False
        if len(work) == 1 and 1 - overhead_share >= _MEANINGFUL_SHARE:
            return seconds, seconds, False
        # Small sizes cannot tell which amount of work will dominate: plan for the one that grows most, and
        # allow that it may be the one that grows least.
        return measured * growth, min(seconds, measured * min(map(truediv, work, nearest.work))), False

    def _scale(self, source: Amounts, target: Amounts) -> float:
        """How much longer `target` takes than `source`, which is in the same cell."""
        line = self._line or self._refit()
        return line(target) / line(source)

    def _refit(self) -> Line:
        self._line = fit_line([(each.work, each.series.seconds) for each in self._anchors.values()])
        self._neighbourhoods.clear()
        self._timings_since_fit = 0
        return self._line

    def _survey(self, work: Amounts, cell: Cell, line: Line) -> _Neighbourhood:
        position = _position(work)
        anchors = sorted(self._anchors.values(), key=lambda each: math.dist(each.position, position))
        total = weights = 0.0
        for anchor in anchors[:_NEIGHBOURS]:
            weight = 1 / (0.1 + math.dist(anchor.position, position) ** 2)
            total += weight * math.log(anchor.series.seconds / line(anchor.work))
            weights += weight

        # The largest and smallest ratio of this work to each anchor's.
        ratios = [sorted(map(truediv, work, anchor.work)) or [1.0] for anchor in anchors]
        is_within_reach = any(each[-1] <= REACH for each in ratios) and any(
            each[0] >= 1 / REACH for each in ratios
        )
        if len(self._neighbourhoods) >= 4 * MAX_ANCHORS:
            self._neighbourhoods.clear()
        around = _Neighbourhood(math.exp(total / weights), anchors[0], is_within_reach, _exponent(anchors))
        self._neighbourhoods[cell] = around
        return around


def _exponent(anchors: list[Anchor]) -> float:
    """The slope, in logarithms, from the first anchor to the next one that is far enough to tell."""
    first = anchors[0]
    for other in anchors[1:] if len(first.work) == 1 else ():
        if abs(doublings := first.position[0] - other.position[0]) >= 1:
            return min(math.log2(first.series.seconds / other.series.seconds) / doublings, _STEEPEST_EXPONENT)
    return 1.0


def _position(work: Amounts) -> tuple[float, ...]:
    return tuple(map(math.log2, work))
