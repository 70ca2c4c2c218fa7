"""How fast one device runs one task."""

from __future__ import annotations

import math
from collections.abc import Hashable
from operator import truediv

from dselect.timing.case import Case
from dselect.timing.curve import Curve, cell_of
from dselect.timing.fit import Work
from dselect.timing.forecast import Basis
from dselect.timing.link import Link
from dselect.timing.series import Series
from dselect.timing.speed_factor import Pace, Surprise

# One run to disregard and one to time.
CALIBRATION_RUNS = 2
# After this many runs in a row without a timing, a device is only looked at on the rota's schedule.
MOST_UNTIMED_RUNS = 3

# A key's first timing on a device may include a build, so it counts for at most this many predictions.
_FIRST_TIMING_LIMIT = 4.0
# One that is further than this from its prediction is worth a second.
_SUSPICIOUS_FIRST_TIMING = 1.5
# How far the ratio of two devices' times wanders from size to size, when neither is catching up.
_ALIKE = 2.0
_MUCH_SHORTER = 4.0
_MOST_VARIANTS = 16
_LEVEL_WEIGHT = 0.1
# A steady case passes its time on to the curves this often, since that is the path of every call.
_RUNS_PER_GENERALISATION = 8
# Looking up an enum member is slow enough to show in an empty task's round trip.
_SAME_CALLS, _SIMILAR_CALLS = Basis.SAME_CALLS, Basis.SIMILAR_CALLS


