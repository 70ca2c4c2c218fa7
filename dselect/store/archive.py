"""Carries a model's timings to the store and back."""

import copy
import os
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from dselect.core.selection import Candidate
from dselect.core.task import Task
from dselect.store.keys import key_text
from dselect.store.rows import MOVES, SECOND_LOOK
from dselect.store.store import Store, Timing
from dselect.timing.case import Case
from dselect.timing.curve import cell_of
from dselect.timing.family import Family, split_work
from dselect.timing.profile import Profile
from dselect.timing.series import Series, is_plausible
from dselect.timing.transfers import Links, Route, TransferCurve

# A stored timing is believed for this many calls of its task, over all runs, before it gets a second look.
TRUSTED_CALLS = 512
# A slowdown may have been one bad day, so it is checked much sooner.
_CALLS_AFTER_SLOWDOWN = 16
# One look speaks for one key only. So a timing that has grown this much is stored with no runs, as doubted,
# as are all of a device that has recovered. Each gets a trial where its device would lose by it.
_DOUBTED_GROWTH = 2.0

# Besides one row per key there are these. Their keys are part of the file format, and no call's key is
# spelled like them, since text in a key is quoted.
_ANY_CALL = "any call"
_ANY_CALL_NEAR = "any call near "
_TRANSFER_NEAR = "transfer near "

# After this many calls of a task, a key must recur to be worth a row.
_CALLS_ALL_STORED = 1000

_Rows = dict[str, Timing]


class Archive:
    """The `note_` methods are on every call's path, so rows are made later, on the store's thread."""

    def __init__(self, path: str | os.PathLike[str] | Literal[True], candidates: Sequence[Candidate]) -> None:
        self._labels = _labels(candidates)
        self._store = Store(path)
        self._stored: defaultdict[tuple[str, str, str], _Rows] = defaultdict(dict)
        for row in self._store.timings():
            if is_plausible(row.seconds):
                self._stored[row.task, row.version, row.device][row.key] = row
        self._runs: dict[tuple[Family, Case, Profile], int | None] = {}
        self._moves: dict[tuple[Route, int], TransferCurve] = {}
        self._stored_links: dict[Route, TransferCurve] = {}
        self._behind_slowed_links: set[str] = set()  # By identity.
        self._recovered: weakref.WeakSet[Profile] = weakref.WeakSet()
        self._store.autosave(self._collect)

    def close_with(self, owner: object) -> None:
        """For a policy that is dropped without being closed."""
        weakref.finalize(owner, self._store.stop_autosave).atexit = False

    def close(self) -> None:
        self._store.close()

    def restore_links(self, links: Links) -> None:
        for (task, source, target), rows in self._stored.items():
            for row in rows.values() if task == MOVES else ():
                if len(row.work) == 1:
                    curve = links.by_route.setdefault((source, target), TransferCurve())
                    curve.record(row.work[0], row.seconds, runs=max(row.runs, 2))
        self._stored_links = copy.deepcopy(links.by_route)

    def restore_family(self, family: Family, task: Task) -> None:
        version = "" if task.version is None else key_text(task.version)
        if version is None:
            return
        family.stored_as = task.name, task.version if isinstance(task.version, str) else version
        for profile, rows in self._rows(family):
            for row in rows.values():
                _restore_row(family, profile, row, rows)
            if profile.is_timed:
                look = rows.get(SECOND_LOOK)
                family.rechecks.trust(profile, min(look.runs, TRUSTED_CALLS) if look else TRUSTED_CALLS)

    def restore_case(self, family: Family, case: Case) -> None:
        stored = self._rows(family)
        if not stored or (key := key_text(case.key)) is None:
            return
        for profile, rows in stored:
            row = rows.get(key)
            if row is not None and split_work(row.work or None) == (family.axes, case.work):
                profile.restore(case, _series(row, rows))
                family.relate_sizes(profile, case)

    def note_run(self, family: Family, case: Case, profile: Profile, transfer_bytes: int | None) -> None:
        self._runs[family, case, profile] = transfer_bytes

    def note_move(self, links: Links, route: Route, nbytes: int) -> None:
        self._moves[route, nbytes] = curve = links.by_route[route]
        stored = self._stored_links.get(route)
        if stored and curve.predict(nbytes) > _DOUBTED_GROWTH * stored.predict(nbytes):
            self._behind_slowed_links.update(route)

    def _devices(self, profile: Profile) -> Sequence[str]:
        labels = self._labels[profile.candidate.index]
        return labels if profile.variant is None else [f"{each} with {profile.variant!r}" for each in labels]

    def _rows(self, family: Family) -> list[tuple[Profile, _Rows]]:
        assert family.stored_as is not None
        found = []
        for profile in family.all_profiles():
            choices = (self._stored.get((*family.stored_as, device)) for device in self._devices(profile))
            if rows := next(filter(None, choices), None):
                found.append((profile, rows))
        return found

    def _collect(self) -> list[Timing]:
        """Runs without the policy's lock, so it only pops and reads single values."""
        rows, families = [], set()
        for _ in range(len(self._runs)):
            (family, case, profile), transfer_bytes = self._runs.popitem()
            families.add(family)
            for content in _contents(family, case, profile, transfer_bytes):
                rows += [self._with_doubt(row, profile) for row in self._rows_of(family, profile, *content)]
        for family in families:
            rows += self._second_looks(family)
            rows += self._outdated(family)
        for _ in range(len(self._moves)):
            (route, nbytes), curve = self._moves.popitem()
            rows += [Timing(MOVES, route[0], route[1], *content) for content in _transfer(curve, nbytes)]
        return list({row.subject: row for row in reversed(rows)}.values())

    def _second_looks(self, family: Family) -> Iterator[Timing]:
        """These rows let many short runs count towards a look together."""
        for profile in family.all_profiles():
            calls = family.rechecks.trusted_calls(profile)
            if calls is None:
                has_slowed = profile.has_slowed or profile.candidate.identity in self._behind_slowed_links
                calls = _CALLS_AFTER_SLOWDOWN if has_slowed else TRUSTED_CALLS
            if profile.typical:
                yield from self._rows_of(family, profile, SECOND_LOOK, (), profile.typical.seconds, calls)

    def _with_doubt(self, row: Timing, profile: Profile) -> Timing:
        old = self._stored.get((row.task, row.version, row.device), {}).get(row.key)
        if old is None:
            return row
        has_grown = row.seconds > _DOUBTED_GROWTH * old.seconds
        is_outdated = profile.has_recovered and _DOUBTED_GROWTH * row.seconds > old.seconds
        is_unchecked = not old.runs and row.runs <= 1
        return replace(row, runs=0) if has_grown or is_outdated or is_unchecked else row

    def _outdated(self, family: Family) -> Iterator[Timing]:
        for profile, rows in self._rows(family):
            if profile.has_recovered and profile not in self._recovered:
                self._recovered.add(profile)
                yield from (replace(row, runs=0) for row in rows.values() if row.key != SECOND_LOOK)

    def _rows_of(
        self, family: Family, profile: Profile, key: str, work: tuple[float, ...], seconds: float, runs: int
    ) -> list[Timing]:
        assert family.stored_as is not None
        return [Timing(*family.stored_as, each, key, work, seconds, runs) for each in self._devices(profile)]


