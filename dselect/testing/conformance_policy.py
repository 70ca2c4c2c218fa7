"""The conformance suite for policies. It needs no test framework, no device, and next to no real time."""

import gc
import itertools
import math
import statistics
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from dselect.backend import BackendBase
from dselect.errors import DeviceError, NoResourceError
from dselect.job import Job
from dselect.policy import DEFERRED, PolicyBase
from dselect.submission import Submission
from dselect.task import Task
from dselect.testing.conformance import checking, closing, require, require_settled

# Past the learning policies' exploration, and more than a leak of one slot per task can survive.
TASKS = 32
# A decision takes microseconds. Even on a busy machine, the median is this long only if a hook sleeps.
BLOCKING_SECONDS = 0.005
# The virtual wait of an idle, refused caller doubles, from a millisecond to about a minute a step.
VIRTUAL_NAPS = tuple(0.001 * 2**step for step in range(17))


def check_policy(make_policy: Callable[..., PolicyBase], *, timeout_seconds: float = 5.0) -> None:
    """Puts a policy through the contract of `PolicyBase`, and raises AssertionError at the first breach.

    Args:
        make_policy: The policy's class, or a function like it. It is called once for each check, as
            `make_policy(resources, backend=..., capacity=...)`, for three simulated resources.
        timeout_seconds: How long in real time the policy may refuse while all its resources are idle.
    """
    for check, capacity in itertools.product(_CHECKS, (None, 1)):
        bench = _Bench()
        # Equal and unhashable, as users' resources may be.
        devices = [_Device(1.0), _Device(0.4), _Device(2.5)]
        deferred = check is _works_when_initialised_late
        policy = make_policy(DEFERRED if deferred else devices, backend=bench, capacity=capacity)
        trial = _Trial(policy, bench, devices, timeout_seconds)
        with checking(policy, check.__name__.lstrip("_")), closing(policy, trial.submissions):
            check(trial)
            trial.finish()


@dataclass(eq=False)
class _Device:
    slowness: float
    free_at: float = 0.0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Device)


class _Bench(BackendBase):
    """Holds jobs until `step` ends them on a virtual clock. A job's first argument is its size.

    Unlike `Simulator`, it takes equal resources, lets jobs be cancelled, and can report false times.
    """

    kind = "bench"
    _queues_tasks = True

    def __init__(self) -> None:
        self.clock = 0.0
        self.held: list[tuple[float, float, Job]] = []
        self.distort: Callable[[float], float] = lambda seconds: seconds

    def accepts(self, resource: Any) -> bool:
        return isinstance(resource, _Device)

    def read_clock(self) -> float:
        return self.clock

    def submit(self, resource: _Device, job: Job) -> None:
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


class _Trial:
    """One policy on the bench, driven by a caller that moves the clock instead of waiting."""

    def __init__(
        self, policy: PolicyBase, bench: _Bench, devices: list[_Device], timeout_seconds: float
    ) -> None:
        self.policy = policy
        self.bench = bench
        self.devices = devices
        self.submissions: list[Submission[Any]] = []
        self.retries = 0
        self._timeout_seconds = timeout_seconds
        self._call_seconds: list[float] = []

    def submit(self, task: Task | Callable[..., Any], *args: Any) -> Submission[Any]:
        deadline = time.monotonic() + self._timeout_seconds
        naps = iter(VIRTUAL_NAPS)
        while True:
            started = time.perf_counter()
            submission = self.policy.try_submit(task, *args)
            self._call_seconds.append(time.perf_counter() - started)
            if submission is not None:
                self.submissions.append(submission)
                return submission
            if self.bench.held:
                self.bench.step()
            elif (nap := next(naps, None)) is not None:
                self.bench.clock += nap
            else:  # It may be going by the wall clock.
                require(
                    time.monotonic() < deadline,
                    f"it refused task {len(self.submissions) + 1} for {self._timeout_seconds:g} s while "
                    "every resource was idle, so submit() would wait for ever",
                )
                self.bench.clock += VIRTUAL_NAPS[-1]
                time.sleep(0.002)

    def burst(self, task: Task | Callable[..., Any], sizes: Iterable[int] = (1, 30, 4, 200)) -> None:
        for size in itertools.islice(itertools.cycle(sizes), TASKS):
            self.submit(task, size)
        self.drain()

    def drain(self) -> None:
        while self.bench.held:
            self.bench.step()

    def finish(self) -> None:
        """What must hold after every check: the policy still takes work, and the counts add up."""
        self.drain()
        last = self.submit(_SIZED, 5)
        self.drain()
        require(last.result(0) == 5, "a task's result was lost")
        require_settled(self.policy, len(self.submissions) + self.retries)
        typical_seconds = statistics.median(self._call_seconds)
        require(
            len(self._call_seconds) < TASKS or typical_seconds < BLOCKING_SECONDS,
            f"try_submit took {typical_seconds * 1000:.0f} ms: in a hook, return None instead of waiting",
        )


