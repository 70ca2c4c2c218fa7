"""What the two learning policies share: the run-time model, its reports, its store and `explain()`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from numbers import Real
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal

from dselect.core.backend import BackendBase
from dselect.core.policy import Deferred, PolicyBase, Runnable
from dselect.core.resources import Capacity, Resources
from dselect.core.selection import Candidate, Outcome, Report, Request
from dselect.core.staging import MoveReport

if TYPE_CHECKING:
    from dselect.store.archive import Archive
    from dselect.timing.decision import Decision
    from dselect.timing.forecast import Forecast

# Looking up an enum member is slow enough to show in an empty task's round trip.
_SUBMISSION, _COMPLETION = Report.SUBMISSION, Report.COMPLETION


class LearningPolicy(PolicyBase):
    """A subclass writes `_choose`, from a forecast for each resource and variant.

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
        from dselect.timing.standing_choice import StandingChoice

        if self._store is not None:
            from dselect.store.archive import Archive

            self._archive = Archive(self._store, self.candidates)
            self._archive.close_with(self)
        self._model = Model(self.candidates, self._archive)
        self._explorer = Explorer(self.now, self._resample_seconds)
        self._standing = StandingChoice(self._model)
        self._placed: dict[Request, tuple[Decision, Forecast]] = {}

    def forecast(self, task: Runnable, /, *args: Any, **kwargs: Any) -> list[Forecast]:
        """What this call would take on each resource that could run it now, in its best variant."""

        def look(request: Request) -> list[Forecast]:
            forecasts = self._model.forecast(self._model.look_up(request), request, request.candidates)
            self._add_waits(forecasts, request)
            return forecasts

        forecasts = self.preview(look, task, *args, **kwargs)
        best = {each.candidate: each for each in sorted(forecasts, key=attrgetter("seconds"), reverse=True)}
        return sorted(best.values(), key=attrgetter("candidate.index"))

    def try_select_impl(self, request: Request) -> Candidate | None:
        if self._standing.forecast is not None:
            if request.memo is request.candidate is None and (candidate := self._standing.repeat(request)):
                return candidate
            self._end_standing_choice()

        decision: Decision = request.memo or self._model.look_up(request)
        request.memo = decision
        decision.planned_seconds = None
        decision.is_alone = not self._placed
        decision.forecast = chosen = self._choose(decision, request)
        if chosen is None:
            return None
        request.variant, request.explanation = chosen.profile.variant, decision.explanation(chosen)
        return chosen.candidate

    def report_impl(self, report: Outcome) -> None:
        # COMPLETION carries the time too; TIME is declared so that only resources with a clock take part.
        request = report.request
        if report.kind is _SUBMISSION:
            standing = self._standing.forecast
            if (
                request is not self._standing.running
                or not standing
                or standing.candidate is not report.candidate
            ):
                self._note_placed(request, report.candidate)
        elif report.kind is _COMPLETION:
            if self._standing.forecast is not None:
                if self._standing.ends_as_usual(report):
                    return
                self._end_standing_choice()
            decision, forecast = self._placed.pop(request)
            has_changed = self._end(decision, forecast, report)
            if not (has_changed or self._placed) and self._resample_seconds is None:
                self._standing.consider(decision, forecast, report)

    def report_move_impl(self, request: Request, move: MoveReport) -> None:
        self._model.record_move(move)

    def close_impl(self) -> None:
        if self._archive is not None:
            self._archive.close()

    def _choose(self, decision: Decision, request: Request) -> Forecast | None:
        """Set the decision's forecasts and reason, and return one of the former, or `None` to refuse."""
        raise NotImplementedError

    def _add_waits(self, forecasts: list[Forecast], request: Request) -> None:
        """Note in each forecast what the call would wait for."""

    def _forecast_offer(self, decision: Decision, request: Request) -> list[Forecast]:
        """The forecasts for the candidates. The decision also gets those for resources that are only full."""
        if len(request.candidates) == len(request.eligible) or not request.can_wait:
            decision.forecasts = on_offer = self._model.forecast(decision, request, request.candidates)
            return on_offer
        offered = set(request.candidates)
        considered = [each for each in request.eligible if each.in_flight or each in offered]
        decision.forecasts = self._model.forecast(decision, request, considered)
        return [each for each in decision.forecasts if each.candidate in offered]

    def _note_placed(self, request: Request, candidate: Candidate) -> None:
        decision: Decision = request.memo or self._model.look_up(request)
        if request is self._standing.running:
            self._end_standing_choice()
        request.memo = None  # A retry or a move is decided afresh.
        forecast = decision.forecast
        if forecast is None or forecast.candidate is not candidate:  # The core or a subclass placed it.
            decision.passed_over = decision.recheck = None
            forecasts = self._model.forecast(decision, request, [candidate])
            forecast = next(
                (each for each in forecasts if each.profile.variant == request.variant), forecasts[0]
            )
        self._begin(request, decision, forecast)

    def _end_standing_choice(self) -> None:
        forecast, request = self._standing.forecast, self._standing.running
        self._standing.forecast = self._standing.running = None
        # A subclass may have overruled the repeat.
        if request is not None and forecast is not None and request.candidate is forecast.candidate:
            self._begin(request, self._model.look_up(request), forecast)

    def _begin(self, request: Request, decision: Decision, forecast: Forecast) -> None:
        if forecast.seconds < math.inf:
            request.predicted_seconds = forecast.seconds
        self._placed[request] = decision, forecast
        self._model.begin(decision, forecast.profile)

    def _end(self, decision: Decision, forecast: Forecast, report: Outcome) -> bool:
        """True if predictions for the resource have changed a lot."""
        return self._model.end(decision, forecast, report)
