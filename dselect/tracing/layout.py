"""Turns a trace's records into lanes of bars that do not overlap."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from numbers import Real

from dselect.core.selection import Candidate
from dselect.tracing.trace import Record, keeps_real_time


@dataclass(frozen=True, slots=True)
class Bar:
    """One attempt at a task. It starts `start_seconds` after its timeline does."""

    task: str
    shapes: str
    row: int
    start_seconds: float
    seconds: float
    queued_seconds: float
    predicted_seconds: float | None
    """For the run and the transfer together."""
    transfer_seconds: float
    outcome: str
    """One of "completed", "cancelled", and "failed: " with the type of the exception."""


@dataclass(frozen=True)
class Lane:
    """One resource's bars, in order of their start, in a row for each task that it ran at once."""

    name: str
    identity: str
    concurrency: int
    bars: list[Bar]

    @property
    def rows(self) -> int:
        return 1 + max((bar.row for bar in self.bars), default=0)

    def utilisation(self, seconds: float) -> float:
        """The share of `seconds` for which the resource's workers were running tasks."""
        available_seconds = seconds * max(self.concurrency, self.rows)
        return sum(bar.seconds for bar in self.bars) / available_seconds if available_seconds else 0.0

    def prediction_error(self) -> float | None:
        """The median of the predictions' errors, relative to the real times."""
        errors = [
            abs(bar.predicted_seconds / (bar.seconds + bar.transfer_seconds) - 1)
            for bar in self.bars
            if bar.predicted_seconds is not None and bar.seconds and bar.outcome == "completed"
        ]
        return statistics.median(errors) if errors else None


@dataclass(frozen=True)
class Timeline:
    """One policy's lanes, from its first submission to the end of its last task."""

    name: str
    start_seconds: float
    """After the start of the whole trace."""
    seconds: float
    lanes: list[Lane]


def arrange(policies: Sequence[tuple[str, Sequence[Candidate]]], records: Sequence[Record]) -> list[Timeline]:
    by_policy: defaultdict[int, list[Record]] = defaultdict(list)
    for record in records:
        by_policy[record.policy_index].append(record)
    starts = {index: min(record.submitted_at for record in own) for index, own in by_policy.items()}
    # A simulation's clock has nothing to do with any other, so its timeline starts at zero.
    real_starts = {index: start for index, start in starts.items() if keeps_real_time(policies[index][1][0])}
    trace_start = min(real_starts.values(), default=0.0)

    timelines = []
    for index, (name, candidates) in enumerate(policies):
        start = starts.get(index, 0.0)
        by_resource: defaultdict[int, list[Record]] = defaultdict(list)
        for record in by_policy[index]:
            by_resource[record.resource_index].append(record)
        lanes = [
            Lane(
                each.name,
                each.identity,
                each.concurrency,
                _bars(by_resource[each.index], start, each.concurrency),
            )
            for each in candidates
        ]
        end = max((record.ended_at for record in by_policy[index]), default=start)
        timelines.append(
            Timeline(name, real_starts.get(index, trace_start) - trace_start, end - start, lanes)
        )
    return timelines


def _bars(records: list[Record], origin: float, concurrency: int) -> list[Bar]:
    """Place each run as late as it can have been.

    A report says how long a task ran, and comes some time after it ended; over a network, long after. So
    work backwards, and move a run earlier where a later one already has its place.
    """
    row_starts: list[float] = []
    bars = []
    for record in reversed(records):
        seconds = min(_duration(record.seconds) or 0.0, record.ended_at - record.submitted_at)
        row = _choose_row(row_starts, record, seconds, concurrency)
        if row == len(row_starts):
            row_starts.append(math.inf)
        start = record.ended_at
        if seconds:
            start = row_starts[row] = min(record.ended_at, row_starts[row]) - seconds
        bars.append(
            Bar(
                task=record.task,
                shapes=", ".join(" x ".join(map(str, shape)) or "scalar" for shape in record.shapes),
                row=row,
                start_seconds=max(0.0, start - origin),
                seconds=seconds,
                queued_seconds=max(0.0, start - record.submitted_at),
                predicted_seconds=_duration(record.predicted_seconds),
                transfer_seconds=_duration(record.transfer_seconds) or 0.0,
                outcome=_describe(record.error_type),
            )
        )
    return sorted(bars, key=lambda bar: bar.start_seconds)


def _choose_row(row_starts: list[float], record: Record, seconds: float, concurrency: int) -> int:
    for row, start in enumerate(row_starts):
        if record.ended_at <= start or not seconds:
            return row
    if len(row_starts) >= concurrency:
        row = max(range(len(row_starts)), key=row_starts.__getitem__)
        # The slack absorbs rounding, where tasks run back to back on a virtual clock.
        if row_starts[row] - seconds >= record.submitted_at - 1e-9:
            return row
    return len(row_starts)


def _duration(value: object) -> float | None:
    """Times come from users' policies and back ends, and may be anything."""
    return float(value) if isinstance(value, Real) and 0 <= float(value) < math.inf else None


def _describe(error_type: type[BaseException] | None) -> str:
    if error_type is None:
        return "completed"
    return "cancelled" if error_type is CancelledError else f"failed: {error_type.__name__}"
