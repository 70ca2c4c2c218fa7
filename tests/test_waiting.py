import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from manual import Caller, counts, eventually, manual_task, waiting_callers

import dselect as ds

TASK = manual_task(lambda resource, *args: args)


class Gate(ds.PolicyBase):
    is_open = False
    asked = 0

    def try_select_impl(self, request):
        self.asked += 1
        return request.candidates[0] if self.is_open else None


def test_try_submit_refuses_without_running_or_counting(manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=1)
    policy.submit(TASK)
    assert policy.try_submit(TASK) is None
    assert counts(policy) == (1, 0, 0, 0, 1)


def test_waiting_callers_are_served_in_order(manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=1)
    policy.submit(TASK)
    callers = [Caller(policy, TASK, number) for number in range(6)]
    for number, caller in enumerate(callers):
        manual.finish()
        assert policy.try_submit(TASK) is None
        caller.answer()
        assert manual.jobs[0].args == (number,)


def test_a_caller_is_not_held_up_by_those_who_want_other_resources(manual):
    policy = ds.RoundRobinPolicy(["a", "b"], backend=manual, capacity=1)
    only_a = manual_task(accepts=lambda resource: None if resource == "a" else "no")
    policy.submit(only_a)
    caller = Caller(policy, only_a)
    assert policy.submit(TASK).resource == "b"
    manual.finish()
    assert caller.answer().resource == "a"


@pytest.mark.parametrize("seconds", [0, 0.02])
def test_a_timed_out_submit_leaves_nothing_behind(manual, seconds):
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=1, submit_timeout=seconds)
    policy.submit(TASK)
    with pytest.raises(TimeoutError, match="has not run") as caught:
        policy.submit(TASK)
    assert isinstance(caught.value, ds.SubmitTimeoutError)
    manual.finish()
    assert policy.try_submit(TASK) is not None


@pytest.mark.parametrize("wakes", [True, False])
def test_a_policy_that_changes_its_mind_is_asked_again(wakes):
    policy = Gate(["a"])
    caller = Caller(policy, str)
    policy.is_open = True
    if wakes:
        policy.wake()
    assert caller.answer().result() == "a"


def test_a_refused_caller_sleeps():
    policy = Gate(["a"], submit_timeout=0.1)
    with pytest.raises(ds.SubmitTimeoutError):
        policy.submit(str)
    assert policy.asked < 15


def test_close_turns_waiting_callers_away(manual):
    policy = Gate(["a"])
    callers = [Caller(policy, str) for _ in range(3)]
    policy.close()
    assert [type(caller.answer()) for caller in callers] == [RuntimeError] * 3
    assert waiting_callers(policy) == 0


def test_submit_from_a_task_launcher_or_callback_exceeds_capacity(manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=1, submit_timeout=5)
    parent = policy.submit(manual_task(lambda resource: policy.submit(lambda resource: policy.submit(TASK))))
    parent.add_done_callback(lambda _: policy.submit(TASK))
    manual.finish_all()
    assert counts(policy) == (4, 4, 0, 0, 0)


def test_nested_submit_overrides_a_refusal():
    gate = Gate(["a"])
    with ds.RoundRobinPolicy(["outer"]) as policy:
        inner = policy.submit_and_wait(lambda resource: [gate.submit(str)])[0]
    assert inner.result() == "a"
    assert "cannot wait" in inner.explain()


def test_a_task_can_wait_for_a_child_queued_behind_itself():
    with ThreadPoolExecutor(1) as pool, ds.FixedResourcePolicy([pool], capacity=1) as policy:
        factorial = ds.Task("!", cpu=lambda n: n * policy.submit_and_wait(factorial, n - 1) if n else 1)
        assert policy.submit_and_wait(factorial, 5) == 120
    assert counts(policy) == (6, 6, 0, 0, 0)


