"""How fast one device runs one task."""

import math
import statistics
from collections.abc import Hashable
from operator import truediv

from dselect.timing.case import Case
from dselect.timing.curve import Anchor, Curve, cell_of
from dselect.timing.forecast import Basis
from dselect.timing.series import OUTLIERS_FOR_A_CHANGE, Series

# A key's first timing on a device may include a build, so it counts for at most this many predictions.
_FIRST_TIMING_LIMIT = 4.0
_SUSPICIOUS_FIRST_TIMING = 1.5
_MOST_VARIANTS = 16
_LEVEL_WEIGHT = 0.1
_PACE_LIMIT = 1e6


class Profile:
    """Every time is kept divided by `pace`, so that one number follows a device that slows or recovers."""

    def __init__(self) -> None:
        self.pace = 1.0
        self.curve = Curve()
        self._variants: dict[Hashable, Curve] = {}  # The same, for the cases of one variant alone.
        self.typical: Series | None = None  # For a call of which nothing else is known.
        self.level: float | None = None  # Seconds per unit of a learned size.
        self.transfers = Curve()
        self.has_latency = False  # Whether moving no bytes takes time too.

        self.tries = 0
        self.timings = 0
        self.in_flight = 0
        self.untimed_streak = 0  # Runs in a row that failed, or gave no usable timing.
        self.last_run_failed = False
        self.is_on_trial = False

        self._first_run: tuple[Case, float] | None = None
        self._surprises: list[tuple[Series, float, float, float]] = []

    @property
    def is_timed(self) -> bool:
        return self.typical is not None

    @property
    def has_run(self) -> bool:
        return self._first_run is not None

    def predict(self, case: Case, doubt: float = 1.0) -> tuple[Basis, float, float]:
        """The run time to plan with, and the least that it might be, given the `doubt` in the fit."""
        pace = self.pace
        if series := case.series.get(self):
            seconds = series.seconds * pace
            return Basis.SAME_CALLS, seconds, seconds * series.doubt
        if self.typical is None:
            return self._guess_from_first_run(case)
        if case.work is not None:
            is_near = False
            if curve := self._variants.get(case.variant):
                seconds, least, is_near = curve.predict(case.work, case.cell)
            if not is_near:
                seconds, least, is_near = self.curve.predict(case.work, case.cell)
            basis = Basis.SIMILAR_CALLS if is_near else Basis.DISTANT_CALLS
            return basis, seconds * pace, min(least, seconds * doubt) * pace
        if case.size is None:
            return Basis.SIMILAR_CALLS, self.typical.seconds * pace, 0.0
        if self.level is None:
            return Basis.DISTANT_CALLS, self.typical.seconds * pace, 0.0
        return Basis.SIMILAR_CALLS, case.size * self.level * pace, 0.0

    def record(self, case: Case, seconds: float) -> bool:
        """Take in a run time, and say whether earlier predictions are now far off."""
        self.timings += 1
        if self._first_run is None:
            self._first_run = case, seconds
            return True

        timing = seconds / self.pace
        series = case.series.get(self)
        if series is None:
            return self._record_new_case(case, seconds)

        ratio = timing / series.seconds
        # A second timing that is faster than the first says nothing about the device.
        is_evidence = series.is_settled or ratio > 1
        if is_evidence and self._weigh(series, seconds, ratio, series.is_outlier(timing), weight=1.0):
            return True
        has_jumped = series.add(timing)
        # A hot, steady case has nothing more to teach the others, and this is the path of every call.
        if has_jumped or series.runs <= 4 or series.runs % 8 == 0:
            self._generalise(case, series, runs=2)
        return has_jumped

    def restore(self, case: Case, seconds: float, runs: int) -> None:
        """Take in a stored timing, from before any change of pace."""
        series = case.series[self] = Series(seconds, runs=max(runs, 1))
        if case.work is None:
            self._generalise(case, series, runs=runs)

    def set_the_scale(self, case: Case) -> None:
        """Make this the device in whose seconds the sizes of cases without `work` are learned."""
        self.level = 1.0
        case.size, case.sized_by = case.series[self].seconds, self

    def predict_transfer(self, nbytes: int) -> float:
        if not nbytes and not self.has_latency:
            return 0.0
        work = (nbytes + 1.0,)
        seconds, least, is_near = self.transfers.predict(work, cell_of(work))
        return seconds if is_near else least

    def transfer_anchor(self, nbytes: int) -> Anchor | None:
        return self.transfers.anchor_in(cell_of((nbytes + 1.0,)))

    def record_transfer(self, nbytes: int, seconds: float, *, runs: int = 1) -> None:
        work = (nbytes + 1.0,)
        self.has_latency |= not nbytes
        self.transfers.add(work, cell_of(work), seconds, runs=runs)

    def _guess_from_first_run(self, case: Case) -> tuple[Basis, float, float]:
        if self._first_run is None:
            return Basis.NOTHING, math.inf, 0.0
        first, seconds = self._first_run
        if case.work and first.work:
            seconds *= max(map(truediv, case.work, first.work))
        return Basis.FIRST_RUN, seconds, 0.0

    def _record_new_case(self, case: Case, seconds: float) -> bool:
        basis, expected, least = self.predict(case)
        if seconds > _SUSPICIOUS_FIRST_TIMING * expected:
            least = min(least, expected / _SUSPICIOUS_FIRST_TIMING)
        has_run_before = self._first_run is not None and self._first_run[0] is case
        is_near = basis is Basis.SIMILAR_CALLS and case.work is not None
        believed = min(seconds, expected * _FIRST_TIMING_LIMIT) if is_near else seconds
        doubt = 1.0 if has_run_before else min(least / believed, 1.0)
        series = case.series[self] = Series(believed / self.pace, runs=1 + has_run_before, doubt=doubt)

        if self.typical is None:
            self.typical = Series(series.seconds, runs=2)
        elif case.size is None:
            self.typical.add(series.seconds)
        ratio = seconds / expected
        # Calls differ and first timings run long, so these count for half.
        if is_near and self._weigh(series, seconds, ratio, not 0.6 < ratio < 1.6, weight=0.5):
            return True
        self._generalise(case, series, runs=series.runs, timing=seconds / self.pace)
        return basis is not Basis.SIMILAR_CALLS

    def _generalise(self, case: Case, series: Series, *, runs: int, timing: float | None = None) -> None:
        """Let one case's time inform the cases that this device has not run."""
        if case.work is not None:
            if case.variant and case.variant not in self._variants and len(self._variants) < _MOST_VARIANTS:
                self._variants[case.variant] = Curve()
            for curve in (self.curve, self._variants.get(case.variant)):
                if curve is not None:
                    # An anchor resists outliers by itself, once there is one.
                    seconds = timing if timing and curve.anchor_in(case.cell) else series.seconds
                    curve.add(case.work, case.cell, seconds, runs=runs, doubt=series.doubt)
            return
        if case.size is not None and case.sized_by is not self:
            level = series.seconds / case.size
            self.level = level if self.level is None else self.level * (level / self.level) ** _LEVEL_WEIGHT
        if self.level is not None:
            case.size, case.sized_by = series.seconds / self.level, self

    def _weigh(self, series: Series, seconds: float, ratio: float, is_surprise: bool, weight: float) -> bool:
        """Change pace, and say so, if different cases have been off the same way several times in a row."""
        surprises = self._surprises
        if surprises and not (is_surprise and (ratio > 1) == (surprises[0][2] > 1)):
            surprises.clear()
        if not is_surprise:
            return False
        surprises.append((series, seconds, ratio, weight))
        if sum(each[3] for each in surprises) < OUTLIERS_FOR_A_CHANGE:
            return False
        if all(each[0] is series for each in surprises):
            surprises.clear()
            return False
        pace = self.pace * statistics.median(each[2] for each in surprises)
        self.pace = min(max(pace, 1 / _PACE_LIMIT), _PACE_LIMIT)
        for witness, timing, _, _ in surprises:
            witness.jump_to(timing / self.pace)
        surprises.clear()
        return True
