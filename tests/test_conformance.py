import functools
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pyopencl as cl
import pytest

import dselect as ds
from dselect.core.backend import backend_for
from dselect.testing import check_backend, check_policy


@pytest.mark.parametrize(
    "make_policy",
    [
        ds.FixedResourcePolicy,
        functools.partial(ds.FixedResourcePolicy, index=2),
        ds.RoundRobinPolicy,
        ds.DynamicLoadPolicy,
        ds.AutoTunePolicy,
        functools.partial(ds.AutoTunePolicy, resample_seconds=0.1),
        ds.EarliestFinishPolicy,
    ],
)
def test_our_policies_conform(make_policy):
    check_policy(make_policy)


class First(ds.PolicyBase):
    def try_select_impl(self, request):
        return request.candidates[0]


class GoesByTheWallClock(First):
    def initialize_impl(self):
        self.not_before = time.monotonic() + 0.01

    def try_select_impl(self, request):
        return request.candidates[0] if time.monotonic() > self.not_before else None


def test_a_policy_may_go_by_the_wall_clock():
    check_policy(GoesByTheWallClock)


class NeverChooses(ds.PolicyBase):
    def try_select_impl(self, request):
        return None


class IgnoresTheCandidates(ds.PolicyBase):
    def try_select_impl(self, request):
        return self.candidates[0]


class ReturnsTheResource(ds.PolicyBase):
    def try_select_impl(self, request):
        return request.candidates[0].resource


class HashesResources(First):
    reports = ds.Report.COMPLETION

    def report_impl(self, report):
        self.latest = {report.candidate.resource: report.seconds}


class AssumesWork(ds.PolicyBase):
    def try_select_impl(self, request):
        return request.candidates[-1 if request.work > 10 else 0]


class FreesItsSlotOnlyOnSuccess(ds.PolicyBase):
    reports = ds.Report.SUBMISSION | ds.Report.TIME
    busy = 0

    def try_select_impl(self, request):
        return request.candidates[0] if self.busy < 2 else None

    def report_impl(self, report):
        self.busy += 1 if report.kind is ds.Report.SUBMISSION else -1


class DividesByTime(First):
    reports = ds.Report.TIME

    def report_impl(self, report):
        self.speed = 1 / report.seconds if report.request.work else 0


class ForgetsToAskForReports(First):
    def report_impl(self, report):
        self.latest = report.seconds


class KeepsRequests(First):
    def try_select_impl(self, request):
        self.latest = request
        return super().try_select_impl(request)


class CountsForTheBase(First):
    def try_select_impl(self, request):
        request.candidates[0].in_flight += 1
        return request.candidates[0]


class SleepsInAHook(First):
    def try_select_impl(self, request):
        time.sleep(0.006)
        return super().try_select_impl(request)


class SleepsInAReport(First):
    reports = ds.Report.COMPLETION

    def report_impl(self, report):
        time.sleep(0.006)


class ReadsResourcesTooEarly(First):
    def __init__(self, resources, **options):
        super().__init__(resources, **options)
        self.count = len(self.resources)


class DropsItsOptions(First):
    def __init__(self, resources, **options):
        super().__init__(resources)


class DropsItsCapacity(First):
    def __init__(self, resources, backend, capacity):
        super().__init__(resources, backend=backend)


class ExpectsOnlyItsOwnChoices(ds.PolicyBase):
    reports = ds.Report.COMPLETION

    def try_select_impl(self, request):
        if any(each.in_flight for each in self.candidates):
            return None
        request.memo = self.now()
        return request.candidates[0]

    def report_impl(self, report):
        self.latency = self.now() - report.request.memo


@pytest.mark.parametrize(
    ("policy", "complaint"),
    [
        (NeverChooses, "would wait for ever"),
        (IgnoresTheCandidates, "one of request.candidates"),
        (ReturnsTheResource, "one of request.candidates"),
        (HashesResources, "unhashable"),
        (AssumesWork, "any kind of work"),
        (FreesItsSlotOnlyOnSuccess, "after failures"),
        (DividesByTime, "ZeroDivisionError"),
        (ForgetsToAskForReports, "`reports` is empty"),
        (KeepsRequests, "holds the arguments"),
        (CountsForTheBase, "in flight"),
        (SleepsInAHook, "try_submit took"),
        (SleepsInAReport, "ending a task took"),
        (ReadsResourcesTooEarly, "DEFERRED"),
        (DropsItsOptions, "ignored `resources` or `backend`"),
        (DropsItsCapacity, "ignored `capacity`"),
        (ExpectsOnlyItsOwnChoices, "cannot be refused"),
    ],
)
def test_a_broken_policy_fails_by_name(policy, complaint):
    with pytest.raises(AssertionError, match=f"^{policy.__name__} fails .*{complaint}"):
        check_policy(policy, timeout_seconds=0.05)


