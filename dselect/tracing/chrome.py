"""Chrome's trace event format, which Perfetto opens: a process per policy, and a thread per row."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dselect.tracing.bars import MoveBar, TaskBar
from dselect.tracing.layout import LinkLane, ResourceLane, Timeline
from dselect.tracing.waits import Waits, find_waits

Event = dict[str, Any]


def render(timelines: Sequence[Timeline], dropped: Mapping[str, int]) -> str:
    waits = find_waits(timelines)
    events = list(_events(timelines, waits))
    trace = {
        "traceEvents": [*events, *_flows(events, waits)],
        "displayTimeUnit": "ms",
        "otherData": {
            f"dropped_{kind}": count for kind, count in dropped.items() if count or kind == "tasks"
        },
    }
    return json.dumps(trace, allow_nan=False, separators=(",", ":")) + "\n"


def _events(timelines: Sequence[Timeline], waits: Mapping[int, Waits]) -> Iterator[Event]:
    # Perfetto takes a thread whose id equals its process's for the main thread, so no id is used twice.
    first_row = len(timelines) + 1
    for pid, timeline in enumerate(timelines, start=1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": timeline.name}}
        tracks: list[ResourceLane | LinkLane] = [*timeline.lanes, *timeline.links]
        for track in tracks:
            rows = track.rows
            for row in range(rows):
                name = f"{track.name} #{row + 1}" if row else track.name
                yield {
                    "ph": "M",
                    "name": "thread_name",
                    "pid": pid,
                    "tid": first_row + row,
                    "args": {"name": name},
                }
            for item, event in _described(track, waits):
                yield {
                    **event,
                    **_times(item, timeline.start_seconds),
                    "pid": pid,
                    "tid": first_row + item.row,
                }
            first_row += rows


def _described(
    track: ResourceLane | LinkLane, waits: Mapping[int, Waits]
) -> Iterator[tuple[TaskBar | MoveBar, Event]]:
    if isinstance(track, LinkLane):
        for move in track.moves:
            details = {
                "id": move.id,
                "source": track.source,
                "target": track.target,
                "bytes": move.record.nbytes,
                "task": move.record.task,
                "outcome": move.outcome,
                "seconds": move.seconds,
            }
            yield move, {"ph": "X", "cat": "move", "name": move.name, "args": details}
        return
    for bar in track.bars:
        details = {
            "id": bar.id,
            "resource": track.name,
            "outcome": bar.outcome,
            "shapes": bar.shapes,
            "seconds": bar.seconds,
            "predicted_seconds": bar.predicted_seconds,
            "queued_seconds": bar.queued_seconds,
            "transfer_seconds": bar.transfer_seconds,
            **waits[bar.id]._asdict(),
        }
        known = {name: value for name, value in details.items() if value not in (None, "", [])}
        yield bar, {"ph": "X", "cat": "task", "name": bar.task, "args": known}


def _times(item: TaskBar | MoveBar, offset_seconds: float) -> Event:
    # A slice ends a nanosecond early, lest rounding make it overlap the next, which viewers reject.
    start_ns = round((offset_seconds + item.start_seconds) * 1e9)
    end_ns = round((offset_seconds + item.start_seconds + item.seconds) * 1e9)
    return {"ts": start_ns / 1000, "dur": max(0, end_ns - start_ns - 1) / 1000}


def _flows(events: list[Event], waits: Mapping[int, Waits]) -> Iterator[Event]:
    """An arrow to each task from each of its inputs and moves. Each end binds to the slice around it."""
    slices = {event["args"]["id"]: event for event in events if event["ph"] == "X"}
    flow_ids = itertools.count(1)
    for target, awaited in waits.items():
        for source in (*awaited.inputs, *awaited.moves):
            flow = {"cat": "wait", "name": "waited for", "id": next(flow_ids), "bp": "e"}
            for phase, end in (("s", slices[source]), ("f", slices[target])):
                yield {
                    **flow,
                    "ph": phase,
                    "pid": end["pid"],
                    "tid": end["tid"],
                    "ts": end["ts"] + end["dur"] / 2,
                }
