"""Calls to a scheduler when nothing has happened but time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol

from dselect.core.timers import timers

# A policy may change its mind with time alone, so a refused task is offered again at growing gaps.
FIRST_GAP_SECONDS = 0.002
LONGEST_REAL_GAP_SECONDS = 0.032


class AlarmOwner(Protocol):
    def hear_alarm(self) -> None: ...

    def has_waiting_tasks(self) -> bool: ...

    def fail_ready_tasks(self, error: Exception) -> None: ...


class Alarm:
    """One call that a scheduler has asked for. Ringing it early does no harm."""

    def __init__(self, owner: AlarmOwner, due_at: float) -> None:
        self._owner = owner
        self.due_at = due_at
        """Infinite once it has rung, or an earlier one has taken its place."""

    @property
    def is_needed(self) -> bool:
        """False if no task is waiting for it, so that a simulation need not move its clock for it."""
        return self.due_at < math.inf and self._owner.has_waiting_tasks()

    def ring(self) -> None:
        if self.due_at < math.inf:
            self.due_at = math.inf
            self._owner.hear_alarm()

    def discard(self, error: Exception | None = None) -> None:
        """It will never ring. With `error`, the tasks that wait for a place fail with that."""
        self.due_at = math.inf
        if error is not None:
            self._owner.fail_ready_tasks(error)


SetAlarm = Callable[[float, Alarm], None]


def set_real_alarm(seconds: float, alarm: Alarm) -> None:
    timers.call_in(min(seconds, LONGEST_REAL_GAP_SECONDS), alarm.ring)


class Alarms:
    """Keeps one alarm set on each clock: the earliest that has been asked for."""

    def __init__(self, owner: AlarmOwner) -> None:
        self._owner = owner
        self._earliest: dict[SetAlarm, Alarm] = {}

    def ring_in(self, seconds: float, now: float, set_alarm: SetAlarm) -> None:
        earliest = self._earliest.get(set_alarm)
        if now + seconds < (math.inf if earliest is None else earliest.due_at):
            if earliest is not None:
                earliest.discard()
            alarm = self._earliest[set_alarm] = Alarm(self._owner, now + seconds)
            set_alarm(seconds, alarm)
