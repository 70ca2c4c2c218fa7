"""Every policy under any order of submitting, depending, cancelling, failing, retrying and closing."""

from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine
from manual import ManualBackend, counts

import dselect as ds

POLICIES = [
    ds.FixedResourcePolicy,
    ds.RoundRobinPolicy,
    ds.DynamicLoadPolicy,
    ds.AutoTunePolicy,
    ds.EarliestFinishPolicy,
]
SECONDS = st.sampled_from([0.001, 0.02, 1.0, 0.0, -1.0, float("nan"), float("inf")])
PICKS = st.lists(st.integers(0, 99), max_size=2)


class Backend(ManualBackend):
    def __init__(self, style):
        super().__init__()
        self.claims_jobs = style == "claims"
        self.limit = 1 if style == "limited" else None
        self.alarms = []

    def handover_limit(self, resource):
        return self.limit

    def set_alarm(self, seconds, alarm):
        self.alarms.append(alarm)

    def pass_time(self, seconds):
        self.time += seconds
        alarms, self.alarms = self.alarms, []
        for alarm in alarms:
            alarm.ring()


@dataclass
class Accepted:
    submission: ds.Submission
    retries: int
    inputs: list
    attempts: int = 0
    endings: int = 0


def has_succeeded(submission):
    return submission.done() and not submission.cancelled() and submission.exception() is None


class PolicyMachine(RuleBasedStateMachine):
    policy_type = None

    @initialize(
        names=st.sampled_from(["a", "ab", "abc"]),
        capacity=st.sampled_from([None, 1, 2]),
        style=st.sampled_from(["released", "claims", "limited"]),
    )
    def create(self, names, capacity, style):
        self.backend = Backend(style)
        self.policy = self.policy_type(list(names), backend=self.backend, capacity=capacity)
        self.capacity, self.closed = capacity, False
        self.tasks, self.expected = [], Counter()

    def live_jobs(self):
        return [job for job in self.backend.jobs if not job.ended]

    def pick(self, picks):
        return [self.tasks[each % len(self.tasks)].submission for each in picks if self.tasks]

    @rule(
        call=st.sampled_from(["try_submit", "enqueue"]),
        retries=st.integers(0, 2),
        size=st.sampled_from([1, 10, 1000]),
        shuns=st.sampled_from("bcz"),
        priority=st.integers(-1, 1),
        inputs=PICKS,
        after=PICKS,
    )
    def submit(self, call, retries, size, shuns, priority, inputs, after):
        def body(resource, number, size, *results):
            assert resource != shuns
            assert all(has_succeeded(each) for each in inputs + after)
            assert results == tuple(each.result(0) for each in inputs)
            return number

        inputs, after = self.pick(inputs), self.pick(after)
        task = ds.Task(
            "t",
            work=lambda _, size, *r: size,
            retries=retries,
            accepts=lambda r, *_: "no" * (r == shuns) or None,
        )
        task = task.extend(manual=body).options(priority=priority, after=after)
        submit = getattr(self.policy, call)
        if self.closed:
            with pytest.raises(RuntimeError, match="closed"):
                submit(task, 0, size, *inputs)
        elif (submission := submit(task, len(self.tasks), size, *inputs)) is None:
            assert call == "try_submit"
            assert not all(each.submission.done() for each in self.tasks), "refused while idle"
        else:
            self.tasks.append(accepted := Accepted(submission, retries, inputs + after))
            submission.add_done_callback(lambda _: setattr(accepted, "endings", accepted.endings + 1))

    @precondition(lambda self: self.live_jobs())
    @rule(
        pick=st.integers(0, 9),
        error=st.sampled_from([None, None, ds.DeviceError, ValueError]),
        seconds=SECONDS,
    )
    def end(self, pick, error, seconds):
        jobs = self.live_jobs()
        job = jobs[pick % len(jobs)]
        number = job.run()
        task = self.tasks[number]
        task.attempts += 1
        self.expected["failed" if error else "completed"] += 1
        if error is None:
            job.finish(number, seconds)
            assert task.submission.result(0) == number
        else:
            job.fail(error())
            assert task.submission.done() == (task.attempts > task.retries)
            assert not task.submission.done() or isinstance(task.submission.exception(0), error)

    @precondition(lambda self: self.tasks)
    @rule(pick=st.integers(0, 99))
    def cancel(self, pick):
        [submission] = self.pick([pick])
        can_be = submission.cancelled() or not (submission.done() or submission.running())
        self.expected["cancelled"] += can_be and not submission.done() and submission.resource is not None
        assert submission.cancel() == can_be

    @rule(seconds=st.sampled_from([0.5, 2, 100]))
    def pass_time(self, seconds):
        self.backend.pass_time(seconds)

    @precondition(lambda self: len(self.tasks) > 8)
    @rule()
    def close_without_waiting(self):
        before = [each.submission for each in self.tasks if not each.submission.done()]
        started = [each for each in before if each.running()]
        self.policy.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
        assert all(each.running() for each in started)
        assert all(each.running() or each.cancelled() for each in before)
        self.expected["cancelled"] += sum(each.cancelled() and each.resource is not None for each in before)
        self.closed = True

    @invariant()
    def counts_add_up(self):
        ended = tuple(self.expected[name] for name in ("completed", "failed", "cancelled"))
        submitted, *counted, in_flight = counts(self.policy)
        assert (submitted, *counted) == (sum(ended) + in_flight, *ended)
        assert (
            in_flight >= len(self.live_jobs()) if self.backend.limit else in_flight == len(self.live_jobs())
        )

    @invariant()
    def limits_hold(self):
        assert all(each.in_flight <= (self.capacity or 99) for each in self.policy.stats().values())
        assert max(Counter(job.resource for job in self.live_jobs()).values(), default=0) <= (
            self.backend.limit or 99
        )

    @invariant()
    def dependents_follow_their_inputs(self):
        for task in self.tasks:
            if not all(has_succeeded(each) for each in task.inputs):
                assert task.submission.resource is None
            if any(each.done() and not has_succeeded(each) for each in task.inputs):
                assert task.submission.done() and not has_succeeded(task.submission)

    def teardown(self):
        if not hasattr(self, "policy"):
            return
        for _ in range(20):
            while jobs := self.live_jobs():
                jobs[0].execute()
            self.backend.pass_time(100)
        assert [each.endings for each in self.tasks] == [1] * len(self.tasks)
        self.policy.close()


@pytest.mark.parametrize("policy_type", POLICIES)
def test_each_accepted_task_ends_once_within_capacity(policy_type):
    machine = type(policy_type.__name__ + "Machine", (PolicyMachine,), {"policy_type": policy_type})
    run_machine(machine, settings=settings(max_examples=40, stateful_step_count=50, phases=[Phase.generate]))
