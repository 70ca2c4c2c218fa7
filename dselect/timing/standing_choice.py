"""Spares a stream of very short tasks most of its decisions and bookkeeping, which would outlast the task."""

from dselect.core.selection import Candidate, Outcome, Request
from dselect.timing.decision import Decision
from dselect.timing.forecast import Forecast
from dselect.timing.model import Model
from dselect.timing.series import is_plausible

# A decision takes some tens of microseconds, which no longer matters for a task this long.
SHORT_SECONDS = 0.0002
REPEATS = 16
# By now a key has had its trials, and only second looks remain, which may as well come a little later.
SETTLED_CALLS = 64
# A timing that is off by less is no news, however short the task.
_NOISE_SECONDS = 5e-6


class StandingChoice:
    """A decision that was made with nothing in flight, to repeat for like calls that also come alone.

    The model does not hear of a repeat, unless it ends unexpectedly or another call arrives while it runs.
    """

    def __init__(self, model: Model) -> None:
        self.forecast: Forecast | None = None  # Of the choice that stands, if one does.
        self.running: Request | None = None
        self._model = model

    def consider(self, decision: Decision, forecast: Forecast, report: Outcome) -> None:
        """Let it stand if it was a routine decision about a short task, and went as expected."""
        if forecast.seconds >= SHORT_SECONDS or not decision.is_alone or decision.passed_over is not None:
            return
        # Keys that have never been seen all get the same forecasts.
        self._is_for_new_keys = decision.case.rechecks.calls == 1
        rechecks = (decision.family if self._is_for_new_keys else decision.case).rechecks
        if rechecks.calls < SETTLED_CALLS or rechecks.owed or not _is_usual(report, decision, forecast):
            return
        request = report.request
        self.forecast, self._decision, self._repeats_left = forecast, decision, REPEATS
        self._key, self._explanation = request.key, request.explanation
        self._family, self._variants = request.family, request.variants(forecast.candidate)
        self._kind = request.work, request.candidates

    def repeat(self, request: Request) -> Candidate | None:
        """The same choice again, if this call is of the same kind."""
        assert self.forecast is not None
        candidate = self.forecast.candidate
        if self.running or not self._repeats_left or (request.work, request.candidates) != self._kind:
            return None
        if request.family != self._family or (
            self._variants and request.variants(candidate) != self._variants
        ):
            return None
        if request.key != self._key and (not self._is_for_new_keys or self._model.has_seen(request)):
            return None
        if request.arrays is not None and request.moves(candidate):
            return None
        self._repeats_left -= 1
        self.running = request
        request.explanation, request.predicted_seconds = self._explanation, self.forecast.seconds
        request.variant = self.forecast.profile.variant
        return candidate

    def ends_as_usual(self, report: Outcome) -> bool:
        """Whether the running repeat brought no news. If so, that is the end of it."""
        assert self.forecast is not None
        decision = self._decision
        if report.request is not self.running or not _is_usual(report, decision, self.forecast):
            return False
        self.running = None
        decision.case.rechecks.calls += 1  # Second looks fall due by the count of calls.
        decision.family.rechecks.calls += 1
        return True


def _is_usual(report: Outcome, decision: Decision, forecast: Forecast) -> bool:
    profile = forecast.profile
    seconds, series = report.seconds, decision.case.series.get(profile)
    if series is None or report.error is not None or report.transfer_seconds or seconds is None:
        return False
    if abs(seconds - forecast.seconds) < _NOISE_SECONDS:
        return True
    return is_plausible(seconds) and not series.is_outlier(seconds / profile.speed_factor.value)