def test_a_class_and_an_instance_are_not_mistaken_for_each_other():
    with First(["a"]) as policy, pytest.raises(TypeError, match="policy's class"):
        check_policy(policy)
    with pytest.raises(TypeError, match="an instance"):
        check_backend(Sound, Lane())


@pytest.mark.parametrize(
    "make_executor",
    [
        lambda: ThreadPoolExecutor(1),
        lambda: ThreadPoolExecutor(3),
        lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")),
    ],
)
def test_our_executor_back_end_conforms(make_executor):
    with make_executor() as executor:
        check_backend(backend_for(executor), executor)


def test_our_default_back_end_conforms():
    check_backend(backend_for("anything"), "anything")


@pytest.mark.parametrize("order", [0, cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE])
def test_our_opencl_back_end_conforms(cl_context, order):
    queue = cl.CommandQueue(cl_context, properties=order | cl.command_queue_properties.PROFILING_ENABLE)
    backend = backend_for(queue)
    check_backend(backend, queue)
    backend.close()


class Lane:
    """A resource that runs calls one at a time."""

    def __init__(self):
        self.lock = threading.Lock()

    def later(self, call):
        def in_turn():
            with self.lock:
                call()

        threading.Thread(target=in_turn).start()


class Sound(ds.BackendBase):
    kind = "lane"

    def accepts(self, resource):
        return isinstance(resource, Lane)

    def submit(self, resource, job):
        resource.later(functools.partial(self.run, job, time.perf_counter()))

    def run(self, job, submitted):
        try:
            result = job.run()
        except Exception as error:
            self.fail(job, error)
        else:
            self.finish(job, result, submitted)

    def finish(self, job, result, submitted):
        job.finish(result)

    def fail(self, job, error):
        job.fail(error)


def test_a_sound_back_end_conforms():
    check_backend(Sound(), Lane())


class TripsOverStrangers(Sound):
    def accepts(self, resource):
        return resource.lock is not None


class NamesAnAddress(Sound):
    def identity(self, resource):
        return repr(resource)


class BlamesTheDevice(Sound):
    def is_fault(self, error):
        return True


class RunsHalfAJob(Sound):
    def concurrency(self, resource):
        return 2.5


class DropsResults(Sound):
    def finish(self, job, result, submitted):
        job.finish(None)


class RunsTwice(Sound):
    def finish(self, job, result, submitted):
        job.finish(job.run())


class FinishesTwice(Sound):
    def finish(self, job, result, submitted):
        job.finish(result)
        with pytest.raises(RuntimeError):
            job.finish(result)


class SwallowsErrors(Sound):
    def fail(self, job, error):
        pass


class WrapsErrors(Sound):
    def fail(self, job, error):
        job.fail(RuntimeError(error))


class TimesTheWait(Sound):
    def finish(self, job, result, submitted):
        job.finish(result, time.perf_counter() - submitted)


@pytest.mark.parametrize(
    ("backend", "complaint"),
    [
        (TripsOverStrangers, "AttributeError"),
        (NamesAnAddress, "holds an address"),
        (BlamesTheDevice, "a task's own error"),
        (RunsHalfAJob, "concurrency"),
        (DropsResults, "the result was None"),
        (RunsTwice, "runs each job once"),
        (FinishesTwice, "twice"),
        (SwallowsErrors, "did not end"),
        (WrapsErrors, "pass the error itself"),
        (TimesTheWait, "leave out waiting"),
    ],
)
def test_a_broken_back_end_fails_by_name(backend, complaint):
    with pytest.raises(AssertionError, match=f"^{backend.__name__} fails .*{complaint}"):
        check_backend(backend(), Lane(), timeout_seconds=1 if backend is SwallowsErrors else 30)
