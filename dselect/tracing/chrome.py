"""Chrome's trace event format, which Perfetto opens: a process per policy, and a thread per row."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from dselect.tracing.layout import Bar, Timeline


def render(timelines: Sequence[Timeline], dropped: int) -> str:
    trace = {
        "traceEvents": list(_events(timelines)),
        "displayTimeUnit": "ms",
        "otherData": {"dropped_tasks": dropped},
    }
    return json.dumps(trace, allow_nan=False, separators=(",", ":")) + "\n"


def _events(timelines: Sequence[Timeline]) -> Iterator[dict[str, Any]]:
    # Perfetto takes a thread whose id equals its process's for the main thread, so no id is used twice.
    first_row = len(timelines) + 1
    for pid, timeline in enumerate(timelines, start=1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": timeline.name}}
        for lane in timeline.lanes:
            rows = lane.rows
            for row in range(rows):
                name = f"{lane.name} #{row + 1}" if row else lane.name
                yield {
                    "ph": "M",
                    "name": "thread_name",
                    "pid": pid,
                    "tid": first_row + row,
                    "args": {"name": name},
                }
            for bar in lane.bars:
                yield {
                    **_slice(bar, timeline.start_seconds, lane.name),
                    "pid": pid,
                    "tid": first_row + bar.row,
                }
            first_row += rows


def _slice(bar: Bar, offset_seconds: float, resource: str) -> dict[str, Any]:
    # A slice ends a nanosecond early, lest rounding make it overlap the next, which viewers reject.
    start_ns = round((offset_seconds + bar.start_seconds) * 1e9)
    end_ns = round((offset_seconds + bar.start_seconds + bar.seconds) * 1e9)
    details = {
        "resource": resource,
        "outcome": bar.outcome,
        "shapes": bar.shapes,
        "seconds": bar.seconds,
        "predicted_seconds": bar.predicted_seconds,
        "queued_seconds": bar.queued_seconds,
        "transfer_seconds": bar.transfer_seconds,
    }
    return {
        "ph": "X",
        "cat": "task",
        "name": bar.task,
        "ts": start_ns / 1000,
        "dur": max(0, end_ns - start_ns - 1) / 1000,
        "args": {name: value for name, value in details.items() if value not in (None, "")},
    }
