"""The time that plans are made in."""

from collections.abc import Callable

from dselect.core.selection import Outcome

# Between the reports of a simulation without a clock, a shorter silence is only the time that it computes.
_NOTICEABLE_SILENCE_SECONDS = 0.01


class Clock:
    """The back end's, unless that reports run times which its clock has not seen pass.

    Then time is as the reports tell it: when a task ends, it is at least its start plus its run time.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.seconds = 0.0
        self._now = now
        self._looked_at = now()
        self._ignored_seconds = 0.0

    def read(self) -> float:
        now = self._now()
        if now - self._looked_at > self._ignored_seconds:
            self.seconds += now - self._looked_at
            self._looked_at = now
        return self.seconds

    def hear_of(self, report: Outcome, started_at: float, took_seconds: float) -> None:
        if took_seconds > 2 * (report.ended_at - report.submitted_at):
            self._ignored_seconds = _NOTICEABLE_SILENCE_SECONDS
        if self._ignored_seconds and started_at + took_seconds > self.seconds:
            self.seconds = started_at + took_seconds
            self._looked_at = self._now()
