"""The one queue in which ready tasks wait for a place: callers', retries and enqueued ones."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator

from dselect.core.record import Record
from dselect.core.selection import Candidate
from dselect.core.sorted_set import Entry, SortedSet

# A refusal stops its whole lane, so tasks of different names get lanes of their own while there are few.
_MOST_LANES_BY_NAME = 16

_LaneKey = tuple[tuple[Candidate, ...], bool, str | None]


class Lane:
    """The tasks that wait for the same resources. While those are full, only the first is looked at."""

    __slots__ = ("candidates", "is_planned", "name", "records")

    def __init__(self, candidates: tuple[Candidate, ...], is_planned: bool, name: str | None) -> None:
        self.candidates = candidates
        self.name = name
        self.is_planned = is_planned
        """Whether the policy says when they are offered."""
        self.records: SortedSet[Record] = SortedSet()


class ReadyQueue:
    """The caller holds the policy's lock."""

    def __init__(self) -> None:
        self.lane_of: dict[Record, Lane] = {}
        self.unplanned_count = 0
        self._lanes: dict[_LaneKey, Lane] = {}
        self._heads: tuple[SortedSet[Record], SortedSet[Record]] = SortedSet(), SortedSet()
        """The first of each lane, by `is_planned`."""

    def add(self, record: Record, candidates: tuple[Candidate, ...], is_planned: bool = False) -> None:
        entry, heads = record.make_entry(), self._heads[is_planned]
        key: _LaneKey = candidates, is_planned, None if is_planned else record.name
        if len(self._lanes) >= _MOST_LANES_BY_NAME and key not in self._lanes:
            key = candidates, is_planned, None
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = Lane(*key)
            heads.add(entry)
        elif entry < (head := lane.records.first()):
            heads.remove(head)
            heads.add(entry)
        lane.records.add(entry)
        self.lane_of[record] = lane
        self.unplanned_count += not is_planned

    def discard(self, record: Record) -> None:
        if (lane := self.lane_of.pop(record, None)) is None:
            return
        entry, heads = record.entry, self._heads[lane.is_planned]
        del record.entry
        self.unplanned_count -= not lane.is_planned
        was_head = lane.records.first() is entry
        lane.records.remove(entry)
        if was_head:
            heads.remove(entry)
            if lane.records:
                heads.add(lane.records.first())
            else:
                del self._lanes[lane.candidates, lane.is_planned, lane.name]

    def first(self, is_planned: bool) -> Record | None:
        heads = self._heads[is_planned]
        return heads.first()[1] if heads else None

    def in_order(self, is_planned: bool, is_open: Callable[[Lane], bool] | None = None) -> Iterator[Record]:
        """Lazily, while the queue changes. A lane gives no more once it is not open."""
        heads = self._heads[is_planned]
        behind: list[Entry[Record]] = []  # The next of each lane that has been read from.
        entry = heads.first() if heads else None
        while entry is not None:
            lane = self.lane_of.get(record := entry[1])
            if lane is not None and record.entry is entry and (is_open is None or is_open(lane)):
                yield record
                if (following := lane.records.after(entry)) is not None:
                    heapq.heappush(behind, following)
            while behind and behind[0][0] <= entry[0]:
                heapq.heappop(behind)
            entry = heads.after(entry)
            if behind and (entry is None or behind[0][0] < entry[0]):
                entry = behind[0]
