"""What each task had to wait for before it could start."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dselect.tracing.bars import MoveBar, TaskBar
from dselect.tracing.layout import Timeline


class Waits(NamedTuple):
    """The ids of bars and moves. What the trace did not record is left out."""

    inputs: list[int]
    moves: list[int]
    """Those made for it that began before it did."""
    behind: list[int]
    """The run before it in its row, if that is no input and had not ended when it was placed."""


def find_waits(timelines: Sequence[Timeline]) -> dict[int, Waits]:
    """By the id of each bar. An input may be another policy's task."""
    lanes = [lane for timeline in timelines for lane in timeline.lanes]
    attempts = sorted((bar for lane in lanes for bar in lane.bars), key=lambda bar: bar.record.ended_at)
    last_attempt = {bar.record.order: bar.id for bar in attempts}
    moves_for: defaultdict[int, list[MoveBar]] = defaultdict(list)
    for link in (link for timeline in timelines for link in timeline.links):
        for move in link.moves:
            moves_for[move.record.order].append(move)

    waits = {}
    for lane in lanes:
        latest: dict[int, TaskBar] = {}
        for bar in lane.bars:
            record, before = bar.record, latest.get(bar.row)
            inputs = [last_attempt[order] for order in dict.fromkeys(record.inputs) if order in last_attempt]
            moves = [move.id for move in moves_for[record.order] if move.start_seconds < bar.start_seconds]
            is_behind = before and before.record.ended_at >= record.submitted_at and before.id not in inputs
            waits[bar.id] = Waits(inputs, moves, [before.id] if before and is_behind else [])
            if bar.seconds:
                latest[bar.row] = bar
    return waits