_Content = tuple[str, tuple[float, ...], float, int]  # A row's key, work, seconds and runs.


def _labels(candidates: Sequence[Candidate]) -> list[tuple[str, ...]]:
    """The names under which each device is stored, the most specific first.

    Twins share their model's rows, but may differ (a slower slot, a busier host). So each also has rows under
    the name that the user gave it. Default names go by position, which means nothing in the next run.
    """
    models = Counter(candidate.identity for candidate in candidates)
    return [
        (f"{c.identity} as {c.name}", c.identity)
        if models[c.identity] > 1 and c.name != f"{c.kind}{c.index}"
        else (c.identity,)
        for c in candidates
    ]


def _contents(family: Family, case: Case, profile: Profile, transfer_bytes: int | None) -> Iterator[_Content]:
    """Each row that a timing of `case` affects."""
    factor = profile.speed_factor.value
    is_worth_a_row = case.rechecks.calls > 1 or family.rechecks.calls <= _CALLS_ALL_STORED
    if is_worth_a_row and (series := case.series.get(profile)) and (key := key_text(case.key)):
        yield key, family.full_work(case.work), series.seconds * factor, series.runs
    if case.work is None and profile.typical:
        yield _ANY_CALL, (), profile.typical.seconds * factor, profile.typical.runs
    if anchor := profile.curve.anchor_in(case.cell):
        work = family.full_work(anchor.work)
        yield _ANY_CALL_NEAR + _spell_cell(work), work, anchor.series.seconds * factor, anchor.series.runs
    if transfer_bytes is not None and profile.transfers:
        yield from _transfer(profile.transfers, transfer_bytes)


def _transfer(curve: TransferCurve, nbytes: int) -> Iterator[_Content]:
    if anchor := curve.anchor_for(nbytes):
        series = anchor.series
        yield _TRANSFER_NEAR + _spell_cell(anchor.work), (anchor.work[0] - 1,), series.seconds, series.runs


def _spell_cell(work: tuple[float, ...]) -> str:
    return ", ".join(
        f"2^{power}" if amount else "0" for amount, power in zip(work, cell_of(work), strict=True)
    )


def _series(row: Timing, rows: _Rows) -> Series:
    """Doubts wait for the look that follows a slowdown."""
    is_waiting = SECOND_LOOK in rows and 0 < rows[SECOND_LOOK].runs <= _CALLS_AFTER_SLOWDOWN
    return Series(row.seconds, runs=max(row.runs, 1), doubt=1.0 if row.runs or is_waiting else 0.0)


def _restore_row(family: Family, profile: Profile, row: Timing, rows: _Rows) -> None:
    if row.key.startswith(_TRANSFER_NEAR):
        if len(row.work) == 1:
            profile.record_transfer(row.work[0], row.seconds, runs=max(row.runs, 2))
        return
    axes, work = split_work(row.work or None)
    if axes != family.axes or row.key == SECOND_LOOK:
        return
    if profile.typical is None or row.key == _ANY_CALL:
        profile.set_typical(Series(row.seconds, runs=max(row.runs, 2)))
    if work is not None:
        profile.curve.set_anchor(work, _series(row, rows))