def _echo(device: _Device, size: int, *_: object) -> int:
    return size


def _task(name: str, implementation: Callable[..., Any] = _echo, **options: Any) -> Task:
    return Task(name, **{"work": lambda size, *_: size, **options}).extend(bench=implementation)


_SIZED = _task("sized")


def _asks_for_the_reports_that_it_handles(trial: _Trial) -> None:
    handles = type(trial.policy).report_impl is not PolicyBase.report_impl
    require(trial.policy.reports or not handles, "report_impl is never called, because `reports` is empty")


def _places_a_burst_of_mixed_tasks(trial: _Trial) -> None:
    trial.burst(_SIZED)


def _places_one_task_at_a_time(trial: _Trial) -> None:
    for size in range(1, TASKS):  # Keys that never repeat.
        trial.submit(_SIZED, size)
        trial.drain()


def _places_launchers_and_tasks_with_any_kind_of_work(trial: _Trial) -> None:
    trial.burst(_echo)
    trial.burst(_task("no work", work=None))
    trial.burst(_task("tuple of work", work=lambda size: (size**2, size)))
    trial.burst(_SIZED, sizes=[0])


def _chooses_only_among_the_candidates(trial: _Trial) -> None:
    task = _task("picky", accepts=lambda device, size, shunned: "is shunned" if device is shunned else None)
    for shunned in itertools.islice(itertools.cycle(trial.devices), TASKS):
        try:
            trial.submit(task, 10, shunned)
        except NoResourceError:  # Right for a policy that is tied to that resource.
            continue


def _goes_on_after_failures_and_retries(trial: _Trial) -> None:
    def fail(device: _Device, size: int) -> None:
        raise DeviceError("a staged fault") if size % 2 else ValueError("a staged error")

    trial.burst(_task("failing", fail))
    trial.burst(_task("retried", fail, retries=1))
    trial.retries = TASKS


def _goes_on_after_cancellations(trial: _Trial) -> None:
    for _ in range(TASKS):
        trial.submit(_SIZED, 10).cancel()


def _survives_zero_negative_and_non_finite_timings(trial: _Trial) -> None:
    for nonsense in (0.0, -1.0, math.nan, math.inf):
        trial.bench.distort = lambda seconds, nonsense=nonsense: nonsense  # type: ignore[misc]
        trial.burst(_SIZED)


def _works_when_initialised_late(trial: _Trial) -> None:
    trial.policy.initialize(trial.devices)
    trial.burst(_SIZED)


def _keeps_no_argument_alive(trial: _Trial) -> None:
    class Payload:
        pass

    alive: weakref.WeakSet[Payload] = weakref.WeakSet()
    for _ in range(TASKS):
        alive.add(payload := Payload())
        trial.submit(_SIZED, 10, payload)
        del payload
    trial.drain()
    if alive:
        gc.collect()
    require(
        not alive, f"it holds the arguments of {len(alive)} finished tasks: keep request.key, not the request"
    )


_CHECKS = (
    _asks_for_the_reports_that_it_handles,
    _places_a_burst_of_mixed_tasks,
    _places_one_task_at_a_time,
    _places_launchers_and_tasks_with_any_kind_of_work,
    _chooses_only_among_the_candidates,
    _goes_on_after_failures_and_retries,
    _goes_on_after_cancellations,
    _survives_zero_negative_and_non_finite_timings,
    _works_when_initialised_late,
    _keeps_no_argument_alive,
)
