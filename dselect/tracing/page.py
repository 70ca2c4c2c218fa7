"""A timeline as one HTML file that needs no network.

Names reach the page in two ways only: escaped, in the markup, and as JSON, which the script shows as text.
"""

import json
from collections.abc import Mapping, Sequence
from html import escape
from importlib.resources import files
from string import Template

from dselect.tracing.bars import MoveBar, TaskBar
from dselect.tracing.layout import LinkLane, ResourceLane, Timeline
from dselect.tracing.waits import Waits, find_waits


def render(timelines: Sequence[Timeline], dropped: Mapping[str, int]) -> str:
    waits = find_waits(timelines)
    lanes: list[dict[str, object]] = []
    for timeline in timelines:
        for lane in timeline.lanes:
            bars = [_bar_fields(bar, waits[bar.id]) for bar in lane.bars]
            lanes.append(
                {"name": lane.name, "offset": timeline.start_seconds, "rows": lane.rows, "bars": bars}
            )
        for link in timeline.links:
            moves = list(map(_move_fields, link.moves))
            lanes.append(
                {"name": link.name, "offset": timeline.start_seconds, "rows": link.rows, "moves": moves}
            )
    data = {"seconds": max((timeline.seconds for timeline in timelines), default=0.0), "lanes": lanes}
    losses = " and ".join(f"{count:,} oldest {kind}" for kind, count in dropped.items() if count)
    return Template(_asset("timeline.html")).substitute(
        style=_asset("timeline.css"),
        script="\n".join(map(_asset, ("timeline.js", "pointer.js"))),
        notice=losses and f"The {losses} were dropped: raise the trace's limit to keep them.",
        timelines="\n".join(map(_timeline_markup, timelines)),
        # Without "<", no name can close the script element that holds the data.
        data=json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _timeline_markup(timeline: Timeline) -> str:
    tasks = sum(len(lane.bars) for lane in timeline.lanes)
    took = f"{timeline.seconds:,.2f} s" if timeline.seconds >= 0.9995 else f"{timeline.seconds * 1000:.3g} ms"
    lanes = "\n".join(
        [_lane_markup(lane, timeline.seconds) for lane in timeline.lanes]
        + [_link_markup(link, timeline.seconds) for link in timeline.links]
    )
    # Outside <bdi>, a right-to-left mark in the name would mirror the figures too.
    heading = f"<bdi>{escape(timeline.name)}</bdi> <small>{_count(tasks, 'task')} in {took}</small>"
    return f"<h2>{heading}</h2>\n{lanes}"


def _lane_markup(lane: ResourceLane, seconds: float) -> str:
    figures = [_count(len(lane.bars), "task"), f"{lane.utilisation(seconds):.0%} utilisation"]
    if (error := lane.prediction_error()) is not None:
        figures.append(f"predictions off by {error:.0%}")
    return (
        f'<div class="lane"><div class="label" title="{escape(lane.identity)}">'
        f"<b>{escape(lane.name)}</b><small>{', '.join(figures)}</small></div><canvas></canvas></div>"
    )


def _link_markup(link: LinkLane, seconds: float) -> str:
    busy = sum(move.seconds for move in link.moves) / (seconds * link.rows) if seconds else 0.0
    size = _size(sum(move.record.nbytes for move in link.moves))
    return (
        f'<div class="lane link"><div class="label"><b><bdi>{escape(link.source)}</bdi> &rarr; '
        f"<bdi>{escape(link.target)}</bdi></b><small>{_count(len(link.moves), 'move')}, {size}, "
        f"{busy:.0%} busy</small></div><canvas></canvas></div>"
    )


def _bar_fields(bar: TaskBar, waits: Waits) -> list[object]:
    """In the order that `timeline.js` reads them. A list takes half the bytes of an object."""
    times = bar.start_seconds, bar.seconds, bar.predicted_seconds, bar.queued_seconds, bar.transfer_seconds
    return [
        bar.id,
        bar.task,
        bar.shapes,
        bar.outcome,
        bar.row,
        *(time and round(time, 8) for time in times),
        *waits,
    ]


def _move_fields(move: MoveBar) -> list[object]:
    times = round(move.start_seconds, 8), round(move.seconds, 8)
    return [move.id, move.name, _size(move.record.nbytes), move.outcome, move.row, *times, move.record.task]


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _size(nbytes: int) -> str:
    for unit, unit_bytes in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= 0.9995 * unit_bytes:
            return f"{float(f'{nbytes / unit_bytes:.3g}'):g} {unit}"
    return f"{nbytes} B"


def _asset(name: str) -> str:
    return files("dselect.tracing").joinpath(name).read_text(encoding="utf-8")