@pytest.mark.parametrize("timeout", [None, 10])
def test_a_task_can_wait_for_a_child_that_is_retried(timeout):
    divisors = [1, 0, 0]
    child = ds.Task("child", cpu=lambda: 1 / divisors.pop(), retries=2)
    with ThreadPoolExecutor(1) as pool, ds.FixedResourcePolicy([pool], capacity=1) as policy:
        assert (
            policy.submit_and_wait(ds.Task("parent", cpu=lambda: policy.submit(child).result(timeout))) == 1
        )


def test_a_callback_on_the_worker_can_wait_for_more_work():
    release, results = threading.Event(), []
    with ThreadPoolExecutor(1) as pool, ds.FixedResourcePolicy([pool]) as policy:
        first = policy.submit(ds.Task("first", cpu=release.wait))
        first.add_done_callback(lambda _: results.append(policy.submit_and_wait(ds.Task("abs", cpu=abs), -1)))
        release.set()
    assert results == [1]


def test_a_task_can_wait_for_the_group_of_its_children():
    def parent():
        children = [policy.submit(ds.Task("child", cpu=int)) for _ in range(3)]
        policy.submission_group().wait()
        return [child.done() for child in children]

    with ThreadPoolExecutor(1) as pool, ds.FixedResourcePolicy([pool]) as policy:
        assert policy.submit_and_wait(ds.Task("parent", cpu=parent)) == [True] * 3


def test_group_waits_for_everything_and_does_not_raise(manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual)
    group = policy.submission_group()
    failing = policy.submit(lambda resource: 1 / 0)
    assert group.wait(timeout=0.01) is False
    manual.finish()
    assert group.wait() is True
    assert isinstance(failing.exception(), ZeroDivisionError)


def test_close_waits_for_work_that_work_submits():
    ran = []
    with ThreadPoolExecutor(2) as pool, ds.RoundRobinPolicy([pool]) as policy:
        chain = ds.Task("chain", cpu=lambda n: (ran.append(n), n and policy.submit(chain, n - 1)))
        policy.submit(chain, 200)
    assert ran == list(range(200, -1, -1))
    with pytest.raises(RuntimeError, match="closed"):
        policy.submit(chain, 1)


def test_a_task_may_close_or_wait_for_its_own_policy():
    class Watched(ds.FixedResourcePolicy):
        def close_impl(self):
            released.set()

    policy, released = Watched(), threading.Event()
    assert policy.submit_and_wait(ds.Task("wait", cpu=policy.submission_group().wait)) is True
    assert policy.submit_and_wait(ds.Task("close", cpu=policy.close)) is None
    with pytest.raises(RuntimeError, match="closed"):
        policy.submit(str)
    assert released.wait(10)


def test_imap_is_ordered_lazy_and_bounded():
    taken = []
    numbers = (taken.append(n) or n for n in itertools.count())
    with ThreadPoolExecutor(2) as pool, ds.RoundRobinPolicy([pool]) as policy:
        results = policy.imap(ds.Task("power", cpu=pow), numbers, itertools.repeat(2))
        assert taken == []
        assert list(itertools.islice(results, 50)) == [n * n for n in range(50)]
        assert len(taken) <= 50 + 16
        results.close()


def test_imap_gives_earlier_results_before_an_error():
    with ThreadPoolExecutor(1) as pool, ds.RoundRobinPolicy([pool]) as policy:
        results = policy.imap(ds.Task("length", cpu=len, work=len), ["a", "bb", 3])
        assert [next(results), next(results)] == [1, 2]
        with pytest.raises(TypeError):
            next(results)


def test_capacity_holds_under_many_threads():
    lock, running, peaks = threading.Lock(), [], []

    def body():
        with lock:
            running.append(None)
            peaks.append(len(running))
        threading.Event().wait(0.0002)
        running.pop()

    task = ds.Task("body", cpu=body)
    with ThreadPoolExecutor(8) as pool, ThreadPoolExecutor(12) as callers:
        with ds.DynamicLoadPolicy([pool], capacity=3) as policy:
            list(callers.map(lambda _: policy.submit(task), range(600)))
        eventually(lambda: len(peaks) == 600)
    assert max(peaks) <= 3
