"""When each resource will next be free, as one plan sees it."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

from dselect.core.selection import PLACED, Candidate, Request
from dselect.policies.planning.backlog import Booking
from dselect.policies.planning.schedule import BLIND_WAIT_SECONDS, SWITCH_SECONDS, Schedule, workers

# A back end that takes more jobs than it runs, as one across a network does, gets its next this early.
AHEAD_SECONDS = 0.25


class Timeline:
    def __init__(
        self,
        candidates: Sequence[Candidate],
        schedule: Schedule,
        tails: Mapping[Request, float],
        priority: float,
    ) -> None:
        """`tails` has the path after each enqueued task in flight; `priority` is the first ready task's."""
        self._candidates, self._schedule = candidates, schedule
        self.workers = schedule.workers
        self.has_models = len(schedule.by_identity) > 1
        self.waits: dict[Candidate, float] = {}
        self.idle: dict[Candidate, int] = {}  # Workers that are free now, and that the plan has not used.
        self.path_seconds = 0.0  # The longest that leads on from a task in flight.
        self.has_waited_for_probe = False
        self.refused: set[tuple[Request, Candidate]] = set()  # Choices that could not be carried out.
        self._queue_room: dict[Candidate, int] = {}
        self._least_priority: dict[Candidate, float] = {}  # Where the room is that of a task to overtake.
        self._now = now = schedule.clock.read()

        enqueued = [0] * len(candidates)
        for request, tail in tails.items():
            booking = schedule.bookings[request]
            candidate = booking.forecast.candidate
            if request.priority < priority and request.state is PLACED and candidate.can_take_back:
                above = math.nextafter(request.priority, math.inf)
                self._least_priority[candidate] = max(above, self._least_priority.get(candidate, above))
            else:
                enqueued[candidate.index] += 1
            if tail:
                end = booking.started_at + booking.planned_seconds
                self.path_seconds = max(self.path_seconds, end - now + tail)
        for candidate in candidates:
            wait = self.waits[candidate] = schedule.outlook(candidate, priority)[0]
            if schedule.has_siblings and (blocked := schedule.wait_for_siblings(candidate)) is not None:
                self.waits[candidate] += blocked + SWITCH_SECONDS
                continue
            count = workers(candidate)
            if candidate.in_flight < count:
                self.idle[candidate] = count - candidate.in_flight
            # Callers of `submit` may keep a queue there for good, so enqueued tasks join it in their turn.
            most = count if wait > AHEAD_SECONDS or not _takes_jobs_ahead(candidate) else 2 * count
            room = int(min(most - enqueued[candidate.index], candidate.capacity - candidate.in_flight))
            if (room := room - self.idle.get(candidate, 0)) > 0:
                self._queue_room[candidate] = room

    def is_working(self, candidate: Candidate) -> bool:
        return candidate.in_flight > 0 and not self._schedule.has_stalled(candidate)

    def has_room(self, candidate: Candidate, priority: float) -> bool:
        if candidate in self.idle:
            return True
        return candidate in self._queue_room and priority >= self._least_priority.get(candidate, priority)

    def is_any_open(self) -> bool:
        return bool(self.idle or self._queue_room)

    def note_placed(self, booking: Booking) -> None:
        candidate, seconds = booking.forecast.candidate, booking.planned_seconds
        if candidate not in self.idle and (room := self._queue_room.pop(candidate, 0)) > 1:
            self._queue_room[candidate] = room - 1
        self.lay_out(candidate, seconds, self.waits[candidate] + seconds)
        if self.waits[candidate] > AHEAD_SECONDS:
            self._queue_room.pop(candidate, None)

    def lay_out(self, candidate: Candidate, seconds: float, finish: float) -> None:
        if self.idle.get(candidate, 0) > 1:
            self.idle[candidate] -= 1
        else:
            self.idle.pop(candidate, None)
            self.waits[candidate] = finish - seconds + seconds / workers(candidate)
        for other in self._candidates if self._schedule.has_siblings else ():
            if other.silicon == candidate.silicon and other is not candidate:
                self.idle.pop(other, None)
                self._queue_room.pop(other, None)
                self.waits[other] = max(self.waits[other], finish + SWITCH_SECONDS)

    def is_probing(self, identity: str | None = None) -> bool:
        """Whether a first timing, from this model or from any, is on its way and still worth waiting for."""
        for booking in self._running(identity):
            if booking.forecast.seconds == math.inf:
                is_fresh = self._now - booking.started_at < BLIND_WAIT_SECONDS
                self.has_waited_for_probe |= is_fresh
                return is_fresh
        return False

    def is_running(self, family: Hashable, identity: str) -> bool:
        return any(booking.request.family == family for booking in self._running(identity))

    def _running(self, identity: str | None) -> Iterator[Booking]:
        for candidate in self._candidates if identity is None else self._schedule.by_identity[identity]:
            yield from self._schedule.backlogs[candidate.index].running


def _takes_jobs_ahead(candidate: Candidate) -> bool:
    if candidate.handover_limit is None:
        return not candidate.can_take_back
    return candidate.handover_limit > candidate.concurrency
