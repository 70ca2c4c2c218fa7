from concurrent.futures import CancelledError

import pytest
from manual import ManualBackend, counts, manual_task

import dselect as ds

TASK = manual_task()


class Recorder(ds.PolicyBase):
    reports = ds.Report.SUBMISSION | ds.Report.COMPLETION | ds.Report.TIME

    def initialize_impl(self):
        self.seen = []

    def try_select_impl(self, request):
        return request.candidates[-1]

    def report_impl(self, report):
        self.seen.append(report)


def test_every_selection_gets_one_completion_and_only_successes_a_time(manual):
    policy = Recorder(["a"], backend=manual)
    submissions = [policy.submit(TASK) for _ in range(3)]
    manual.jobs.pop(0).finish("done", seconds=2)
    manual.jobs.pop(0).fail(KeyError())
    manual.jobs.pop(0).cancel()
    assert [(r.kind.name, type(r.error)) for r in policy.seen[3:]] == [
        ("TIME", type(None)), ("COMPLETION", type(None)),
        ("COMPLETION", KeyError), ("COMPLETION", CancelledError),
    ]  # fmt: skip
    assert policy.seen[3].seconds == 2
    assert isinstance(submissions[1].exception(), KeyError)


def test_default_time_leaves_out_the_wait_before_run(manual):
    def takes_three_seconds(resource):
        manual.time += 3

    policy = Recorder(["a"], backend=manual)
    policy.submit(manual_task(takes_three_seconds))
    manual.time = 100
    manual.finish()
    assert policy.seen[1].seconds == 3


@pytest.mark.parametrize("choose", [lambda request: "a", lambda request: 0, lambda request: 1 / 0])
def test_a_broken_choice_names_the_class_and_counts_nothing(manual, choose):
    class Broken(ds.PolicyBase):
        def try_select_impl(self, request):
            return choose(request)

    policy = Broken(["a"], backend=manual)
    with pytest.raises(RuntimeError, match=r"Broken\.try_select_impl"):
        policy.submit(TASK)
    assert counts(policy) == (0, 0, 0, 0, 0)


def test_choosing_a_full_resource_is_an_error(manual):
    class Stubborn(ds.PolicyBase):
        def try_select_impl(self, request):
            return self.candidates[0]

    policy = Stubborn(["a", "b"], backend=manual, capacity=1)
    policy.submit(TASK)
    with pytest.raises(RuntimeError, match="Stubborn"):
        policy.submit(TASK)


def test_a_broken_report_hook_is_logged_and_loses_no_result(caplog):
    class Clumsy(Recorder):
        def report_impl(self, report):
            raise KeyError

    policy = Clumsy(["a"])
    assert policy.submit_and_wait(str) == "a"
    assert "Clumsy.report_impl" in caplog.text
    assert counts(policy) == (1, 1, 0, 0, 0)


def test_ending_a_job_twice_names_the_back_end(manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual)
    submission = policy.submit(TASK)
    job = manual.jobs.pop()
    job.finish(1)
    for again in (lambda: job.finish(2), lambda: job.fail(KeyError())):
        with pytest.raises(RuntimeError, match="ManualBackend ended a job twice"):
            again()
    assert submission.result() == 1
    assert counts(policy) == (1, 1, 0, 0, 0)


def test_a_broken_is_fault_is_logged_and_loses_no_error(caplog):
    class Careless(ManualBackend):
        def is_fault(self, error):
            return error.code == 5

    backend = Careless()
    submission = ds.RoundRobinPolicy(["a"], backend=backend).submit(TASK)
    backend.jobs.pop().fail(KeyError())
    assert isinstance(submission.exception(0), KeyError)
    assert "Careless.is_fault" in caplog.text


def test_an_authors_own_attributes_collide_with_nothing_in_the_bases():
    everyday = ["now", "clock", "call", "lock", "queue", "state", "_lock", "_call", "_resources", "_watchers"]

    class Backend(ManualBackend):
        pass

    class Policy(ds.RoundRobinPolicy):
        pass

    for name in everyday:
        setattr(Backend, name, 0)
        setattr(Policy, name, 0)
    backend = Backend()
    with Policy(["a"], backend=backend) as policy, ds.Trace(policy):
        policy._watchers = None
        submission = policy.submit(TASK)
        backend.finish()
    assert submission.result() == "a"


@pytest.mark.parametrize("claims", [False, True])
def test_an_exception_out_of_submit_fails_the_job(claims):
    class Unplugged(ManualBackend):
        claims_jobs = claims

        def submit(self, resource, job):
            assert job.claim()
            raise OSError("unplugged")

    policy = ds.RoundRobinPolicy(["a"], backend=Unplugged(), capacity=1)
    assert [str(policy.submit(TASK).exception(0)) for _ in range(2)] == ["unplugged"] * 2


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf")])
def test_nonsense_times_do_not_spoil_the_stats(manual, seconds):
    policy = ds.RoundRobinPolicy(["a"], backend=manual)
    policy.submit(TASK)
    manual.jobs.pop().finish(None, seconds=seconds)
    assert policy.stats()["manual0"].busy_seconds == 0
