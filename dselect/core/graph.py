"""What a policy that plans ahead sees of the tasks that have not started."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import cast

from dselect.core.ready_queue import ReadyQueue
from dselect.core.record import Record
from dselect.core.selection import READY, WAITING, Candidate, Request
from dselect.core.sorted_set import SortedSet


class Graph:
    """Valid only inside `plan_impl`. Its length is the number of enqueued tasks that have no place yet."""

    def __init__(self, ready: ReadyQueue) -> None:
        self._ready = ready
        self._unplaced: dict[Record, None] = {}
        self._changes: dict[Record, None] = {}
        self._replan_seconds = math.inf

    def __len__(self) -> int:
        return len(self._unplaced)

    def ready(self, on: Collection[Candidate] | None = None) -> Iterator[Request]:
        """The ready enqueued tasks by priority, rank and age; or those that can run `on` one of these."""
        if on is None:
            return self._ready.in_order(True)
        wanted = set(on)
        return (
            self._ready.in_order(True, lambda lane: not wanted.isdisjoint(lane.candidates))
            if on
            else iter(())
        )

    def unplaced(self) -> Sequence[Request]:
        """All enqueued tasks that are waiting or ready, each after its inputs."""
        return list(self._unplaced)

    def changes(self) -> Sequence[Request]:
        """The enqueued tasks that were added, became ready, or ended unplaced since the previous plan."""
        return list(self._changes)

    def held(self, candidate: Candidate) -> SortedSet[Request]:
        """The tasks placed there that can still be moved, in the order in which they would start."""
        return candidate.unstarted

    def set_rank(self, request: Request, rank: float) -> None:
        """Among tasks of one priority, a higher rank goes first. The default is 0."""
        record = cast(Record, request)
        if rank == record.rank or math.isnan(rank):
            return
        record.rank = rank
        if (lane := self._ready.lane_of.get(record)) is not None:
            self._ready.discard(record)
            self._ready.add(record, lane.candidates, lane.is_planned)
        elif record.candidate is not None and hasattr(record, "entry"):
            record.candidate.unstarted.remove(record.entry)
            record.candidate.unstarted.add(record.make_entry())

    def replan_in(self, seconds: float) -> None:
        """Plan again within this time on the back end's clock, even if nothing ends."""
        self._replan_seconds = max(seconds, 0.0)

    def _note(self, record: Record) -> None:
        self._changes[record] = None
        if record.state is WAITING or record.state is READY:
            self._unplaced[record] = None
        else:
            self._unplaced.pop(record, None)
