"""Places the runs on one resource, or the moves on one link, in rows where they do not overlap."""

import math
from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from numbers import Real

from dselect.tracing.records import MoveRecord, TaskRecord


@dataclass(frozen=True, slots=True)
class TaskBar:
    """One attempt at a task. It starts `start_seconds` after its timeline does."""

    id: int
    """Unique among the bars and moves of a trace."""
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
    record: TaskRecord

    @property
    def end_seconds(self) -> float:
        return self.start_seconds + self.seconds


@dataclass(frozen=True, slots=True)
class MoveBar:
    """One array crossing a link."""

    id: int
    row: int
    start_seconds: float
    seconds: float
    outcome: str
    record: MoveRecord

    @property
    def end_seconds(self) -> float:
        return self.start_seconds + self.seconds

    @property
    def name(self) -> str:
        return "eviction" if self.record.is_eviction else "move"


def place_runs(
    records: list[TaskRecord], origin: float, concurrency: int, ids: Iterator[int]
) -> list[TaskBar]:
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
            TaskBar(
                id=next(ids),
                task=record.task,
                shapes=", ".join(" x ".join(map(str, shape)) or "scalar" for shape in record.shapes),
                row=row,
                start_seconds=max(0.0, start - origin),
                seconds=seconds,
                queued_seconds=max(0.0, start - record.submitted_at),
                predicted_seconds=_duration(record.predicted_seconds),
                transfer_seconds=_duration(record.transfer_seconds) or 0.0,
                outcome=_describe(record.error_type),
                record=record,
            )
        )
    return sorted(bars, key=lambda bar: bar.start_seconds)


def place_moves(records: list[MoveRecord], origin: float, ids: Iterator[int]) -> list[MoveBar]:
    """A move's own times are known. Two overlap only where tasks make them on their own threads."""
    row_ends: list[float] = []
    moves = []
    for record in sorted(records, key=lambda record: record.started_at):
        row = next((row for row, end in enumerate(row_ends) if end <= record.started_at), len(row_ends))
        row_ends[row : row + 1] = [record.ended_at]
        seconds = _duration(record.ended_at - record.started_at) or 0.0
        moves.append(
            MoveBar(next(ids), row, record.started_at - origin, seconds, _describe(record.error_type), record)
        )
    return moves


def _choose_row(row_starts: list[float], record: TaskRecord, seconds: float, concurrency: int) -> int:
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
