"""All that is known about one task."""

import math

from dselect.timing.case import Case
from dselect.timing.fit import Work
from dselect.timing.forecast import Forecast
from dselect.timing.profile import Profile
from dselect.timing.rechecks import Rota
from dselect.timing.sizes import MEAN_CALLS, Sizes

# Until the fit has shown how good it is, a size that a device has not run may be twice as fast as predicted.
_MOST_DOUBT = 2.0
_DOUBT_IN_MISSES = 2.5
_MISS_WEIGHT = 0.2
# Keeps squares and ratios of amounts of work within floating point.
_LEAST_WORK, _MOST_WORK = 1e-30, 1e30


class Family:
    """The calls of one task that involve the same amounts of `work`, on every device."""

    def __init__(self, axes: tuple[bool, ...] | None, devices: int) -> None:
        self.axes = axes  # Which amounts of `work` are not zero; None for a task without `work`.
        self.profiles = [Profile() for _ in range(devices)]
        self.rota = Rota()
        self.stored_as: tuple[str, str] | None = None  # The task's name and version in the store.
        self.is_calibrated = False  # Whether every device has a timing, which spares most calls a search.
        self.trusted_calls = 0  # No device gets a second look before this many calls.
        self.spent_seconds = 0.0
        self.mean_seconds = 0.0
        self.wasted_calls = 0.0  # What trials of new keys have cost, in calls on the best device.
        self.sizes = Sizes()
        self.doubt = 1 / _MOST_DOUBT  # The least fraction of a fitted time that a trial might measure.
        self._miss = math.log(_MOST_DOUBT) / _DOUBT_IN_MISSES
        self._timings = 0
        self._has_scale = False

    def profile_of(self, forecast: Forecast) -> Profile:
        return self.profiles[forecast.candidate.index]

    def tries_of(self, forecast: Forecast) -> int:
        return self.profile_of(forecast).tries

    def full_work(self, work: Work | None) -> Work:
        """`work` with its zeros put back."""
        amounts = iter(work or ())
        return tuple([next(amounts) if is_present else 0.0 for is_present in self.axes or ()])

    def relate_sizes(self, profile: Profile, case: Case) -> None:
        """Without `work`, sizes are learned in the seconds of the first device that is timed."""
        if self.axes is None and not self._has_scale and profile in case.series:
            profile.set_the_scale(case)
            self._has_scale = True

    def count_call(self, case: Case, device: int) -> None:
        self.rota.count_call(device)
        case.rota.count_call(device)
        self.sizes.count(case.size)

    def count_timing(self, seconds: float) -> None:
        self._timings = count = min(self._timings + 1, MEAN_CALLS)
        self.spent_seconds += seconds
        self.mean_seconds += (seconds - self.mean_seconds) / count

    def count_miss(self, predicted_seconds: float, seconds: float) -> None:
        """Note how well the fit foresaw a size that it had not been told about."""
        miss = min(abs(math.log(seconds / predicted_seconds)), math.log(_MOST_DOUBT))
        self._miss += _MISS_WEIGHT * (miss - self._miss)
        self.doubt = max(math.exp(-_DOUBT_IN_MISSES * self._miss), 1 / _MOST_DOUBT)


def split_work(work: float | tuple[float, ...] | None) -> tuple[tuple[bool, ...] | None, Work | None]:
    """Which amounts of work are present, and those amounts. Nonsense counts as absent."""
    if work is None:
        return None, None
    amounts = work if isinstance(work, tuple) else (work,)
    axes = tuple([bool(0 < amount < math.inf) for amount in amounts])
    present = [amount for amount, is_present in zip(amounts, axes, strict=True) if is_present]
    return axes, tuple([float(min(max(amount, _LEAST_WORK), _MOST_WORK)) for amount in present])
