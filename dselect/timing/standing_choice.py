"""Spares a stream of very short tasks most of its decisions and bookkeeping, which would outlast the task."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dselect.core.selection import Candidate, Outcome, Request
from dselect.timing.series import is_plausible

if TYPE_CHECKING:
    from dselect.timing.model import Call
    from dselect.timing.profile import Profile

# A decision takes some tens of microseconds, which no longer matters for a task this long.
SHORT_SECONDS = 0.0002
REPEATS = 16
# By now a key has had its trials, and only second looks remain, which may as well come a little later.
SETTLED_CALLS = 64


class Habit:
    """A decision that was made with nothing in flight, to repeat for like calls that also come alone.

    The model does not hear of a repeat, unless it ends unexpectedly or another call arrives while it runs.
    """

    def __init__(self, call: Call, request: Request) -> None:
        assert call.forecast is not None
        self._call, self.forecast = call, call.forecast
        self._kind = request.family, request.key, request.work, request.candidates
        self._explanation = request.explanation
        self._profile = call.family.profile_of(call.forecast)
        self._repeats_left = REPEATS
        self.running: Request | None = None

    @staticmethod
    def suits(call: Call, report: Outcome) -> bool:
        """Whether `call` was a routine decision about a short task, and went as expected."""
        forecast, rota = call.forecast, call.case.rota
        if forecast is None or forecast.seconds >= SHORT_SECONDS or rota.calls < SETTLED_CALLS or rota.owed:
            return False
        return (
            call.is_alone
            and call.passed_over is None
            and _is_usual(report, call, call.family.profile_of(forecast))
        )

    def repeat(self, request: Request) -> Candidate | None:
        """The same choice again, if this call is of the same kind."""
        kind = request.family, request.key, request.work, request.candidates
        if self.running is not None or not self._repeats_left or kind != self._kind:
            return None
        self._repeats_left -= 1
        self.running = request
        request.explanation, request.predicted_seconds = self._explanation, self.forecast.seconds
        return self.forecast.candidate

    def ends_as_usual(self, report: Outcome) -> bool:
        """Whether the running repeat brought no news. If so, that is the end of it."""
        call = self._call
        if not _is_usual(report, call, self._profile):
            return False
        self.running = None
        call.case.rota.calls += 1  # Second looks fall due by the count of calls.
        call.family.rota.calls += 1
        return True


def _is_usual(report: Outcome, call: Call, profile: Profile) -> bool:
    seconds, series = report.seconds, call.case.series.get(profile)
    if series is None or report.error is not None or report.transfer_seconds or seconds is None:
        return False
    return is_plausible(seconds) and not series.is_outlier(seconds / profile.pace.factor)
