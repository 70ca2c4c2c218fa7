"""The conformance suite for back ends. It runs small real jobs on a resource that the author supplies."""

import math
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from dselect.core.backend import BackendBase
from dselect.core.policy import PolicyBase
from dselect.core.selection import Candidate, Outcome, Report, Request
from dselect.core.submission import Submission
from dselect.core.task import Task
from dselect.testing.conformance import checking, closing, require, require_settled

# If times included waiting, this many jobs in a row would add up to 3.5 times the time that passed.
QUEUE_DEPTH = 6
NAP_SECONDS = 0.01


def check_backend(backend: BackendBase, resource: Any, *, timeout_seconds: float = 30.0) -> None:
    """Puts a back end through the contract of `BackendBase`, and raises AssertionError at the first breach.

    Args:
        backend: An instance of the back end.
        resource: One resource that it drives. It is left open.
        timeout_seconds: How long one small job may take.
    """
    if not isinstance(backend, BackendBase):
        raise TypeError(f"check_backend needs an instance of a BackendBase subclass, not {backend!r}")
    name = type(backend).__name__
    with checking(name, "describes its resource"):
        _describes_its_resource(backend, resource)
    for check in _CHECKS:
        subject = _BackendUnderTest(backend, resource, timeout_seconds)
        with checking(name, check.__name__), closing(subject.policy, subject.submissions):
            check(subject)
            subject.finish()


class _TimedPolicy(PolicyBase):
    """Takes the one resource, and keeps its TIME reports."""

    def initialize_impl(self) -> None:
        [only] = self.candidates
        self.reports = only.backend.reports(only.target) & Report.TIME
        self.timings: list[float] = []

    def try_select_impl(self, request: Request) -> Candidate:
        return request.candidates[0]

    def report_impl(self, report: Outcome) -> None:
        self.timings.append(math.nan if report.seconds is None else report.seconds)


class _BackendUnderTest:
    def __init__(self, backend: BackendBase, resource: Any, timeout_seconds: float) -> None:
        self.policy = _TimedPolicy([resource], backend=backend)
        self.backend = backend
        self.resource = resource
        self.submissions: list[Submission[Any]] = []
        self._kind = backend.resource_kind(resource)
        self.timeout_seconds = timeout_seconds

    def forms(self, function: Callable[..., Any]) -> list[Any]:
        """The function as a launcher and, where the back end has a kind, as a task."""
        tasks = [Task("conformance").extend(**{self._kind: function})] if self._kind else []
        return [function, *tasks]

    def submit(self, task: Any, *args: Any, **kwargs: Any) -> Submission[Any]:
        submission = self.policy.submit(task, *args, **kwargs)
        self.submissions.append(submission)
        return submission

    def enqueue(self, task: Task, *args: Any, **kwargs: Any) -> Submission[Any]:
        self.submissions.append(self.policy.enqueue(task, *args, **kwargs))
        return self.submissions[-1]

    def ended(self, submission: Submission[Any]) -> Submission[Any]:
        require(
            submission.wait(self.timeout_seconds),
            f"a job did not end in {self.timeout_seconds:g} s: always call job.finish or job.fail",
        )
        return submission

    def finish(self) -> None:
        """What must hold after every check: the resource still works, and the counts add up."""
        self.submit(self.forms(_pair)[-1], 0, second=0)
        for submission in self.submissions:
            self.ended(submission)
        self.submissions[-1].result()
        require_settled(self.policy, sum(each.resource_name is not None for each in self.submissions))


# Jobs are module-level functions, so that they can go to another process. Most get the resource first.


def _pair(*args: Any, second: Any) -> tuple[Any, Any]:
    return args[-1], second


def _nap(*_: Any) -> None:
    time.sleep(NAP_SECONDS)


def _increment(*args: Any) -> Any:
    return args[-1] + 1


def _raise(*_: Any) -> None:
    raise LookupError("a staged error")


def _describes_its_resource(backend: BackendBase, resource: Any) -> None:
    require(backend.accepts(resource), f"accepts({resource!r}) is false")
    for stranger in (None, 0, "text", [], object()):
        backend.accepts(stranger)  # It is asked about every resource of a policy, and must not raise.
    reports, silicon = backend.reports(resource), backend.silicon(resource)
    require(isinstance(reports, Report), f"reports() gave {reports!r}, not Report flags")
    require(isinstance(silicon, Hashable), f"silicon() gave {silicon!r}, which cannot be hashed")
    require(
        not backend.is_fault(LookupError()),
        "is_fault() is true of a task's own error, so a bug in a task would rest a sound device",
    )
    identity = backend.identity(resource)
    require(isinstance(identity, str), f"identity() gave {identity!r}, not text")
    require(
        identity == backend.identity(resource), "identity() changes, so stored timings would never be found"
    )
    address = f"{id(resource):x}"
    require(
        address not in identity, "identity() holds an address, so the next run would not find its timings"
    )
    _TimedPolicy([resource], backend=backend).close()  # A policy checks the rest, such as concurrency().


