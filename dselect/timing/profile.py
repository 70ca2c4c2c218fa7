"""How fast one resource runs one variant of one task."""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import truediv

from dselect.core.selection import Candidate
from dselect.timing.case import Case
from dselect.timing.curve import REACH, Curve
from dselect.timing.failures import Failures
from dselect.timing.series import Series
from dselect.timing.speed_factor import SpeedFactor, Surprise
from dselect.timing.transfers import TransferCurve

# One run to disregard and one to time.
CALIBRATION_RUNS = 2
# After this many runs in a row without a usable timing, a profile only gets second looks.
MOST_UNTIMED_RUNS = 3

# A key's first timing on a device may include a build, so it counts for at most this many predictions.
_FIRST_TIMING_LIMIT = 4.0
# One that is further than this from its prediction is worth a second.
_SUSPICIOUS_FIRST_TIMING = 1.5
_MOST_SWITCH_SETTINGS = 16
_LEVEL_WEIGHT = 0.1
# A steady case passes its time on to the curves this often, since that is the path of every call.
_RUNS_PER_GENERALISATION = 8


class Basis(enum.Enum):
    """What a prediction rests on, in the words of `explain()`."""

    FAILURES = "calls like this keep failing there"
    NOTHING = "not timed yet"
    FIRST_RUN = "a guess from its first run"
    DISTANT_CALLS = "a guess from very different calls"
    TWIN = "from a resource of the same model"
    SIMILAR_CALLS = "from similar calls"
    SAME_CALLS = "measured"


# Looking up an enum member is slow enough to show in an empty task's round trip.
_SAME_CALLS, _SIMILAR_CALLS = Basis.SAME_CALLS, Basis.SIMILAR_CALLS


@dataclass(slots=True, eq=False)
class Twins:
    """The profiles of one variant on the resources of one identity."""

    sample_size: int  # How many of them calibration goes round.
    tried: int = 0
    timed: list[Profile] = field(default_factory=list)


