"""The run-time model: predicts each call's time on each device, and learns from what happens."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import TYPE_CHECKING

from dselect.core.selection import Candidate, Outcome, Request
from dselect.timing.case import Case
from dselect.timing.family import Family, split_work
from dselect.timing.forecast import Basis, Forecast, describe
from dselect.timing.rechecks import Rota
from dselect.timing.series import SHORTEST_SECONDS, is_plausible

if TYPE_CHECKING:
    from dselect.store.archive import Archive

# The least recently used go first. A key takes about 1 kB, and with `work` its size is not forgotten.
MAX_KEYS = 8192
MAX_TASKS = 512

# A key that has come this often is worth a trial wherever the fit might be wrong about it.
_HOT_CALLS = 3
# A timing this far under its prediction is good news, and is followed up at once.
_GOOD_NEWS = 0.85


class Call:
    """One request, from its first offer to its end."""

    __slots__ = (
        "case", "family", "forecast", "forecasts", "is_alone", "passed_over", "planned_seconds", "reason",
        "recheck", "started_at", "took_seconds",
    )  # fmt: skip

    planned_seconds: float  # What it counts for in that resource's backlog.
    started_at: float

    def __init__(self, family: Family, case: Case) -> None:
        self.family = family
        self.case = case
        self.forecasts: Sequence[Forecast] = ()
        self.forecast: Forecast | None = None  # For the resource that it went to.
        self.reason = ""
        self.is_alone = False  # Whether nothing was in flight when it was placed.
        self.passed_over: Forecast | None = None  # In a trial, the resource that was expected to be best.
        self.recheck: Rota | None = None  # In a second look, the rota that asked for it.
        self.took_seconds: float | None = None

    def explanation(self, chosen: Forecast) -> Callable[[], str]:
        return partial(describe, self.forecasts, chosen, self.reason)


class Model:
    """For each call: `look_up`, `forecast` as often as it is offered, then `begin` and `end`."""

    def __init__(self, devices: int, archive: Archive | None = None) -> None:
        self._devices = devices
        self._archive = archive
        self._families: OrderedDict[Hashable, Family] = OrderedDict()
        self._cases: OrderedDict[Hashable, tuple[Family, Case]] = OrderedDict()

    def look_up(self, request: Request) -> Call:
        identity = request.family, request.key, request.work
        if known := self._cases.get(identity):
            self._cases.move_to_end(identity)
            return Call(*known)

        axes, work = split_work(request.work)
        family, case = self._family(request, axes), Case(request.key, work)
        if family.stored_as and self._archive:
            self._archive.restore_case(family, case)
        self._cases[identity] = family, case
        if len(self._cases) > MAX_KEYS:
            self._cases.popitem(last=False)
        return Call(family, case)

    def forecast(self, call: Call, request: Request, candidates: Sequence[Candidate]) -> list[Forecast]:
        family, case = call.family, call.case
        doubt = family.doubt if case.rota.calls >= _HOT_CALLS else 1.0
        usual_size = family.sizes.usual if case.size is None else None
        forecasts = []
        for candidate in candidates:
            profile = family.profiles[candidate.index]
            basis, seconds, least = profile.predict(case, doubt, usual_size)
            transfer = profile.link.predict(request.transfer_bytes(candidate)) if profile.link else 0.0
            forecasts.append(Forecast(candidate, basis, seconds + transfer, least + transfer, transfer))
        return forecasts

    def begin(self, call: Call, device: int) -> None:
        family, case = call.family, call.case
        profile = family.profiles[device]
        profile.tries += 1
        profile.in_flight += 1
        family.count_call(case, device)
        if call.passed_over is not None:
            profile.is_on_trial = True
            if call.recheck is not None:
                family.rota.count_recheck(device)
                case.rota.count_recheck(device)

    def end(self, call: Call, report: Outcome) -> bool:
        """Learn from a finished call, and say whether predictions for its device are now far off."""
        device = report.candidate.index
        profile = call.family.profiles[device]
        profile.in_flight -= 1
        if call.passed_over is not None:
            profile.is_on_trial = False
        seconds, error = report.seconds, report.error
        if isinstance(error, CancelledError):
            profile.tries -= 1
            return False
        profile.last_run_failed = error is not None
        if error is not None or seconds is None or not is_plausible(seconds):
            # After a fault, it is for the device's health to say when it is tried again.
            if error is None or not report.candidate.backend.is_fault(error):
                profile.untimed_streak += 1
            if call.passed_over is not None:
                call.case.barren_trials += 1
            return False

        profile.untimed_streak = 0
        call.took_seconds = seconds
        moved_bytes = None
        if report.transfer_seconds and is_plausible(report.transfer_seconds):
            call.took_seconds += report.transfer_seconds
            moved_bytes = report.transfer_bytes
            profile.record_transfer(moved_bytes, report.transfer_seconds)
        has_changed = self._learn(call, device, seconds)
        if call.passed_over is not None:
            _judge_trial(call, call.passed_over, call.took_seconds)
        if self._archive and call.family.stored_as:
            self._archive.note(call.family, call.case, device, moved_bytes)
        return has_changed

    def _learn(self, call: Call, device: int, seconds: float) -> bool:
        family, case, forecast = call.family, call.case, call.forecast
        assert forecast is not None
        profile = family.profiles[device]
        was_timed = profile.is_timed
        if case.work is not None and forecast.basis is Basis.SIMILAR_CALLS:
            family.count_miss(max(forecast.run_seconds, SHORTEST_SECONDS), seconds)
        if profile.has_run:
            family.count_timing(seconds)
        has_changed = profile.record(case, seconds, forecast.run_seconds)
        if not was_timed:
            family.relate_sizes(profile, case)
            family.is_calibrated = all(other.is_timed for other in family.profiles)
        if case.work is None and case.size is not None:
            family.sizes.count_learned(case.size)
        if has_changed and forecast.basis is Basis.SAME_CALLS:
            family.rota.note_change(device)
            case.rota.note_change(device)
        return has_changed or not was_timed

    def _family(self, request: Request, axes: tuple[bool, ...] | None) -> Family:
        identity = request.family, axes
        if family := self._families.get(identity):
            self._families.move_to_end(identity)
            return family
        family = self._families[identity] = Family(axes, self._devices)
        if self._archive and not request.is_launcher:
            self._archive.restore_family(family, request.task)
            family.is_calibrated = all(profile.is_timed for profile in family.profiles)
        if len(self._families) > MAX_TASKS:
            self._families.popitem(last=False)
        return family


def _judge_trial(call: Call, best: Forecast, seconds: float) -> None:
    forecast = call.forecast
    assert forecast is not None
    if call.recheck is None:
        # Capped, so that one slow build does not end all curiosity.
        call.family.wasted_calls += min(max(seconds / best.seconds - 1, 0.0), 20.0)
    elif seconds < _GOOD_NEWS * forecast.seconds and not forecast.is_guess:
        call.recheck.owed |= {forecast.candidate.index}
