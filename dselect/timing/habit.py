"""Spares a stream of very short tasks most of its decisions, each of which would outlast the task."""

from collections.abc import Sequence

from dselect.selection import Candidate
from dselect.timing.model import Call

# A decision takes some tens of microseconds, which no longer matters for a task this long.
SHORT_SECONDS = 0.0002
REPEATS = 16
# By now a key has had its trials, and only second looks remain, which may as well come a little later.
SETTLED_CALLS = 64


class Habit:
    """The latest decision that was made with nothing in flight, to repeat while nothing has changed."""

    def __init__(self) -> None:
        self._call: Call | None = None
        self._offered: Sequence[Candidate] = ()
        self._repeats_left = 0

    def form(self, call: Call, offered: Sequence[Candidate]) -> None:
        assert call.forecast is not None
        is_routine = call.passed_over is None and call.case.rota.calls >= SETTLED_CALLS
        if is_routine and call.forecast.seconds < SHORT_SECONDS and not call.case.rota.owed:
            self._call, self._offered, self._repeats_left = call, offered, REPEATS
        else:
            self._call = None

    def repeat(self, call: Call, offered: Sequence[Candidate]) -> bool:
        """Decide `call` like the one before it, if it is of the same kind."""
        last = self._call
        if last is None or last.case is not call.case or not self._repeats_left or offered != self._offered:
            return False
        self._repeats_left -= 1
        call.forecasts, call.forecast, call.reason = last.forecasts, last.forecast, last.reason
        return True

    def drop(self) -> None:
        self._call = None