class Profile:
    """Every run time is kept divided by the speed factor."""

    def __init__(self, candidate: Candidate, variant: str | None, twins: Twins) -> None:
        self.candidate = candidate
        self.variant = variant
        self.twins = twins
        self.speed_factor = SpeedFactor()
        self.curve = Curve()
        self._by_switches: dict[Hashable, Curve] = {}  # The same, for the cases of one setting alone.
        self.typical: Series | None = None  # For a call of which nothing else is known.
        self.level: float | None = None  # Seconds per unit of a learned size.
        self.transfers: TransferCurve | None = None  # Those that the back end makes and reports itself.
        self.failures = Failures()

        self.tries = 0
        self.timings = 0
        self.in_flight = 0
        self.untimed_streak = 0
        self.is_on_trial = False
        self.has_slowed = False
        self.has_recovered = False  # Its first runs were far quicker than the store said.

        self._first_run: tuple[Case, float] | None = None

    @property
    def is_timed(self) -> bool:
        return self.typical is not None

    @property
    def has_run(self) -> bool:
        return self._first_run is not None

    @property
    def needs_calibration(self) -> bool:
        """For one that lacks a timing: whether neither its runs so far nor its twins' will bring one."""
        twins = self.twins
        if not self.tries and twins.tried >= twins.sample_size:
            return False
        return self.in_flight + self.has_run < CALIBRATION_RUNS and self.untimed_streak < MOST_UNTIMED_RUNS

    def predict(self, case: Case, usual_size: float | None = None) -> tuple[Basis, float, float]:
        """The run time to plan with, and the least that it might be.

        A case without `work` that has never run is taken to be of the `usual_size`.
        """
        factor = self.speed_factor.value
        if series := case.series.get(self):
            seconds = series.seconds * factor
            return _SAME_CALLS, seconds, seconds * series.doubt
        if self.typical is None:
            return self._guess_from_first_run(case)
        if case.work is not None:
            is_near = False
            if curve := self._by_switches.get(case.switches):
                seconds, least, is_near = curve.predict(case.work, case.cell)
            if not is_near:
                seconds, least, is_near = self.curve.predict(case.work, case.cell)
            basis = _SIMILAR_CALLS if is_near else Basis.DISTANT_CALLS
            return basis, seconds * factor, min(least, seconds) * factor
        size = case.size or usual_size
        if size is None:
            seconds = self.typical.seconds
        elif self.level is None:  # A few calls of unknown sizes are no reason to think it faster than others.
            seconds = max(self.typical.seconds, size)
        else:
            seconds = size * self.level
        return _SIMILAR_CALLS, seconds * factor, 0.0

    def expected_seconds(self, case: Case) -> float:
        """Its own prediction, or else a twin's."""
        timed = self.twins.timed
        return (timed[0] if timed and self.typical is None else self).predict(case)[1]

    def record(self, case: Case, seconds: float, planned_seconds: float) -> bool:
        """Take in a run time, and say whether earlier predictions are now far off."""
        self.timings += 1
        if self._first_run is None:
            self._first_run = case, seconds
            if not self._settles_a_doubt(case, seconds):
                return True

        timing = seconds / self.speed_factor.value
        series = case.series.get(self)
        if series is None:
            return self._record_new_case(case, seconds, planned_seconds)

        if not series.is_outlier(timing):
            self.speed_factor.confirm(seconds)
        # A second timing that is faster than the first says nothing about the device.
        elif series.is_settled or timing > series.seconds:
            surprise = Surprise(series, series.seconds, timing / series.seconds, weight=1.0)
            if self.speed_factor.weigh(surprise):
                return True
        has_jumped = series.add(timing)
        if (
            has_jumped
            or series.runs < _RUNS_PER_GENERALISATION
            or series.runs % _RUNS_PER_GENERALISATION == 0
        ):
            self._generalise(case, series, runs=2)
        return has_jumped

    def restore(self, case: Case, series: Series) -> None:
        """Take in a stored timing, from before any change of speed."""
        case.series[self] = series
        if case.work is None:
            self._generalise(case, series, runs=series.runs)

    def set_the_scale(self, case: Case) -> None:
        """Make this the device in whose seconds the sizes of cases without `work` are learned."""
        self.level = 1.0
        case.size, case.sized_by = case.series[self].seconds, self

    def record_transfer(self, nbytes: float, seconds: float, *, runs: int = 1) -> None:
        self.transfers = self.transfers or TransferCurve()
        self.transfers.record(nbytes, seconds, runs=runs)

    def set_typical(self, series: Series) -> None:
        if self.typical is None:
            self.twins.timed.append(self)
        self.typical = series

    def has_run_near(self, case: Case) -> bool:
        """Whether it has run a call of about this size, as far as `work` tells."""
        if self.typical is not None:
            return self.predict(case)[0] is not Basis.DISTANT_CALLS
        if self._first_run is None:
            return False
        first = self._first_run[0].work
        return all(1 / REACH <= ratio <= REACH for ratio in map(truediv, case.work or (), first or ()))

    def first_run_seconds(self, case: Case) -> float | None:
        """The time that was disregarded, if it was this case's."""
        return self._first_run[1] if self._first_run is not None and self._first_run[0] is case else None

    def has_succeeded(self, case: Case) -> bool:
        return self in case.series or self.first_run_seconds(case) is not None

    def _settles_a_doubt(self, case: Case, first_seconds: float) -> bool:
        """A build only adds time, so a first run that is no slower than a doubted timing may replace it."""
        basis, expected, least = self.predict(case)
        is_comparable = basis is _SAME_CALLS or (basis is _SIMILAR_CALLS and case.work is not None)
        return is_comparable and not least and first_seconds < _SUSPICIOUS_FIRST_TIMING * expected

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
        series = case.series[self] = Series(
            believed / self.speed_factor.value, runs=1 + has_run_before, doubt=doubt
        )

        if self.typical is None:
            self.set_typical(Series(series.seconds, runs=2))
        elif case.size is None:
            self.typical.add(series.seconds)
        if is_near and _agree(seconds, expected):
            self.speed_factor.confirm(seconds)
        # Calls differ and first timings run long, so these count for half.
        elif is_near and self.speed_factor.weigh(
            Surprise(series, expected / self.speed_factor.value, seconds / expected, weight=0.5)
        ):
            return True
        self._generalise(case, series, runs=series.runs, timing=seconds / self.speed_factor.value)
        return basis is not _SIMILAR_CALLS

    def _generalise(self, case: Case, series: Series, *, runs: int, timing: float | None = None) -> None:
        """Let one case's time inform the cases that this device has not run."""
        if case.work is not None:
            is_new = case.switches and case.switches not in self._by_switches
            if is_new and len(self._by_switches) < _MOST_SWITCH_SETTINGS:
                self._by_switches[case.switches] = Curve()
            for curve in (self.curve, self._by_switches.get(case.switches)):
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
