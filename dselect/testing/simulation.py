"""Simulated devices on a virtual clock, driven through the public back-end interface."""

from __future__ import annotations

import atexit
import heapq
import itertools
import math
import random
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

from dselect.core.alarms import Alarm
from dselect.core.backend import BackendBase
from dselect.core.job import Job
from dselect.core.policy import PolicyBase, Runnable
from dselect.core.submission import Submission
from dselect.testing.simulated_memory import SimulatedMemory

# A waiting `submit` looks again on a timer. Here it does so at doubling gaps between these.
_FIRST_NAP_SECONDS = 0.002
_LONGEST_NAP_SECONDS = 86_400.0

Duration = float | Callable[..., float]


@dataclass(eq=False)
class SimulatedDevice:
    """A device that takes as long as it is told to. `seconds` may be changed while a simulation runs.

    Args:
        name: Its name in the policy.
        seconds: A task's run time, or a function of the task's arguments that gives it. If the function
            raises, the task fails with that error. `math.inf` stalls the task for good.
        concurrency: How many tasks it runs at once.
        silicon: Equal for devices that share a processor. A task takes as many times longer as there are
            such devices busy when it starts.
        identity: Its model and driver, for the tuning store. By default its name.
        transfer_seconds: Like `seconds`, for the time that it takes to get a task there.
        memory: Its own memory, which other devices may share. By default it works in the host's.
    """

    name: str
    seconds: Duration
    _: KW_ONLY
    concurrency: int = 1
    silicon: Hashable = None
    identity: str | None = None
    transfer_seconds: Duration = 0.0
    memory: SimulatedMemory | None = None