def _delivers_results(subject: _BackendUnderTest) -> None:
    for task in subject.forms(_pair):
        result = subject.ended(subject.submit(task, "first", second=2)).result()
        require(
            result == ("first", 2), f"the result was {result!r}: pass what job.run() returns to job.finish"
        )


def _runs_each_job_once_on_its_resource(subject: _BackendUnderTest) -> None:
    seen: list[Any] = []
    subject.ended(subject.submit(lambda resource: seen.append(resource))).result()
    require(len(seen) == 1 and seen[0] is subject.resource, f"one launcher was called with each of {seen!r}")


def _delivers_errors(subject: _BackendUnderTest) -> None:
    for task in subject.forms(_raise):
        error = subject.ended(subject.submit(task)).exception()
        require(
            type(error) is LookupError,
            f"a job raised LookupError, but its submission has {error!r}: pass the error itself to job.fail",
        )


def _keeps_the_jobs_of_several_threads_apart(subject: _BackendUnderTest) -> None:
    for task in subject.forms(_pair):
        with ThreadPoolExecutor(4) as callers:
            placed = [callers.submit(subject.submit, task, number, second=None) for number in range(16)]
        for number, submission in enumerate(placed):
            result = subject.ended(submission.result()).result()
            require(result == (number, None), f"job {number} was given the result {result!r}")


def _runs_a_graph(subject: _BackendUnderTest) -> None:
    """Each task but the first is submitted from inside the `job.finish` of the one before."""
    for task in subject.forms(_increment)[1:]:
        last: Any = 0
        for _ in range(QUEUE_DEPTH):
            last = subject.enqueue(task, last)
        require(
            last.wait(subject.timeout_seconds),
            "a chain of tasks did not end: hold no lock that submit needs while you call job.finish",
        )
        require(last.result() == QUEUE_DEPTH, f"a chain of {QUEUE_DEPTH} increments gave {last.result()!r}")
        error = subject.ended(subject.enqueue(task, subject.enqueue(subject.forms(_raise)[-1]))).exception()
        require(type(error) is LookupError, f"the dependent of a task that raised LookupError has {error!r}")


def _moves_arrays_to_its_memory_and_back(subject: _BackendUnderTest) -> None:
    space = subject.backend.memory_space(subject.resource)
    if space is None:
        return
    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    for stranger in (None, 0, "text", [], object()):
        require(not space.holds(stranger), f"its memory space holds {stranger!r}")
    value = space.upload(array)
    require(space.holds(value), "its memory space does not hold what upload() gave")
    require(tuple(value.shape) == array.shape, f"an upload of shape {array.shape} has shape {value.shape}")
    require(np.array_equal(space.download(value), array), "download(upload(array)) differs from the array")


def _times_jobs_without_their_wait(subject: _BackendUnderTest) -> None:
    task = subject.forms(_nap)[-1]
    if not subject.policy.reports or task is _nap:  # Launchers may overlap, on their callers' threads.
        return
    concurrency = subject.policy.candidates[0].concurrency
    started = subject.policy.now()
    for submission in [subject.submit(task) for _ in range(QUEUE_DEPTH * concurrency)]:
        subject.ended(submission).result()
    elapsed, timings = subject.policy.now() - started, subject.policy.timings
    require(all(0 < seconds < math.inf for seconds in timings), f"it timed jobs that sleep at {timings} s")
    require(
        sum(timings) <= 1.5 * elapsed * concurrency,
        f"jobs that took {elapsed:.3g} s, {concurrency} at a time, were timed at {sum(timings):.3g} s: "
        "give seconds, leave out waiting behind other jobs, and check concurrency()",
    )


_CHECKS = (
    _delivers_results,
    _runs_each_job_once_on_its_resource,
    _delivers_errors,
    _keeps_the_jobs_of_several_threads_apart,
    _runs_a_graph,
    _moves_arrays_to_its_memory_and_back,
    _times_jobs_without_their_wait,
)
