"""The one queue in which ready tasks wait for a place: callers', retries and enqueued ones."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator

from dselect.core.record import Record
from dselect.core.selection import Candidate
from dselect.core.sorted_set import SortedSet


class Lane:
    """The tasks that wait for the same resources. While those are full, none of them is looked at."""

    __slots__ = ("candidates", "is_planned", "records")

    def __init__(self, candidates: tuple[Candidate, ...], is_planned: bool) -> None:
        self.candidates = candidates
        self.is_planned = is_planned
        """Whether the policy says when they are offered."""
        self.records: SortedSet[Record] = SortedSet()


class ReadyQueue:
    """The caller holds the policy's lock."""

    def __init__(self) -> None:
        self.lane_of: dict[Record, Lane] = {}
        self._lanes: dict[tuple[tuple[Candidate, ...], bool], Lane] = {}

    def add(self, record: Record, candidates: tuple[Candidate, ...], is_planned: bool = False) -> None:
        if (lane := self._lanes.get((candidates, is_planned))) is None:
            lane = self._lanes[candidates, is_planned] = Lane(candidates, is_planned)
        lane.records.add(record.make_entry())
        self.lane_of[record] = lane

    def discard(self, record: Record) -> None:
        if (lane := self.lane_of.pop(record, None)) is not None:
            lane.records.remove(record.entry)
            del record.entry
            if not lane.records:
                del self._lanes[lane.candidates, lane.is_planned]

    def lanes(self, is_planned: bool) -> list[Lane]:
        return [lane for lane in self._lanes.values() if lane.is_planned is is_planned]

    def highest_priority(self, lanes: Iterable[Lane] | None = None) -> float:
        firsts = [lane.records.first()[1] for lane in (self._lanes.values() if lanes is None else lanes)]
        return max([record.priority for record in firsts], default=float("-inf"))

    def in_order(self, lanes: Iterable[Lane], closed: set[Lane] | None = None) -> Iterator[Record]:
        """Lazily, while the queue changes. A lane that the reader adds to `closed` gives no more."""
        heads = [(lane.records.first(), lane) for lane in lanes if lane.records]
        heapq.heapify(heads)
        while heads:
            entry, lane = heads[0]
            if self.lane_of.get(entry[1]) is lane:
                yield entry[1]
            if (closed and lane in closed) or (following := lane.records.after(entry)) is None:
                heapq.heappop(heads)
            else:
                heapq.heapreplace(heads, (following, lane))
