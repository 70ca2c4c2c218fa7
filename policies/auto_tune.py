"""The resource that runs this task fastest."""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING

from dselect.core.selection import Request
from dselect.policies.learning import LearningPolicy

if TYPE_CHECKING:
    from dselect.timing.forecast import Forecast
    from dselect.timing.model import Call

_by_seconds = attrgetter("seconds")


class AutoTunePolicy(LearningPolicy):
    """Learns which resource is fastest for each kind of call, and sends it there however busy it is.

    Knowing nothing, it goes round all resources twice, and disregards each one's first timing. After that it
    tries another only where that one might be faster, and now and then in case it has become so.
    """

    def _choose(self, call: Call, request: Request) -> Forecast:
        call.forecasts = timed = forecasts = self._forecasts(call, request, request.candidates)
        if not call.family.is_calibrated:
            profile = call.family.profile_of
            if untried := [each for each in forecasts if profile(each).needs_calibration]:
                call.reason = "every resource runs a new task twice, in turn"
                return min(untried, key=call.family.tries_of)
            timed = [each for each in forecasts if each.is_timed]
            if not timed:
                call.reason = "no timing has arrived yet, and it has the fewest tasks in flight"
                return min(forecasts, key=lambda each: (each.candidate.in_flight, profile(each).tries))

        fastest = min(timed, key=_by_seconds)
        call.reason = "it is the fastest"
        return self._explorer.pick_trial(call, fastest, forecasts) or fastest