class Profile:
    """One task on one device. Every run time is kept divided by the pace's factor."""

    def __init__(self) -> None:
        self.pace = Pace()
        self.curve = Curve()
        self._variants: dict[Hashable, Curve] = {}  # The same, for the cases of one variant alone.
        self.typical: Series | None = None  # For a call of which nothing else is known.
        self.level: float | None = None  # Seconds per unit of a learned size.
        self.link: Link | None = None  # Until a transfer is reported, they are taken to be free.

        self.tries = 0
        self.timings = 0
        self.in_flight = 0
        self.untimed_streak = 0  # Runs in a row that failed, or gave no usable timing.
        self.last_run_failed = False
        self.is_on_trial = False

        self._first_run: tuple[Case, float] | None = None

    @property
    def is_timed(self) -> bool:
        return self.typical is not None

    @property
    def has_run(self) -> bool:
        return self._first_run is not None

    @property
    def needs_calibration(self) -> bool:
        """Whether the device lacks a timing, and the runs that it has been given will not bring one."""
        is_short = not self.is_timed and self.in_flight + self.has_run < CALIBRATION_RUNS
        return is_short and self.untimed_streak < MOST_UNTIMED_RUNS

    def predict(
        self, case: Case, doubt: float = 1.0, usual_size: float | None = None
    ) -> tuple[Basis, float, float]:
        """The run time to plan with, and the least that it might be, given the `doubt` in the fit.

        A case without `work` that has never run is taken to be of the `usual_size`.
        """
        pace = self.pace.factor
        if series := case.series.get(self):
            seconds = series.seconds * pace
            return _SAME_CALLS, seconds, seconds * series.doubt
        if self.typical is None:
            return self._guess_from_first_run(case)
        if case.work is not None:
            is_near = False
            if curve := self._variants.get(case.variant):
                seconds, least, is_near = curve.predict(case.work, case.cell)
            if not is_near:
                seconds, least, is_near = self.curve.predict(case.work, case.cell)
            basis = _SIMILAR_CALLS if is_near else Basis.DISTANT_CALLS
            return basis, seconds * pace, min(least, seconds * doubt) * pace
        size = case.size or usual_size
        if size is None:
            seconds = self.typical.seconds
        elif self.level is None:  # A few calls of unknown sizes are no reason to think it faster than others.
            seconds = max(self.typical.seconds, size)
        else:
            seconds = size * self.level
        return _SIMILAR_CALLS, seconds * pace, 0.0

    def least_ratio_to(self, other: Profile, other_seconds: float) -> float:
        """The least that this device's time may be over `other`'s, on a call that takes `other` so long.

        It is 0 unless the two compare alike on a long run and a much shorter one. That rules out both a
        fixed overhead and a build as the reason for the difference.
        """
        points = self.curve.points()
        if len(points) == 1 and self._first_run and (work := self._first_run[0].work):
            points.append((self._first_run[1] / self.pace.factor, work))
        long = max(points)
        short = max((each for each in points if each[0] * _MUCH_SHORTER <= long[0]), default=None)
        if short is None:
            return 0.0
        theirs_long, theirs_short = other._fitted_seconds(long[1]), other._fitted_seconds(short[1])
        on_long = long[0] * self.pace.factor / theirs_long
        on_short = short[0] * self.pace.factor / theirs_short
        trend = on_long / on_short
        if not 1 / _ALIKE < trend < _ALIKE:
            return 0.0
        # If it is catching up, it may go on doing so.
        steps = max(math.log(other_seconds / theirs_long) / math.log(theirs_long / theirs_short), 0.0)
        return min(on_long, on_short) * math.pow(min(trend, 1.0), steps) / _ALIKE

    def record(self, case: Case, seconds: float, planned_seconds: float) -> bool:
        """Take in a run time, and say whether earlier predictions are now far off."""
        self.timings += 1
        if self._first_run is None:
            self._first_run = case, seconds
            return True

        timing = seconds / self.pace.factor
        series = case.series.get(self)
        if series is None:
            return self._record_new_case(case, seconds, planned_seconds)

        if not series.is_outlier(timing):
            self.pace.confirm(seconds)
        # A second timing that is faster than the first says nothing about the device.
        elif series.is_settled or timing > series.seconds:
            surprise = Surprise(series, series.seconds, timing / series.seconds, weight=1.0)
            if self.pace.weigh(surprise):
                return True
        has_jumped = series.add(timing)
        if (
            has_jumped
            or series.runs < _RUNS_PER_GENERALISATION
            or series.runs % _RUNS_PER_GENERALISATION == 0
        ):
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

    def record_transfer(self, nbytes: float, seconds: float, *, runs: int = 1) -> None:
        self.link = self.link or Link()
        self.link.record(nbytes, seconds, runs=runs)

    def _fitted_seconds(self, work: Work) -> float:
        seconds, _, _ = self.curve.predict(work, cell_of(work))
        return seconds * self.pace.factor

    def _guess_from_first_run(self, case: Case) -> tuple[Basis, float, float]:
        if self._first_run is None:
            return Basis.NOTHING, math.inf, 0.0
        first, seconds = self._first_run
        if case.work and first.work:
            seconds *= max(map(truediv, case.work, first.work))
        return Basis.FIRST_RUN, seconds, 0.0

    def _record_new_case(self, case: Case, seconds: float, planned_seconds: float) -> bool:
        basis, expected, least = self.predict(case)
        if seconds > _SUSPICIOUS_FIRST_TIMING * expected:
            least = min(least, expected / _SUSPICIOUS_FIRST_TIMING)
        has_run_before = self._first_run is not None and self._first_run[0] is case
        is_near = basis is _SIMILAR_CALLS and case.work is not None
        believed = min(seconds, expected * _FIRST_TIMING_LIMIT) if is_near else seconds
        confirms_guess = basis is Basis.DISTANT_CALLS and _agree(seconds, planned_seconds)
        doubt = 1.0 if has_run_before or confirms_guess else min(least / believed, 1.0)
        series = case.series[self] = Series(believed / self.pace.factor, runs=1 + has_run_before, doubt=doubt)

        if self.typical is None:
            self.typical = Series(series.seconds, runs=2)
        elif case.size is None:
            self.typical.add(series.seconds)
        if is_near and _agree(seconds, expected):
            self.pace.confirm(seconds)
        # Calls differ and first timings run long, so these count for half.
        elif is_near and self.pace.weigh(
            Surprise(series, expected / self.pace.factor, seconds / expected, weight=0.5)
        ):
            return True
        self._generalise(case, series, runs=series.runs, timing=seconds / self.pace.factor)
        return basis is not _SIMILAR_CALLS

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


def _agree(first_timing: float, expected: float) -> bool:
    return expected / _SUSPICIOUS_FIRST_TIMING < first_timing < expected * _SUSPICIOUS_FIRST_TIMING