class Simulator(BackendBase):
    """A back end for `SimulatedDevice`s. It runs launchers, and tasks with `extend(simulated=f)`.

    Nothing ends unless the clock is moved, so use it from one thread, and `drain` it before closing.
    Leaving `with policy, simulator:` does that.

    Args:
        devices: They become `resources`, a mapping to give to the policy.
        noise: The standard deviation of run times, as a fraction of them.
        seed: Makes the noise repeatable.
    """

    kind = "simulated"

    def __init__(self, devices: Iterable[SimulatedDevice], *, noise: float = 0.0, seed: int = 0) -> None:
        devices = list(devices)
        self.resources = {device.name: device for device in devices}
        if len(self.resources) < len(devices):
            raise ValueError(f"devices need different names, not {[device.name for device in devices]}")
        self._noise = noise
        self._random = random.Random(seed)
        self._seconds = 0.0
        self._queued: defaultdict[SimulatedDevice, deque[Job]] = defaultdict(deque)
        self._running: defaultdict[SimulatedDevice, int] = defaultdict(int)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._alarms: list[tuple[float, int, Alarm]] = []
        self._order = itertools.count()
        for device in devices:
            if isinstance(device.memory, SimulatedMemory):
                device.memory.clock = self
        _simulators.add(self)

    def place(self, policy: PolicyBase, task: Runnable, /, *args: Any, **kwargs: Any) -> Submission[Any]:
        """Like `policy.submit`, but it moves the clock while the policy refuses."""
        nap = _FIRST_NAP_SECONDS
        while (submission := policy.try_submit(task, *args, **kwargs)) is None:
            if self._events and self._events[0][0] <= self._seconds + nap:
                self.step()
            elif nap < _LONGEST_NAP_SECONDS or (self._events and self._events[0][0] < math.inf):
                self.advance(nap)
                nap *= 2
            else:
                raise RuntimeError(f"{type(policy).__name__} refused a task for days, and no other will end")
        return submission

    def step(self) -> bool:
        """Move the clock to the next end of a task or a move. False if none will end."""
        horizon = self._seconds + _LONGEST_NAP_SECONDS
        while self._ring_alarm(horizon if self._next_event_at() == math.inf else self._next_event_at()):
            pass
        if self._next_event_at() == math.inf:
            return False
        self._seconds, _, action = heapq.heappop(self._events)
        action()
        return True

    def call_after(self, seconds: float, action: Callable[[], None]) -> None:
        """Make `action` one of the steps, that far ahead."""
        heapq.heappush(self._events, (self._seconds + seconds, next(self._order), action))

    def advance(self, seconds: float) -> None:
        """Move the clock on by `seconds`."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"the clock can only advance by a finite time from 0, not {seconds!r}")
        target = self._seconds + seconds
        while self._next_event_at() <= target or self._ring_alarm(target):
            if self._next_event_at() <= target:
                self.step()
        self._seconds = target

    def drain(self) -> None:
        """Move the clock until every task has ended. Those stalled or refused for good then fail."""
        while self._events or self._alarms:
            if self.step():
                continue
            if self._events:
                self._events[0] = self._seconds, *self._events[0][1:]
            elif self._alarms:
                error = RuntimeError("the policy refused this task for days, and no other will end")
                heapq.heappop(self._alarms)[-1].discard(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.drain()

    # The back-end interface.

    def accepts(self, resource: Any) -> bool:
        return isinstance(resource, SimulatedDevice)

    def submit(self, resource: SimulatedDevice, job: Job) -> None:
        self._queued[resource].append(job)
        self._start_queued(resource)

    def concurrency(self, resource: SimulatedDevice) -> int:
        return resource.concurrency

    def handover_limit(self, resource: SimulatedDevice) -> int:
        return resource.concurrency

    def memory_space(self, resource: SimulatedDevice) -> SimulatedMemory | None:
        return resource.memory

    def identity(self, resource: SimulatedDevice) -> str:
        return resource.identity or resource.name

    def silicon(self, resource: SimulatedDevice) -> Hashable:
        return resource.silicon

    def read_clock(self) -> float:
        return self.now()

    def now(self) -> float:
        return self._seconds

    def set_alarm(self, seconds: float, alarm: Alarm) -> None:
        heapq.heappush(self._alarms, (self._seconds + seconds, next(self._order), alarm))

    def _next_event_at(self) -> float:
        return self._events[0][0] if self._events else math.inf

    def _ring_alarm(self, until: float) -> bool:
        """Move the clock to the next alarm, and ring it. False if none is needed by then."""
        while self._alarms:
            due_at, _, alarm = self._alarms[0]
            if due_at > until and (self._events or alarm.is_needed):
                break
            heapq.heappop(self._alarms)
            if alarm.is_needed:
                self._seconds = max(self._seconds, due_at)
                alarm.ring()
                return True
            alarm.discard()
        return False

    def _start_queued(self, device: SimulatedDevice) -> None:
        while self._queued[device] and self._running[device] < device.concurrency:
            self._running[device] += 1
            seconds, end = self._run(device, self._queued[device].popleft())
            self.call_after(seconds, partial(self._end, device, end))

    def _end(self, device: SimulatedDevice, end: Callable[[], None]) -> None:
        self._running[device] -= 1
        end()
        self._start_queued(device)

    def _run(self, device: SimulatedDevice, job: Job) -> tuple[float, Callable[[], None]]:
        """Run the job's code now. Returns how long the device is busy, and how the job then ends."""
        try:
            seconds = _evaluate(device.seconds, job) * self._contention(device)
            transfer_seconds = _evaluate(device.transfer_seconds, job)
            result = job.run()
        except BaseException as error:
            return 0.0, partial(job.fail, error)
        if self._noise:
            seconds *= self._random.lognormvariate(-(self._noise**2) / 2, self._noise)
        if seconds == math.inf:
            return seconds, partial(job.fail, TimeoutError(f"the task stalled for good on {device.name!r}"))
        # A zero, negative or NaN time is reported as it is, like a broken timer's, and takes none.
        busy_seconds = (seconds if seconds > 0 else 0.0) + transfer_seconds
        return busy_seconds, partial(job.finish, result, seconds, transfer_seconds=transfer_seconds)

    def _contention(self, device: SimulatedDevice) -> int:
        if device.silicon is None:
            return 1
        return sum(bool(count) for other, count in self._running.items() if other.silicon == device.silicon)


def _evaluate(duration: Duration, job: Job) -> float:
    return duration(*job.args, **job.kwargs) if callable(duration) else duration


def _drain_all() -> None:
    for simulator in list(_simulators):
        simulator.drain()


# Open policies wait for their work at exit, which would be for ever. This hook is newer, so it runs first.
_simulators: weakref.WeakSet[Simulator] = weakref.WeakSet()
getattr(threading, "_register_atexit", atexit.register)(_drain_all)
