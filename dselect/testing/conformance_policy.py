"""The conformance suite for policies. It needs no test framework, no device, and next to no real time."""

import functools
import gc
import itertools
import math
import statistics
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dselect.core.errors import DeviceError, NoResourceError
from dselect.core.policy import DEFERRED, PolicyBase
from dselect.core.submission import Submission
from dselect.core.task import Task
from dselect.testing.conformance import checking, closing, require, require_settled
from dselect.testing.stepped_backend import SteppedBackend, SteppedDevice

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
    if not callable(make_policy):
        raise TypeError(f"check_policy needs a policy's class or a function like it, not {make_policy!r}")
    for check, capacity in itertools.product(_CHECKS, (None, 1)):
        deferred = check is _works_when_initialised_late
        with checking(_name_of(make_policy), "can be made with DEFERRED" if deferred else "can be made"):
            subject = _PolicyUnderTest(make_policy, capacity, deferred, timeout_seconds)
        policy = subject.policy
        with checking(type(policy).__name__, check.__name__), closing(policy, subject.submissions):
            check(subject)
            subject.finish()


def _name_of(make_policy: Callable[..., PolicyBase]) -> str:
    function = make_policy.func if isinstance(make_policy, functools.partial) else make_policy
    return getattr(function, "__name__", type(function).__name__)


class _PolicyUnderTest:
    """One policy on stepped devices, driven by a caller that moves the clock instead of waiting."""

    def __init__(
        self,
        make_policy: Callable[..., PolicyBase],
        capacity: int | None,
        deferred: bool,
        timeout_seconds: float,
    ) -> None:
        self.backend = SteppedBackend()
        # Equal and unhashable, as users' resources may be.
        self.devices = [SteppedDevice(1.0), SteppedDevice(0.4), SteppedDevice(2.5)]
        self.policy = make_policy(
            DEFERRED if deferred else self.devices, backend=self.backend, capacity=capacity
        )
        require(isinstance(self.policy, PolicyBase), f"it gave {self.policy!r}, not a PolicyBase")
        require(
            deferred or any(each.backend is self.backend for each in self.policy.candidates),
            "it ignored `resources` or `backend`: call super().__init__(resources, **options)",
        )
        self.submissions: list[Submission[Any]] = []
        self.retries = 0
        self._timeout_seconds = timeout_seconds
        self.capacity = capacity or math.inf
        self._call_seconds: dict[str, list[float]] = {"try_submit": [], "ending a task": []}

    def submit(self, task: Task | Callable[..., Any], *args: Any) -> Submission[Any]:
        deadline = time.monotonic() + self._timeout_seconds
        naps = iter(VIRTUAL_NAPS)
        while True:
            started = time.perf_counter()
            submission = self.policy.try_submit(task, *args)
            self._call_seconds["try_submit"].append(time.perf_counter() - started)
            if submission is not None:
                self.submissions.append(submission)
                return submission
            self._pass_time(naps, deadline, f"task {len(self.submissions) + 1}", "submit()")

    def enqueue(self, task: Task, *args: Any) -> Submission[Any]:
        self.submissions.append(self.policy.enqueue(task, *args))
        return self.submissions[-1]

    def _pass_time(self, naps: Iterator[float], deadline: float, what: str, waiter: str) -> None:
        if self.backend.held:
            self._step()
        elif (nap := next(naps, None)) is not None:
            self.backend.advance(nap)
        else:  # It may be going by the wall clock.
            require(
                time.monotonic() < deadline,
                f"it refused {what} for {self._timeout_seconds:g} s while every resource was idle, "
                f"so {waiter} would wait for ever",
            )
            self.backend.advance(VIRTUAL_NAPS[-1])
            time.sleep(0.002)

    def burst(self, task: Task | Callable[..., Any], sizes: Iterable[int] = (1, 30, 4, 200)) -> None:
        for size in itertools.islice(itertools.cycle(sizes), TASKS):
            self.submit(task, size)
        self.drain()

    def drain(self) -> None:
        for submission in self.submissions:
            naps, deadline = iter(VIRTUAL_NAPS), time.monotonic() + self._timeout_seconds
            while self.backend.held or not submission.done():
                self._pass_time(naps, deadline, "an enqueued task", "close()")

    def _step(self) -> None:
        started = time.perf_counter()
        self.backend.step()
        self._call_seconds["ending a task"].append(time.perf_counter() - started)

    def finish(self) -> None:
        """What must hold after every check: the policy still takes work, and the counts add up."""
        self.drain()
        last = self.submit(_SIZED, 5)
        self.drain()
        require(last.result(0) == 5, "a task's result was lost")
        placed = sum(each.resource_name is not None for each in self.submissions)
        require_settled(self.policy, placed + self.retries)
        for call, seconds in self._call_seconds.items():
            typical_seconds = statistics.median(seconds)
            require(
                len(seconds) < TASKS or typical_seconds < BLOCKING_SECONDS,
                f"{call} took {typical_seconds * 1000:.0f} ms, but hooks hold the policy's lock: keep them "
                "quick, and return None instead of waiting",
            )


def _echo(device: SteppedDevice, size: int, *_: object) -> int:
    return size


def _task(name: str, implementation: Callable[..., Any] = _echo, **options: Any) -> Task:
    return Task(name, **{"work": lambda size, *_: size, **options}).extend(stepped=implementation)


_SIZED = _task("sized")


