"""Carries the model's timings to the tuning store and back. Imported only when a store is asked for."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from dselect.core.selection import Candidate
from dselect.core.task import Task
from dselect.store.keys import key_text
from dselect.store.store import Store, Timing
from dselect.timing.case import Case
from dselect.timing.curve import cell_of
from dselect.timing.family import Family, split_work
from dselect.timing.profile import Profile
from dselect.timing.series import Series, is_plausible

# A warm start believes the store for this many calls before it takes a second look at a slower device.
TRUSTED_CALLS = 512

# Besides one row per key there are these. Their keys are part of the file format, and no call's key is
# spelled like them, since text in a key is quoted.
_ANY_CALL = "any call"
_ANY_CALL_NEAR = "any call near "
_TRANSFER_NEAR = "transfer near "
# After this many calls of a task, a key must recur to be worth a row.
_CALLS_ALL_STORED = 1000

_Rows = dict[str, Timing]


class Archive:
    def __init__(self, path: str | os.PathLike[str] | Literal[True], candidates: Sequence[Candidate]) -> None:
        self._labels = _labels(candidates)
        self._store = Store(path)
        self._stored: defaultdict[tuple[str, str, str], _Rows] = defaultdict(dict)
        present = {label for labels in self._labels for label in labels}
        for row in self._store.timings():
            if row.device in present and is_plausible(row.seconds):
                self._stored[row.task, row.version, row.device][row.key] = row
        self._changed: dict[tuple[Family, Case, int], int | None] = {}
        self._store.autosave(self._collect)

    def close(self) -> None:
        self._store.close()

    def restore_family(self, family: Family, task: Task) -> None:
        version = "" if task.version is None else key_text(task.version)
        if version is None:
            return
        family.stored_as = task.name, task.version if isinstance(task.version, str) else version
        for profile, rows in self._rows(family):
            for row in rows.values():
                _restore_row(family, profile, row)
        if any(profile.is_timed for profile in family.profiles):
            family.trusted_calls = TRUSTED_CALLS

    def restore_case(self, family: Family, case: Case) -> None:
        stored = self._rows(family)
        if not stored or (key := key_text(case.key)) is None:
            return
        for profile, rows in stored:
            row = rows.get(key)
            if row is not None and split_work(row.work or None) == (family.axes, case.work):
                profile.restore(case, row.seconds, row.runs)
                family.relate_sizes(profile, case)

    def note(self, family: Family, case: Case, device: int, transfer_bytes: int | None) -> None:
        """Remember that a timing changed. This is every call's path, so the row is made later."""
        self._changed[family, case, device] = transfer_bytes

    def _rows(self, family: Family) -> list[tuple[Profile, _Rows]]:
        assert family.stored_as is not None
        found = []
        for profile, labels in zip(family.profiles, self._labels, strict=True):
            choices = (self._stored.get((*family.stored_as, label)) for label in labels)
            if rows := next(filter(None, choices), None):
                found.append((profile, rows))
        return found

    def _collect(self) -> list[Timing]:
        """Runs on the store's thread without the policy's lock, so it only pops and reads single values."""
        rows = []
        for _ in range(len(self._changed)):
            (family, case, device), transfer_bytes = self._changed.popitem()
            assert family.stored_as is not None
            for key, work, series, pace in _contents(family, case, family.profiles[device], transfer_bytes):
                seconds, runs = series.seconds * pace, series.runs
                rows += [Timing(*family.stored_as, d, key, work, seconds, runs) for d in self._labels[device]]
        return list({row.subject: row for row in reversed(rows)}.values())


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


def _contents(
    family: Family, case: Case, profile: Profile, transfer_bytes: int | None
) -> Iterator[tuple[str, tuple[float, ...], Series, float]]:
    """The key, work, series and pace of each row that a timing of `case` affects."""
    is_worth_a_row = case.rota.calls > 1 or family.rota.calls <= _CALLS_ALL_STORED
    if is_worth_a_row and (series := case.series.get(profile)) and (key := key_text(case.key)):
        yield key, family.full_work(case.work), series, profile.pace.factor
    if case.work is None and profile.typical:
        yield _ANY_CALL, (), profile.typical, profile.pace.factor
    if anchor := profile.curve.anchor_in(case.cell):
        work = family.full_work(anchor.work)
        yield _ANY_CALL_NEAR + _spell_cell(work), work, anchor.series, profile.pace.factor
    if transfer_bytes is not None and profile.link and (anchor := profile.link.anchor_for(transfer_bytes)):
        yield _TRANSFER_NEAR + _spell_cell(anchor.work), (anchor.work[0] - 1,), anchor.series, 1.0


def _spell_cell(work: tuple[float, ...]) -> str:
    return ", ".join(
        f"2^{power}" if amount else "0" for amount, power in zip(work, cell_of(work), strict=True)
    )


def _restore_row(family: Family, profile: Profile, row: Timing) -> None:
    if row.key.startswith(_TRANSFER_NEAR):
        if len(row.work) == 1:
            profile.record_transfer(row.work[0], row.seconds, runs=max(row.runs, 2))
        return
    axes, work = split_work(row.work or None)
    if axes != family.axes:
        return
    if profile.typical is None or row.key == _ANY_CALL:
        profile.typical = Series(row.seconds, runs=max(row.runs, 2))
    if work is not None:
        profile.curve.set_anchor(work, Series(row.seconds, runs=max(row.runs, 1)))
