"""What a learning policy notes about one call."""

from collections.abc import Callable, Sequence
from functools import partial

from dselect.timing.case import Case
from dselect.timing.family import Family
from dselect.timing.forecast import Forecast, describe
from dselect.timing.rechecks import Rechecks


class Decision:
    """One call, from its first offer to its end. A move to another resource is a new decision."""

    __slots__ = (
        "case", "family", "forecast", "forecasts", "is_alone", "passed_over", "planned_seconds", "reason",
        "recheck", "took_seconds",
    )  # fmt: skip

    def __init__(self, family: Family, case: Case) -> None:
        self.family = family
        self.case = case
        self.forecasts: Sequence[Forecast] = ()
        self.forecast: Forecast | None = None  # For where it went.
        self.reason = ""
        self.is_alone = False  # Whether nothing was in flight when it was placed.
        self.passed_over: Forecast | None = None  # In a trial, the one that was expected to be best.
        self.recheck: Rechecks | None = None  # In a second look, the schedule that asked for it.
        self.planned_seconds: float | None = None  # If a plan has a better idea than the forecast.
        self.took_seconds: float | None = None

    def explanation(self, chosen: Forecast) -> Callable[[], str]:
        return partial(describe, self.forecasts, chosen, self.reason)
