"""Which way runs a class of calls soonest, judged by the times that their caller sees.

A way runs for a whole turn before it is judged. OpenBLAS's threads spin for a tenth of a second after a call,
which slows a kernel on the same cores, and they are slow to spread out again once they have slept. So a
single run that follows its rival's says little.

Time here is the time spent in calls, so a program's pauses do not count. Nothing is locked: threads that
race at worst end a turn early.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

TURN_SECONDS = 0.25  # Twice as long as OpenBLAS spins.
LEAST_RUNS = 4  # In a turn, unless they are so long that noise hardly matters.
MOST_BUILDS = 16  # That a turn excuses. More are a cost of running that way.
LONG_TURN_SECONDS = 1.0
# A slower way gets another turn after this many times what its last one took, doubling up to the most.
LEAST_BACKOFF, MOST_BACKOFF = 8, 256
# And later in proportion to how much slower it was, up to a point: a first run can be far from the usual.
MOST_SLOWDOWN = 4
WORTH_SWITCHING = 0.95
# Of a kernel's time, while OpenBLAS spins: that of one more busy thread on two cores.
CROWDING_LOSS = 1 / 3


class Way(enum.IntEnum):
    NUMPY = enum.auto()
    KERNEL = enum.auto()  # On the host's processor.
    POLICY = enum.auto()  # Over all devices, where there is another processor.


@dataclass(slots=True)
class _WayTimes:
    """How one way has done. A unit time is in seconds per unit of cost."""

    wait_seconds: float  # Of the class's time, before it gets a turn though it is not the fastest.
    ended_seconds: float = 0.0  # The class's time when its last turn ended.
    unit_time: float = math.inf  # The better of its last two turns'.
    last_unit_time: float = math.inf
    backoff: int = LEAST_BACKOFF


class Schedule:
    """What the turns of all classes share."""

    def __init__(self) -> None:
        self.now = 0.0
        self.classes: list[Turns] = []


class Turns:
    """Of one class of calls. `first_turns` has the seconds that they must take before each way is tried."""

    def __init__(self, schedule: Schedule, first_turns: Mapping[Way, float]) -> None:
        self.way: Way | None = None  # None between turns.
        self.spent_seconds = 0.0  # Before this turn.
        self._schedule = schedule
        self._ways = {way: _WayTimes(seconds) for way, seconds in first_turns.items()}
        self._preferred: Way | None = None
        self._load = 0.0  # Cost per second of all classes' time, in the last turn.

        self._unit_times: list[float] = []
        self._builds = 0
        self._seconds = self._cost = self._started_at = 0.0
        self._last_run_at = -math.inf
        self._most_seconds = LONG_TURN_SECONDS
        schedule.classes.append(self)

    def begin(self, is_offered: Callable[[Way], bool]) -> Way:
        """Start the next turn: that of a way which is due for one, or else the fastest's."""
        fastest = self._preferred = self._fastest()
        rivals = (way for way in self._ways if way is not fastest)
        way = next((way for way in rivals if self._is_due(way, is_offered)), fastest or Way.NUMPY)
        self._most_seconds = LONG_TURN_SECONDS
        if way is (fastest or Way.NUMPY):  # It is not on trial, so it stops as soon as another is due.
            due_seconds = min(self._due_seconds(rival) for rival in self._ways if rival is not way)
            self._most_seconds = min(due_seconds - self.spent_seconds, LONG_TURN_SECONDS)
        self._unit_times, self._seconds, self._cost, self._started_at = [], 0.0, 0.0, self._schedule.now
        self._builds, self.way = 0, way
        return way

    def record(self, way: Way, seconds: float, cost: int, has_built: bool = False) -> None:
        if way is not self.way:
            return
        if has_built and self._builds < MOST_BUILDS:
            self._builds += 1
            return
        self._unit_times.append(seconds / cost)
        self._seconds += seconds
        self._cost += cost
        now = self._last_run_at = self._schedule.now = self._schedule.now + seconds
        has_lasted = now - self._started_at >= TURN_SECONDS and len(self._unit_times) >= LEAST_RUNS
        if has_lasted or self._seconds >= self._most_seconds:
            self._end(way, _settled(self._unit_times))

    def record_fault(self, way: Way) -> None:
        self._ways[way].last_unit_time = math.inf
        self._end(way, math.inf)

    def unit_time(self, way: Way) -> float:
        """Infinite until that way has had a turn."""
        return self._ways[way].unit_time

    def is_beside_kernels(self) -> bool:
        """Whether other classes run in the host's kernel in between, which NumPy's threads would slow."""
        return any(other.way is Way.KERNEL for other in self._neighbours())

    def _end(self, way: Way, unit_time: float) -> None:
        self.way = None
        self.spent_seconds += self._seconds
        if elapsed_seconds := self._schedule.now - self._started_at:
            self._load = self._cost / elapsed_seconds
        if way is not Way.NUMPY and self._preferred is None:  # A trial takes as long as this turn, at least.
            numpy = self._ways[Way.NUMPY]
            numpy.wait_seconds = max(numpy.wait_seconds, LEAST_BACKOFF * self._seconds)
        times = self._ways[way]
        times.unit_time, times.last_unit_time = min(unit_time, times.last_unit_time), unit_time
        if way is self._preferred:
            times.backoff = LEAST_BACKOFF
        times.ended_seconds = self.spent_seconds
        times.wait_seconds = times.backoff * max(self._seconds, TURN_SECONDS)
        times.backoff = min(2 * times.backoff, MOST_BACKOFF)

    def _due_seconds(self, way: Way) -> float:
        times, best_unit_time = self._ways[way], min(each.unit_time for each in self._ways.values())
        slowdown = (
            min(times.unit_time / best_unit_time, MOST_SLOWDOWN)
            if best_unit_time and times.unit_time < math.inf
            else 1
        )
        return times.ended_seconds + times.wait_seconds * slowdown

    def _is_due(self, way: Way, is_offered: Callable[[Way], bool]) -> bool:
        if self._due_seconds(way) > self.spent_seconds:
            return False
        if not is_offered(way):
            times = self._ways[way]
            times.ended_seconds, times.wait_seconds = (
                self.spent_seconds,
                min(self.spent_seconds, TURN_SECONDS),
            )
            return False
        return True

    def _fastest(self) -> Way | None:
        unit_times = {
            way: each.unit_time * (WORTH_SWITCHING if way is self._preferred else 1)
            for way, each in self._ways.items()
            if each.unit_time < math.inf
        }
        fastest = min(unit_times, key=unit_times.__getitem__, default=None)
        return (
            Way.KERNEL
            if fastest is Way.NUMPY and Way.KERNEL in unit_times and self._would_crowd()
            else fastest
        )

    def _would_crowd(self) -> bool:
        """Whether the kernels that run in between would lose more than this class gains by going to NumPy."""
        kernel_share = saved_share = 0.0
        for other in self._neighbours():
            if (share := other._share(Way.KERNEL)) < math.inf:
                kernel_share += share
                saved_share += min(other._share(Way.NUMPY) - share, share)
        gained_share = self._share(Way.KERNEL) - self._share(Way.NUMPY)
        return min(saved_share, CROWDING_LOSS * kernel_share) > max(gained_share, 0)

    def _neighbours(self) -> list[Turns]:
        """The classes that have run in the last turn's time."""
        since = self._schedule.now - TURN_SECONDS
        return [other for other in self._schedule.classes if other is not self and other._last_run_at > since]

    def _share(self, way: Way) -> float:
        """Of all classes' time, what this one would take that way."""
        unit_time = self.unit_time(way)
        return self._load * unit_time if unit_time < math.inf else math.inf


def _settled(unit_times: list[float]) -> float:
    """The mean of a turn's later half, less the slowest quarter of those: disturbances only ever add time."""
    later = sorted(unit_times[len(unit_times) // 2 :])
    kept = later[: max(1, len(later) * 3 // 4)]
    return sum(kept) / len(kept) if kept else math.inf