def _asks_for_the_reports_that_it_handles(subject: _PolicyUnderTest) -> None:
    handles = type(subject.policy).report_impl is not PolicyBase.report_impl
    require(subject.policy.reports or not handles, "report_impl is never called, because `reports` is empty")


def _places_a_burst_of_mixed_tasks(subject: _PolicyUnderTest) -> None:
    subject.burst(_SIZED)


def _keeps_to_its_capacity(subject: _PolicyUnderTest) -> None:
    for _ in range(len(subject.devices) + 1):
        subject.submit(_SIZED, 10)
        require(
            all(each.in_flight <= subject.capacity for each in subject.policy.candidates),
            "it ignored `capacity`: pass it on to super().__init__",
        )


def _places_one_task_at_a_time(subject: _PolicyUnderTest) -> None:
    for size in range(1, TASKS):  # Keys that never repeat.
        subject.submit(_SIZED, size)
        subject.drain()


def _places_launchers_and_tasks_with_any_kind_of_work(subject: _PolicyUnderTest) -> None:
    subject.burst(_echo)
    subject.burst(_task("no work", work=None))
    subject.burst(_task("tuple of work", work=lambda size: (size**2, size)))
    subject.burst(_SIZED, sizes=[0])


def _chooses_only_among_the_candidates(subject: _PolicyUnderTest) -> None:
    task = _task("picky", accepts=lambda device, size, shunned: "is shunned" if device is shunned else None)
    for shunned in itertools.islice(itertools.cycle(subject.devices), TASKS):
        try:
            subject.submit(task, 10, shunned)
        except NoResourceError:  # Right for a policy that is tied to that resource.
            continue


def _goes_on_after_failures_and_retries(subject: _PolicyUnderTest) -> None:
    def fail(device: SteppedDevice, size: int) -> None:
        raise DeviceError("a staged fault") if size % 2 else ValueError("a staged error")

    subject.burst(_task("failing", fail))
    subject.burst(_task("retried", fail, retries=1))
    subject.retries = TASKS


def _goes_on_after_submits_that_cannot_be_refused(subject: _PolicyUnderTest) -> None:
    def submit_more(device: SteppedDevice, size: int) -> None:
        subject.submissions += [subject.policy.submit(_SIZED, size) for _ in range(TASKS)]

    parent = subject.submit(_task("parent", submit_more), 10)
    subject.drain()
    parent.result(0)


def _goes_on_after_cancellations(subject: _PolicyUnderTest) -> None:
    for _ in range(TASKS):
        subject.submit(_SIZED, 10).cancel()


def _runs_a_graph(subject: _PolicyUnderTest) -> None:
    """Its later tasks have no work or key until their inputs exist, and some have an estimate instead."""
    layer: list[Any] = [1, 30, 4, 200]
    for depth in range(TASKS // len(layer)):
        task = _SIZED.options(priority=depth % 3, work=10 if depth % 2 else None)
        layer = [subject.enqueue(task, size, layer[column - 1]) for column, size in enumerate(layer)]
    subject.drain()
    require([each.result(0) for each in layer] == [1, 30, 4, 200], "a graph's results were lost")


def _goes_on_after_tasks_that_end_without_a_place(subject: _PolicyUnderTest) -> None:
    for root in (_SIZED, _task("failing", lambda device, size: 1 / 0)):
        chain = [subject.enqueue(root, 10)]
        for _ in range(TASKS // 2):
            chain.append(subject.enqueue(_SIZED, 10, chain[-1]))
        chain[TASKS // 4].cancel()
        subject.drain()


def _places_tasks_with_variants(subject: _PolicyUnderTest) -> None:
    subject.burst(_SIZED.extend(stepped={"one": _echo, "other": _echo}))


def _survives_zero_negative_and_non_finite_timings(subject: _PolicyUnderTest) -> None:
    for nonsense in (0.0, -1.0, math.nan, math.inf):
        subject.backend.distort = lambda seconds, nonsense=nonsense: nonsense  # type: ignore[misc]
        subject.burst(_SIZED)


def _works_when_initialised_late(subject: _PolicyUnderTest) -> None:
    subject.policy.initialize(subject.devices)
    subject.burst(_SIZED)


def _keeps_no_argument_alive(subject: _PolicyUnderTest) -> None:
    class Payload:
        pass

    alive: weakref.WeakSet[Payload] = weakref.WeakSet()
    for _ in range(TASKS):
        alive.add(payload := Payload())
        subject.enqueue(_SIZED, subject.submit(_SIZED, 10, payload), payload)
        del payload
    subject.drain()
    if alive:
        gc.collect()
    require(
        not alive, f"it holds the arguments of {len(alive)} finished tasks: keep request.key, not the request"
    )


_CHECKS = (
    _places_a_burst_of_mixed_tasks,
    _asks_for_the_reports_that_it_handles,
    _keeps_to_its_capacity,
    _places_one_task_at_a_time,
    _places_launchers_and_tasks_with_any_kind_of_work,
    _chooses_only_among_the_candidates,
    _goes_on_after_failures_and_retries,
    _goes_on_after_submits_that_cannot_be_refused,
    _goes_on_after_cancellations,
    _runs_a_graph,
    _goes_on_after_tasks_that_end_without_a_place,
    _places_tasks_with_variants,
    _survives_zero_negative_and_non_finite_timings,
    _works_when_initialised_late,
    _keeps_no_argument_alive,
)
