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
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

TURN_SECONDS = 0.25  # Twice as long as OpenBLAS spins.
LEAST_RUNS = 3  # In a turn, unless they are so long that noise hardly matters.
LONG_TURN_SECONDS = 1.0
# A slower way gets another turn after this many times what its last one took, doubling up to the most.
LEAST_PATIENCE, MOST_PATIENCE = 8, 256
WORTH_SWITCHING = 0.95
# Of a kernel's time, while OpenBLAS spins: that of one more busy thread on two cores.
CROWDING_LOSS = 1 / 3
MOST_CLASSES = 4096


class Way(enum.Enum):
    NUMPY = enum.auto()
    KERNEL = enum.auto()  # On the host's processor.
    POLICY = enum.auto()  # Over all devices, where there is another processor.


@dataclass(slots=True)
class _Standing:
    """How one way has done. A pace is in seconds per unit of cost."""

    due_seconds: float  # Of the class's time, when it gets its next turn though it is not the fastest.
    pace: float = math.inf
    last_pace: float = math.inf
    turn_seconds: float = TURN_SECONDS
    patience: int = LEAST_PATIENCE


class Turns:
    """Of one class of calls."""

    def __init__(self, schedule: Schedule, first_turns: Mapping[Way, float]) -> None:
        self.way: Way | None = None  # None between turns.
        self._schedule = schedule
        self._standings = {way: _Standing(seconds) for way, seconds in first_turns.items()}
        self._favourite: Way | None = None
        self._spent_seconds = 0.0
        self._interrupt_seconds = math.inf
        self._paces: list[float] = []
        self._turn_seconds = self._turn_started_at = 0.0
        self._recent_cost = self._last_run_at = 0.0

    def begin(self, is_offered: Callable[[Way], bool]) -> Way:
        """Start the next turn: that of a way which is due for one, or else the fastest's."""
        fastest = self._favourite = self._fastest()
        way = next(
            (way for way in self._standings if way is not fastest and self._is_due(way, is_offered)), None
        )
        self._interrupt_seconds = math.inf
        if way is None or (way is Way.NUMPY and fastest is None):  # NumPy's own turns wait for nobody's.
            way = way or fastest or Way.NUMPY
            rivals = [each.due_seconds for rival, each in self._standings.items() if rival is not way]
            self._interrupt_seconds = min(rivals, default=math.inf)
        self._paces, self._turn_seconds, self.way = [], 0.0, way
        return way

    def record(self, way: Way, seconds: float, cost: int) -> None:
        if way is not self.way:
            return
        schedule, paces = self._schedule, self._paces
        paces.append(seconds / cost)
        if len(paces) == 1:
            self._turn_started_at = schedule.now
            if way is not Way.NUMPY:
                return  # It may have waited for a build.
        self._spent_seconds += seconds
        self._turn_seconds += seconds
        self._recent_cost = self.recent_cost + cost
        self._last_run_at = schedule.now = schedule.now + seconds
        has_lasted = schedule.now >= self._turn_started_at + TURN_SECONDS and len(paces) > LEAST_RUNS
        if (
            has_lasted
            or self._turn_seconds >= LONG_TURN_SECONDS
            or self._spent_seconds >= self._interrupt_seconds
        ):
            self._end(way, sorted(paces)[(len(paces) - 1) // 4])  # Disturbances only ever add time.

    def record_fault(self, way: Way) -> None:
        self._standings[way].last_pace = math.inf
        self._end(way, math.inf)

    @property
    def recent_cost(self) -> float:
        """Of its calls in about the last turn's time."""
        return self._recent_cost * math.exp((self._last_run_at - self._schedule.now) / TURN_SECONDS)

    def recent_seconds(self, way: Way) -> float:
        """What those calls would take that way."""
        standing = self._standings.get(way)
        return math.inf if standing is None or standing.pace == math.inf else self.recent_cost * standing.pace

    def _end(self, way: Way, pace: float) -> None:
        standing = self._standings[way]
        standing.pace, standing.last_pace = min(pace, standing.last_pace), pace
        best_pace = min(each.pace for each in self._standings.values())
        slowdown = pace / best_pace if pace < math.inf else 1
        is_trial = way is not self._favourite
        if not is_trial:
            standing.patience = LEAST_PATIENCE
        wait_seconds = standing.patience * slowdown * max(self._turn_seconds, TURN_SECONDS)
        standing.due_seconds = self._spent_seconds + wait_seconds
        if is_trial:
            standing.patience = min(2 * standing.patience, MOST_PATIENCE)
        self.way = None

    def _is_due(self, way: Way, is_offered: Callable[[Way], bool]) -> bool:
        standing, spent_seconds = self._standings[way], self._spent_seconds
        if standing.due_seconds > spent_seconds:
            return False
        if not is_offered(way):
            standing.due_seconds = spent_seconds + min(spent_seconds, TURN_SECONDS)
            return False
        return True

    def _fastest(self) -> Way | None:
        paces = {
            way: each.pace * (WORTH_SWITCHING if way is self._favourite else 1)
            for way, each in self._standings.items()
            if each.pace < math.inf
        }
        fastest = min(paces, key=paces.__getitem__, default=None)
        if fastest is Way.NUMPY and Way.KERNEL in paces and self._schedule.numpy_would_crowd(self):
            return Way.KERNEL
        return fastest


class Schedule:
    """The turns of every class."""

    def __init__(self) -> None:
        self.now = 0.0
        self._classes: dict[Hashable, Turns] = {}

    def turns(self, name: Hashable, first_turns: Mapping[Way, float]) -> Turns:
        """`first_turns` has the seconds that a new class must have taken before each way is tried."""
        turns = self._classes.get(name)
        if turns is None:
            if len(self._classes) >= MOST_CLASSES:
                self._classes.clear()
            turns = self._classes[name] = Turns(self, first_turns)
        return turns

    def numpy_would_crowd(self, turns: Turns) -> bool:
        """Whether the classes that run in between would lose more than this one gains by going to NumPy."""
        kernel_seconds = saved_seconds = 0.0
        for other in list(self._classes.values()):
            if other is not turns and (seconds := other.recent_seconds(Way.KERNEL)) < math.inf:
                kernel_seconds += seconds
                saved_seconds += min(other.recent_seconds(Way.NUMPY) - seconds, seconds)
        gain_seconds = turns.recent_seconds(Way.KERNEL) - turns.recent_seconds(Way.NUMPY)
        return min(saved_seconds, CROWDING_LOSS * kernel_seconds) > max(gain_seconds, 0)
