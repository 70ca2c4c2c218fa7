"""How far ahead to plan, and how much to favour what each resource is good at."""

import math
from collections.abc import Sequence

from dselect.timing.forecast import Forecast

# Nobody says when a burst will end, but one that has run for long will probably go on. So whatever risks an
# uneven finish is allowed in proportion to the time so far, and costs a short burst as little as a long one.
# These shares were chosen on simulated bursts of the DeepBench shapes; other devices were held out.
HORIZON_SHARE = 0.1
AFFINITY_SHARE = 0.2
SLACK_SHARE = 0.1

# In mean task times. The longest horizon limits what is caught on a device that suddenly slows.
SHORTEST_HORIZON = 8.0
LONGEST_HORIZON = 64.0
AFFINITY_PER_BACKLOG = 3.0

# With predictions worse than this, planning ahead does more harm than good, and the horizon shrinks.
TOLERABLE_ERROR = 0.1
MEAN_CALLS = 200
ERROR_CALLS = 30
USUAL_CALLS = 200


class Burst:
    """The stretch of time for which some resource has been busy without a break."""

    def __init__(self, devices: int) -> None:
        self.in_flight = 0
        self.mean_seconds = 0.0  # Of a task, wherever it ran.
        self._started_at = 0.0
        self._timings = 0
        self._recent_seconds = 0.0
        self._recent_error_seconds = 0.0
        # Decaying sums of each device's predicted time, and of the best device's for the same calls.
        self._own_seconds = [0.0] * devices
        self._best_seconds = [0.0] * devices

    def begin(self, now: float) -> None:
        if not self.in_flight:
            self._started_at = now
        self.in_flight += 1

    def end(self, planned_seconds: float, seconds: float | None) -> None:
        self.in_flight -= 1
        if seconds is None:
            return
        self._timings = count = min(self._timings + 1, MEAN_CALLS)
        self.mean_seconds += (seconds - self.mean_seconds) / count
        decay = 1 - 1 / ERROR_CALLS
        error = min(abs(seconds - planned_seconds), seconds)
        self._recent_seconds = decay * self._recent_seconds + seconds
        self._recent_error_seconds = decay * self._recent_error_seconds + error

    def elapsed_seconds(self, now: float) -> float:
        return now - self._started_at if self.in_flight else 0.0

    def horizon_seconds(self, now: float) -> float:
        """The longest backlog to add to."""
        horizon = SHORTEST_HORIZON * self.mean_seconds + HORIZON_SHARE * self.elapsed_seconds(now)
        horizon = min(horizon, LONGEST_HORIZON * self.mean_seconds)
        excess = self._recent_error_seconds / (TOLERABLE_ERROR * self._recent_seconds or 1.0)
        return horizon / max(excess, 1.0)

    def slack_seconds(self, now: float) -> float:
        """How much later than it could a task may finish, so that an idle resource works or is timed."""
        return SLACK_SHARE * self.elapsed_seconds(now)

    def note_speeds(self, forecasts: Sequence[Forecast]) -> None:
        known = [each for each in forecasts if not each.is_guess]
        if len(known) < 2:
            return
        best, decay = min([each.seconds for each in known]), 1 - 1 / USUAL_CALLS
        for each in known:
            device = each.candidate.index
            self._own_seconds[device] = decay * self._own_seconds[device] + each.seconds
            self._best_seconds[device] = decay * self._best_seconds[device] + best

    def costs(self, forecasts: Sequence[Forecast], now: float) -> list[float]:
        """Each finish time, plus a charge for running a task where it goes worse than tasks usually do."""
        backlog = sum([each.wait_seconds for each in forecasts]) / len(forecasts)
        weight = min(AFFINITY_SHARE * self.elapsed_seconds(now), AFFINITY_PER_BACKLOG * backlog)
        fastest = min([each.seconds for each in forecasts])
        costs = []
        for each in forecasts:
            cost = each.wait_seconds + each.seconds
            own = self._own_seconds[each.candidate.index]
            if own and weight:
                usual = own / self._best_seconds[each.candidate.index]
                cost += weight * math.log(each.seconds / (usual * fastest))
            costs.append(cost)
        return costs
