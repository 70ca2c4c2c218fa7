"""The resources and the back end on which the conformance suite runs a policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dselect.core.alarms import Alarm
from dselect.core.backend import BackendBase
from dselect.core.job import Job


@dataclass(eq=False)
class SteppedDevice:
    slowness: float
    free_at: float = 0.0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SteppedDevice)


class SteppedBackend(BackendBase):
    """Holds jobs until `step` ends them on a virtual clock. A job's first argument is its size.

    Unlike `Simulator`, it takes equal resources, lets jobs be cancelled, and can report false times.
    """

    kind = "stepped"
    claims_jobs = True

    def __init__(self) -> None:
        self.clock = 0.0
        self.held: list[tuple[float, float, Job]] = []
        self._alarms: list[Alarm] = []
        self.distort: Callable[[float], float] = lambda seconds: seconds

    def accepts(self, resource: Any) -> bool:
        return isinstance(resource, SteppedDevice)

    def read_clock(self) -> float:
        return self.clock

    def set_alarm(self, seconds: float, alarm: Alarm) -> None:
        self._alarms.append(alarm)

    def advance(self, seconds: float) -> None:
        self.clock += seconds
        alarms, self._alarms = self._alarms, []
        for alarm in alarms:
            alarm.ring()

    def submit(self, resource: SteppedDevice, job: Job) -> None:
        seconds = 0.001 * job.args[0] * resource.slowness
        resource.free_at = max(resource.free_at, self.clock) + seconds
        self.held.append((resource.free_at, seconds, job))

    def step(self) -> None:
        self.held.sort(key=lambda held: held[0])
        ends_at, seconds, job = self.held.pop(0)
        if job.ended:  # Cancelled.
            return
        self.clock = max(self.clock, ends_at)
        try:
            result = job.run()
        except Exception as error:
            job.fail(error)
        else:
            job.finish(result, self.distort(seconds))
