"""How far ahead to plan, and how much to favour what each resource is good at."""

# Nobody says when a burst will end, but one that has run for long will probably go on. So whatever risks an
# uneven finish is allowed in proportion to the time so far, and costs a short burst as little as a long one.
# These shares were chosen on simulated bursts of the DeepBench shapes.
HORIZON_SHARE = 0.05
AFFINITY_SHARE = 0.7
SLACK_SHARE = 0.1

# In mean task times. The longest horizon limits what is caught on a device that suddenly slows.
SHORTEST_HORIZON = 8.0
LONGEST_HORIZON = 64.0
MOST_AFFINITY = 64.0
# Affinity trades one backlog against another, so it fades where there are none.
AFFINITY_PER_BACKLOG = 5.0

# With predictions worse than this, planning ahead does more harm than good, and the horizon shrinks.
TOLERABLE_ERROR = 0.2

# How many recent calls the mean time and the error are averaged over.
MEAN_CALLS = 200
ERROR_CALLS = 30


class Burst:
    """The stretch of time for which there has been work, running or waiting, without a break."""

    def __init__(self) -> None:
        self.in_flight = 0
        self.mean_seconds = 0.0  # Of a task, wherever it ran.
        self.has_waiting_work = False
        self._started_at = self._ended_at = 0.0
        self._timings = 0
        self._recent_seconds = 0.0
        self._recent_error_seconds = 0.0

    def begin(self, now: float) -> None:
        if not self._is_on(now):
            self._started_at = now
        self.has_waiting_work = False
        self.in_flight += 1

    def end(self, now: float, planned_seconds: float, seconds: float | None) -> None:
        self.in_flight -= 1
        self._ended_at = now
        if seconds is None:
            return
        self._timings = count = min(self._timings + 1, MEAN_CALLS)
        self.mean_seconds += (seconds - self.mean_seconds) / count
        decay = 1 - 1 / ERROR_CALLS
        error = min(abs(seconds - planned_seconds), seconds)
        self._recent_seconds = decay * self._recent_seconds + seconds
        self._recent_error_seconds = decay * self._recent_error_seconds + error

    def elapsed_seconds(self, now: float) -> float:
        return now - self._started_at if self._is_on(now) else 0.0

    def horizon_seconds(self, now: float) -> float:
        """The longest backlog to add to."""
        horizon = SHORTEST_HORIZON * self.mean_seconds + HORIZON_SHARE * self.elapsed_seconds(now)
        horizon = min(horizon, LONGEST_HORIZON * self.mean_seconds)
        excess = self._recent_error_seconds / (TOLERABLE_ERROR * self._recent_seconds or 1.0)
        return horizon / max(excess, 1.0) ** 2

    def slack_seconds(self, now: float) -> float:
        """How much later than it could a task may finish, so that an idle resource works or is timed."""
        return SLACK_SHARE * self.elapsed_seconds(now)

    def affinity_seconds(self, now: float, backlog_seconds: float) -> float:
        """How much later a task may finish, per factor of e by which its place suits it better."""
        return min(
            AFFINITY_SHARE * self.elapsed_seconds(now),
            AFFINITY_PER_BACKLOG * backlog_seconds,
            MOST_AFFINITY * self.mean_seconds,
        )

    def _is_on(self, now: float) -> bool:
        return self.in_flight > 0 or (self.has_waiting_work and now - self._ended_at <= self.mean_seconds)
