"""A timeline as one HTML file that needs no network.

Names reach the page in two ways only: escaped, in the markup, and as JSON, which the script shows as text.
"""

import json
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from string import Template

from dselect.tracing.layout import Bar, Lane, Timeline


def render(timelines: Sequence[Timeline], dropped: int) -> str:
    data = {
        "seconds": max((timeline.seconds for timeline in timelines), default=0.0),
        "lanes": [
            {"rows": lane.rows, "bars": [_bar_fields(bar) for bar in lane.bars]}
            for timeline in timelines
            for lane in timeline.lanes
        ],
    }
    return Template(_asset("timeline.html")).substitute(
        style=_asset("timeline.css"),
        script=_asset("timeline.js"),
        notice=f"The {dropped:,} oldest tasks were dropped: raise the trace's limit to keep them."
        if dropped
        else "",
        timelines="\n".join(map(_timeline_markup, timelines)),
        # Without "<", no name can close the script element that holds the data.
        data=json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _timeline_markup(timeline: Timeline) -> str:
    tasks = sum(len(lane.bars) for lane in timeline.lanes)
    took = f"{timeline.seconds:,.2f} s" if timeline.seconds >= 0.9995 else f"{timeline.seconds * 1000:.3g} ms"
    lanes = "\n".join(_lane_markup(lane, timeline.seconds) for lane in timeline.lanes)
    # Outside <bdi>, a right-to-left mark in the name would mirror the figures too.
    return f"<h2><bdi>{escape(timeline.name)}</bdi> <small>{_count(tasks)} in {took}</small></h2>\n{lanes}"


def _lane_markup(lane: Lane, seconds: float) -> str:
    figures = [_count(len(lane.bars)), f"{lane.utilisation(seconds):.0%} utilisation"]
    if (error := lane.prediction_error()) is not None:
        figures.append(f"predictions off by {error:.0%}")
    return (
        f'<div class="lane"><div class="label" title="{escape(lane.identity)}">'
        f"<b>{escape(lane.name)}</b><small>{', '.join(figures)}</small></div><canvas></canvas></div>"
    )


def _bar_fields(bar: Bar) -> list[object]:
    """In the order that `timeline.js` reads them. A list takes half the bytes of an object."""
    times = bar.start_seconds, bar.seconds, bar.predicted_seconds, bar.queued_seconds, bar.transfer_seconds
    return [bar.task, bar.shapes, bar.outcome, bar.row, *(time and round(time, 8) for time in times)]


def _count(tasks: int) -> str:
    return "1 task" if tasks == 1 else f"{tasks:,} tasks"


def _asset(name: str) -> str:
    return files("dselect.tracing").joinpath(name).read_text(encoding="utf-8")
