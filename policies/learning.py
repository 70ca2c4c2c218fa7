"""What the two learning policies share: the run-time model, its reports, its store and `explain()`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from dselect.core.backend import BackendBase
from dselect.core.policy import Deferred, PolicyBase, Runnable
from dselect.core.resources import Capacity, Resources
from dselect.core.selection import Candidate, Outcome, Report, Request
from dselect.timing.standing_choice import Habit

if TYPE_CHECKING:
    from dselect.store.archive import Archive
    from dselect.timing.forecast import Forecast
    from dselect.timing.model import Call

# Looking up an enum member is slow enough to show in an empty task's round trip.
_SUBMISSION, _COMPLETION = Report.SUBMISSION, Report.COMPLETION


class LearningPolicy(PolicyBase):
    """A subclass writes `_choose`, from one forecast per resource.

    Args:
        store: A file in which timings of named tasks outlive the process; `True` for the user's cache folder.
        resample_seconds: Time every resource again this often, besides the second looks that it gets anyway.
    """

    reports = Report.SUBMISSION | Report.COMPLETION | Report.TIME

    def __init__(
        self,
        resources: Resources | Deferred | None = None,
        *,
        adapter: Callable[[Any], Any] | None = None,
        backend: BackendBase | Sequence[BackendBase] | None = None,
        capacity: Capacity = None,
        submit_timeout: float | None = None,
        store: str | os.PathLike[str] | bool | None = None,
        resample_seconds: float | None = None,
    ) -> None:
        if resample_seconds is not None and not (isinstance(resample_seconds, Real) and resample_seconds > 0):
            raise ValueError(f"resample_seconds must be seconds above 0, or None, not {resample_seconds!r}")
        if not isinstance(store, str | os.PathLike | bool | None):
            raise TypeError(f"store must be a path, or True for the user's cache folder, not {store!r}")
        self._store: str | os.PathLike[str] | Literal[True] | None = None if store is False else store
        self._resample_seconds = resample_seconds
        self._archive: Archive | None = None
        super().__init__(
            resources, adapter=adapter, backend=backend, capacity=capacity, submit_timeout=submit_timeout
        )

    def initialize_impl(self) -> None:
        # Imported on first use, so that `import dselect` stays quick.
        from dselect.timing.exploration import Explorer
        from dselect.timing.model import Model

        if self._store is not None:
            from dselect.store.archive import Archive

            self._archive = Archive(self._store, self.candidates)
        self._model = Model(len(self.candidates), self._archive)
        self._explorer = Explorer(self.now, self._resample_seconds)
        self._habit: Habit | None = None
        self._in_flight = 0

    def try_select_impl(self, request: Request) -> Candidate | None:
        if self._habit is not None:
            if request.memo is None and (candidate := self._habit.repeat(request)):
                return candidate
            self._break_habit(self._habit)

        call: Call = request.memo or self._model.look_up(request)
        request.memo = call
        call.is_alone = not self._in_flight
        call.forecast = self._choose(call, request)
        if call.forecast is None:
            return None
        request.explanation = call.explanation(call.forecast)
        return call.forecast.candidate

    def report_impl(self, report: Outcome) -> None:
        # COMPLETION carries the time too; TIME is declared so that only resources with a clock take part.
        request = report.request
        if report.kind is _SUBMISSION:
            if request.memo is not None:  # A habit's repeat has none.
                self._begin(request.memo, report.candidate, request)
        elif report.kind is _COMPLETION:
            if self._habit is not None:
                if self._habit.ends_as_usual(report):
                    return
                self._break_habit(self._habit)
            has_changed = self._end(request.memo, report)
            is_calm = not (has_changed or self._in_flight) and self._resample_seconds is None
            if is_calm and Habit.suits(request.memo, report):
                self._habit = Habit(request.memo, request)

    def close_impl(self) -> None:
        if self._archive is not None:
            self._archive.close()

    def _choose(self, call: Call, request: Request) -> Forecast | None:
        """Set `call.forecasts` and `call.reason`, and return one of the former, or `None` to refuse."""
        raise NotImplementedError

    def _forecasts(self, call: Call, request: Request, candidates: Sequence[Candidate]) -> list[Forecast]:
        return self._model.forecast(call, request, candidates)

    def _break_habit(self, habit: Habit) -> None:
        self._habit = None
        if request := habit.running:
            request.memo = call = self._model.look_up(request)
            call.forecast = habit.forecast
            self._begin(call, habit.forecast.candidate, request)

    def _begin(self, call: Call, candidate: Candidate, request: Request) -> None:
        if call.forecast is None:  # Refused, but placed by the core because the caller cannot wait.
            [call.forecast] = self._forecasts(call, request, [candidate])
        if call.forecast.seconds < math.inf:
            request.predicted_seconds = call.forecast.seconds
        self._in_flight += 1
        self._model.begin(call, candidate.index)

    def _end(self, call: Call, report: Outcome) -> bool:
        """True if predictions for the resource have changed a lot."""
        self._in_flight -= 1
        return self._model.end(call, report)

    def _forecast(self, task: Runnable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Forecast]:
        return self.forecast(task, *args, **kwargs)

    def forecast(self, task: Runnable, /, *args: Any, **kwargs: Any) -> list[Forecast]:
        """What this call would take on each resource that could run it now. It places nothing."""

        def look(request: Request) -> list[Forecast]:
            return self._forecasts(self._model.look_up(request), request, request.candidates)

        return self.preview(look, task, *args, **kwargs)
