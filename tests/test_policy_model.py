"""Every policy under any order of submitting, cancelling, failing, retrying, resting and closing."""

from collections import Counter

import pytest
from hypothesis import settings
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


class QueueingBackend(ManualBackend):
    claims_jobs = True


class PolicyMachine(RuleBasedStateMachine):
    policy_type = None

    @initialize(names=st.sampled_from(["a", "ab", "abc"]), capacity=st.sampled_from([None, 1, 2]))
    def create(self, names, capacity):
        self.backend = QueueingBackend()
        self.policy = self.policy_type(list(names), backend=self.backend, capacity=capacity)
        self.names, self.capacity, self.closed = names, capacity, False
        self.retries = {}
        self.endings, self.attempts, self.expected = Counter(), Counter(), Counter()

    def live_jobs(self):
        return [job for job in self.backend.jobs if not job.ended]

    @rule(retries=st.integers(0, 2), size=st.sampled_from([1, 10, 1000]), shuns=st.sampled_from("bcz"))
    def submit(self, retries, size, shuns):
        task = ds.Task("t", work=float, retries=retries, accepts=lambda r, _: "no" if r == shuns else None)
        task = task.extend(manual=lambda resource, size: size)
        if self.closed:
            with pytest.raises(RuntimeError, match="closed"):
                self.policy.try_submit(task, size)
        elif (submission := self.policy.try_submit(task, size)) is None:
            assert self.live_jobs(), "refused while idle"
        else:
            assert submission.resource != shuns
            self.retries[submission] = retries
            submission.add_done_callback(lambda done: self.endings.update([done]))

    @precondition(lambda self: self.live_jobs())
    @rule(pick=st.integers(0, 9), error=st.sampled_from([None, ds.DeviceError, ValueError]), seconds=SECONDS)
    def end(self, pick, error, seconds):
        jobs = self.live_jobs()
        job = jobs[pick % len(jobs)]
        submission = job.submission
        assert job.claim()
        self.attempts[submission] += 1
        self.expected["failed" if error else "completed"] += 1
        if error is None:
            job.finish("result", seconds)
            assert submission.result(0) == "result"
        else:
            job.fail(error())
            assert submission.done() == (self.attempts[submission] > self.retries[submission])
            assert not submission.done() or isinstance(submission.exception(0), error)

    @precondition(lambda self: self.retries)
    @rule(pick=st.integers(0, 99))
    def cancel(self, pick):
        submission = list(self.retries)[pick % len(self.retries)]
        self.expected["cancelled"] += not submission.done() and not self.attempts[submission]
        assert submission.cancel() == (not self.attempts[submission])

    @rule(seconds=st.sampled_from([0.5, 2, 100]))
    def pass_time(self, seconds):
        self.backend.time += seconds

    @precondition(lambda self: len(self.retries) > 5)
    @rule()
    def close_without_waiting(self):
        queued = [s for s in self.retries if not s.done() and not self.attempts[s]]
        self.policy.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
        self.expected["cancelled"] += len(queued)
        self.closed = True

    @invariant()
    def counts_add_up(self):
        parts = (
            *(self.expected[name] for name in ("completed", "failed", "cancelled")),
            len(self.live_jobs()),
        )
        assert counts(self.policy) == (sum(parts), *parts)

    @invariant()
    def capacity_holds(self):
        load = Counter(job.resource for job in self.live_jobs())
        assert self.capacity is None or max(load.values(), default=0) <= self.capacity

    def teardown(self):
        if not hasattr(self, "policy"):
            return
        while jobs := self.live_jobs():
            jobs[0].execute()
        self.policy.close()
        assert self.endings == Counter(list(self.retries))


@pytest.mark.parametrize("policy_type", POLICIES)
def test_each_accepted_task_ends_once_within_capacity(policy_type):
    machine = type(policy_type.__name__ + "Machine", (PolicyMachine,), {"policy_type": policy_type})
    run_machine(machine, settings=settings(max_examples=40, stateful_step_count=50))
