"""The run-time model: predicts each call's time on each resource, and learns from what happens."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import CancelledError
from typing import Protocol

from dselect.core.selection import Candidate, Outcome, Request
from dselect.core.staging import Memory, MoveReport
from dselect.core.task import Task
from dselect.timing.case import Case
from dselect.timing.decision import Decision
from dselect.timing.family import Family, split_work
from dselect.timing.forecast import Forecast
from dselect.timing.profile import CALIBRATION_RUNS, Basis, Profile, Twins
from dselect.timing.series import is_plausible
from dselect.timing.transfers import Links, Route

# The least recently used go first. A key takes about 1 kB, and with `work` its size is not forgotten.
MAX_KEYS = 8192
MAX_TASKS = 512

# A timing this far under its prediction is good news, and is followed up at once.
_GOOD_NEWS = 0.85
# And one this far under is more than noise: what the store says of that resource is out of date.
_RECOVERY = 0.5
# A twin may have a better slot or a busier host. One whose first run is slower still is timed by itself.
_TWINS_DIFFER = 2.0
_NO_VARIANT = (None,)


class Persistence(Protocol):
    """Keeps timings from one process to the next."""

    def restore_links(self, links: Links) -> None: ...

    def restore_family(self, family: Family, task: Task) -> None: ...

    def restore_case(self, family: Family, case: Case) -> None: ...

    def note_run(self, family: Family, case: Case, profile: Profile, transfer_bytes: int | None) -> None: ...

    def note_move(self, links: Links, route: Route, nbytes: int) -> None: ...


class Model:
    """For each call: `look_up`, `forecast` as often as it is offered, then `begin` and `end`."""

    def __init__(self, candidates: Sequence[Candidate], persistence: Persistence | None = None) -> None:
        self.links = Links(candidates)
        self._candidates = candidates
        self._persistence = persistence
        self._successes = [0] * len(candidates)  # Of all tasks, by resource.
        self._families: OrderedDict[Hashable, Family] = OrderedDict()
        self._cases: OrderedDict[Hashable, tuple[Family, Case]] = OrderedDict()
        if persistence:
            persistence.restore_links(self.links)

    def has_seen(self, request: Request) -> bool:
        return (request.family, request.key, request.work) in self._cases

    def look_up(self, request: Request) -> Decision:
        identity = request.family, request.key, request.work
        if known := self._cases.get(identity):
            self._cases.move_to_end(identity)
            return Decision(*known)

        axes, work = split_work(request.work)
        family, case = self._family(request, axes), Case(request.key, work)
        if family.stored_as and self._persistence:
            self._persistence.restore_case(family, case)
        self._cases[identity] = family, case
        if len(self._cases) > MAX_KEYS:
            self._cases.popitem(last=False)
        return Decision(family, case)

    def forecast(
        self,
        decision: Decision,
        request: Request,
        candidates: Sequence[Candidate],
        *,
        with_moves: bool = True,
    ) -> list[Forecast]:
        """One for each variant on each candidate."""
        family, case = decision.family, decision.case
        usual_size = family.sizes.usual if case.size is None else None
        by_twins: dict[Twins, float] = {}
        by_memory: dict[Memory | None, tuple[float, float]] = {}
        forecasts = []
        for candidate in candidates:
            profiles = family.profiles[candidate.index]
            if candidate.memory not in by_memory:
                by_memory[candidate.memory] = self._move_seconds(request, candidate)
            moving, doubted = by_memory[candidate.memory] if with_moves else (0.0, 0.0)
            for variant in request.variants(candidate) or _NO_VARIANT:
                profile = profiles.get(variant) or family.add_profile(candidate, variant)
                basis, seconds, least = profile.predict(case, usual_size)
                if profile.typical is None and (twins := profile.twins).timed:
                    if twins not in by_twins:
                        by_twins[twins] = min([each.predict(case, usual_size)[1] for each in twins.timed])
                    if seconds == math.inf or seconds <= _TWINS_DIFFER * by_twins[twins]:
                        least = min(seconds, by_twins[twins] / _TWINS_DIFFER)
                        basis, seconds = Basis.TWIN, by_twins[twins]
                transfer = moving
                if profile.transfers and request.is_ready:
                    transfer += profile.transfers.predict(request.backend_bytes(candidate))
                least += transfer - doubted
                forecasts.append(Forecast(candidate, profile, basis, seconds + transfer, least, transfer))
        if family.failures:
            _rule_out_failing(forecasts, family, case)
        return forecasts

    def begin(self, decision: Decision, profile: Profile) -> None:
        family, case = decision.family, decision.case
        profile.twins.tried += not profile.tries
        profile.tries += 1
        profile.in_flight += 1
        family.count_call(case, profile)
        if decision.passed_over is not None:
            profile.is_on_trial = True
            if decision.recheck is not None:
                family.rechecks.count_recheck(profile)
                case.rechecks.count_recheck(profile)

    def end(self, decision: Decision, forecast: Forecast, report: Outcome) -> bool:
        """Learn from a finished call, and say whether predictions for its resource are now far off."""
        family, case, profile = decision.family, decision.case, forecast.profile
        profile.in_flight -= 1
        if decision.passed_over is not None:
            profile.is_on_trial = False
        if report.error is not None:
            return _end_in_error(decision, profile, report.error, self._successes[profile.candidate.index])
        self._successes[profile.candidate.index] += 1
        if profile.failures.streaks:
            profile.failures.record_success(case)
        seconds = report.seconds
        if seconds is None or not is_plausible(seconds):
            profile.untimed_streak += 1
            case.barren_trials += decision.passed_over is not None
            return False

        profile.untimed_streak = 0
        family.runs += 1
        decision.took_seconds = seconds
        moved_bytes = None
        unreported_seconds = forecast.transfer_seconds  # A report leaves out the moves between memories.
        if report.transfer_seconds and is_plausible(report.transfer_seconds):
            decision.took_seconds += report.transfer_seconds
            moved_bytes = report.transfer_bytes
            if profile.transfers and decision.passed_over is not None:
                unreported_seconds = max(unreported_seconds - profile.transfers.predict(moved_bytes), 0.0)
            profile.record_transfer(moved_bytes, report.transfer_seconds)
        if decision.passed_over is not None:
            _judge_trial(decision, forecast, decision.passed_over, decision.took_seconds + unreported_seconds)
        has_changed = _learn(family, case, forecast, seconds)
        if self._persistence and family.stored_as:
            self._persistence.note_run(family, case, profile, moved_bytes)
        return has_changed

    def record_move(self, move: MoveReport) -> None:
        if (route := self.links.record(move)) and self._persistence:
            self._persistence.note_move(self.links, route, move.nbytes)

    def _move_seconds(self, request: Request, candidate: Candidate) -> tuple[float, float]:
        """The time of the moves, and the part of it that a trial might disprove."""
        seconds = doubted = 0.0
        for move in request.moves(candidate):
            seconds += (hop := self.links.seconds(move.source, move.target, move.nbytes))
            doubted += hop if self.links.is_in_doubt(move.source, move.target) else 0.0
        return seconds, doubted

    def _family(self, request: Request, axes: tuple[bool, ...] | None) -> Family:
        identity = request.family, axes
        if family := self._families.get(identity):
            self._families.move_to_end(identity)
            return family
        family = self._families[identity] = Family(axes, self._candidates)
        if self._persistence and not request.is_launcher:
            for candidate in self._candidates:
                for variant in request.variants(candidate) or _NO_VARIANT:
                    family.add_profile(candidate, variant)
            self._persistence.restore_family(family, request.task)
        if len(self._families) > MAX_TASKS:
            self._families.popitem(last=False)
        return family


def _rule_out_failing(forecasts: list[Forecast], family: Family, case: Case) -> None:
    """A call that fails everywhere is at fault itself, and is placed like any other."""
    failing = [each for each in forecasts if family.keeps_failing(each.profile, case)]
    if len(failing) < len(forecasts):
        for each in failing:
            each.basis, each.seconds, each.least_seconds = Basis.FAILURES, math.inf, math.inf


def _end_in_error(decision: Decision, profile: Profile, error: BaseException, successes_there: int) -> bool:
    family, case = decision.family, decision.case
    if isinstance(error, CancelledError):
        profile.tries -= 1
        profile.twins.tried -= not profile.tries
        return False
    if is_fault := profile.candidate.backend.is_fault(error):
        case.barren_trials += decision.passed_over is not None
        has_worked_since = successes_there > profile.failures.successes_at_fault
        profile.failures.successes_at_fault = successes_there
        # A variant that is picked every time leaves the others no chance to show that the resource works.
        has_variants = len(family.profiles[profile.candidate.index]) > 1
        may_be_the_variant = has_variants and not profile.has_succeeded(case)
        if not (has_worked_since or may_be_the_variant):
            return False  # The whole resource may be down, and its health says when it is tried again.
    family.runs += 1
    family.failures += 1
    if profile.timings and not is_fault:
        family.failures_among_successes += 1
        profile.failures.among_successes += 1
    profile.failures.record_failure(case, profile.has_succeeded(case))
    return family.keeps_failing(profile, case)


def _learn(family: Family, case: Case, forecast: Forecast, seconds: float) -> bool:
    profile = forecast.profile
    was_timed, had_run = profile.is_timed, profile.has_run
    if had_run:
        family.count_timing(seconds)
    if 0 < forecast.run_seconds < math.inf and forecast.basis is not Basis.DISTANT_CALLS:
        family.scatter.count(forecast.run_seconds, seconds, is_repeat=forecast.basis is Basis.SAME_CALLS)
    has_changed = profile.record(case, seconds, forecast.run_seconds)
    if not was_timed:
        family.relate_sizes(profile, case)
    if case.work is None and case.size is not None:
        family.sizes.count_learned(case.size)
    if has_changed and had_run and not forecast.is_guess:
        profile.has_slowed = seconds > forecast.run_seconds
        if forecast.basis is Basis.SAME_CALLS:
            family.rechecks.note_change(profile)
            case.rechecks.note_change(profile)
    return has_changed or not was_timed


def _judge_trial(decision: Decision, tried: Forecast, best: Forecast, seconds: float) -> None:
    if decision.recheck is None:
        # Capped, so that one slow build does not end all curiosity.
        decision.family.wasted_calls += min(max(seconds / best.seconds - 1, 0.0), 20.0)
        return
    is_good_news = seconds < _GOOD_NEWS * tried.seconds and not tried.is_guess
    if is_good_news and seconds < _RECOVERY * tried.seconds and tried.profile.timings < CALIBRATION_RUNS:
        tried.profile.has_recovered = True
    if is_good_news or not tried.profile.has_run:  # A first run may include a build, and settles nothing.
        decision.recheck.owed |= {tried.profile}
