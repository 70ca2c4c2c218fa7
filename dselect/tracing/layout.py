"""Turns a trace's records into timelines: a lane for each resource, and for each link that was used."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dselect.core.selection import Candidate
from dselect.tracing.bars import MoveBar, TaskBar, place_moves, place_runs
from dselect.tracing.records import MoveRecord, TaskRecord, keeps_real_time


@dataclass(frozen=True)
class ResourceLane:
    """One resource's bars, in order of their start, in a row for each task that it ran at once."""

    name: str
    identity: str
    concurrency: int
    bars: list[TaskBar]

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
class LinkLane:
    """The moves from one memory to another, in order of their start."""

    source: str
    target: str
    moves: list[MoveBar]

    @property
    def name(self) -> str:
        return f"{self.source} \N{RIGHTWARDS ARROW} {self.target}"

    @property
    def rows(self) -> int:
        return 1 + max(move.row for move in self.moves)


@dataclass(frozen=True)
class Timeline:
    """One policy's lanes and links, from its first task or move to the end of its last."""

    name: str
    start_seconds: float
    """After the start of the whole trace."""
    seconds: float
    lanes: list[ResourceLane]
    links: list[LinkLane]


def arrange(
    policies: Sequence[tuple[str, Sequence[Candidate]]],
    records: Sequence[TaskRecord],
    moves: Sequence[MoveRecord],
) -> list[Timeline]:
    spans: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)
    by_resource: defaultdict[tuple[int, int], list[TaskRecord]] = defaultdict(list)
    by_policy: defaultdict[int, list[MoveRecord]] = defaultdict(list)
    for record in records:
        by_resource[record.policy_index, record.resource_index].append(record)
        spans[record.policy_index].append((record.submitted_at, record.ended_at))
    for move in moves:
        by_policy[move.policy_index].append(move)
        spans[move.policy_index].append((move.started_at, move.ended_at))
    starts = {index: min(own)[0] for index, own in spans.items()}
    # A simulation's clock has nothing to do with any other, so its timeline starts at zero.
    real_starts = {index: start for index, start in starts.items() if keeps_real_time(policies[index][1][0])}
    trace_start = min(real_starts.values(), default=0.0)

    timelines, ids = [], itertools.count()
    for index, (name, candidates) in enumerate(policies):
        start = starts.get(index, 0.0)
        end = max((ended_at for _, ended_at in spans[index]), default=start)
        lanes = []
        for each in candidates:
            bars = place_runs(by_resource[index, each.index], start, each.concurrency, ids)
            lanes.append(ResourceLane(str(each.name), each.identity, each.concurrency, bars))
        offset = real_starts.get(index, trace_start) - trace_start
        timelines.append(Timeline(name, offset, end - start, lanes, _links(by_policy[index], start, ids)))
    return timelines


def _links(moves: list[MoveRecord], origin: float, ids: Iterator[int]) -> list[LinkLane]:
    by_ends: defaultdict[tuple[str | None, str | None], list[MoveRecord]] = defaultdict(list)
    for move in moves:
        by_ends[move.source, move.target].append(move)
    # Each device's two directions stand together, inward first.
    ends = sorted(by_ends, key=lambda ends: (ends[0] or ends[1] or "", ends[0] is not None, ends[1] or ""))
    return [
        LinkLane(source or "host", target or "host", place_moves(by_ends[source, target], origin, ids))
        for source, target in ends
    ]
