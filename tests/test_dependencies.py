"""Tasks that wait for each other, under every policy."""

import asyncio
import concurrent.futures as cf
import contextvars
import gc
import logging
import operator
import threading
import weakref
from multiprocessing import get_context

import anyio
import pytest
from manual import ManualBackend, counts, eventually, is_waited_for, manual_task

import dselect as ds
from dselect.core import arrivals
from dselect.testing import SimulatedDevice, Simulator

POLICIES = [getattr(ds, name) for name in ds.policies.__all__]
ADD = ds.Task("add", cpu=operator.add)
ECHO = manual_task(lambda resource, *args, **kwargs: (args, kwargs))
LONGER_THAN_THE_STACK = 3000


@pytest.fixture
def pools():
    with cf.ThreadPoolExecutor(1) as a, cf.ThreadPoolExecutor(1) as b:
        yield {"a": a, "b": b}


@pytest.fixture
def policy(manual):
    return ds.RoundRobinPolicy({"a": "a", "b": "b"}, backend=manual)


class Inline(ds.BackendBase):
    kind = "cpu"

    def accepts(self, resource):
        return True

    def submit(self, resource, job):
        job.finish(job.run())


@pytest.mark.parametrize("policy_type", POLICIES)
@pytest.mark.parametrize("capacity", [None, 1])
def test_a_graph_gives_the_result_of_its_serial_run(pools, policy_type, capacity):
    with policy_type(pools, capacity=capacity) as policy:
        numbers = [0, 1]
        for _ in range(60):
            numbers.append(policy.enqueue(ADD, numbers[-2], numbers[-1]))
    assert numbers[60].result(0) == 1548008755920
    assert counts(policy) == (60, 60, 0, 0, 0)


def test_a_graph_runs_on_a_process_pool():
    with cf.ProcessPoolExecutor(1, get_context("spawn")) as pool, ds.EarliestFinishPolicy([pool]) as policy:
        total = policy.enqueue(ADD, policy.enqueue(ADD, 1, 2), policy.enqueue(ADD, 3, 4))
    assert total.result(0) == 10


def test_a_graph_crosses_between_threads_and_opencl(queue, pools):
    import numpy as np
    import pyopencl.array

    double = ds.Task("double", opencl=lambda queue, x: (pyopencl.array.to_device(queue, x) * 2).get())
    with ds.DynamicLoadPolicy({**pools, "device": queue}) as policy:
        doubled = policy.enqueue(double, policy.enqueue(ADD, np.ones(4, "f"), 1))
        assert policy.enqueue(ADD, doubled, 1).result(60).tolist() == [5] * 4
    assert doubled.resource_name == "device"


def test_a_waiting_task_has_no_place_and_then_gets_results_for_submissions(policy, manual):
    first = policy.enqueue(ECHO)
    second = policy.enqueue(ECHO, first, [first], named=first)
    assert (second.resource, second.resource_name, second.variant, counts(policy)[0]) == (None, None, None, 1)
    manual.finish_all()
    assert second.result(0) == ((((), {}), [first]), {"named": ((), {})})
    assert second.resource_name == "b"
    assert "it waited for 2 x 'manual'" in second.explain()


def test_submit_acts_as_enqueue_and_try_submit_refuses_while_an_input_is_unfinished(policy, manual):
    first = policy.submit(manual_task())
    assert policy.try_submit(ECHO, first) is None
    waiting = policy.submit(ECHO, first)
    manual.finish()
    placed = policy.try_submit(ECHO, first)
    manual.finish_all()
    assert waiting.result(0) == placed.result(0) == (("a",), {})


def test_a_launcher_gets_a_submission_as_it_is(policy, manual):
    first = policy.submit(ECHO)
    launched = policy.submit(lambda resource, given: given is first, first)
    manual.finish(1)
    assert launched.result(0) is True


def test_after_waits_without_taking_a_result(policy, manual):
    first = policy.enqueue(ECHO)
    second = policy.enqueue(ECHO.options(after=[first]), 1)
    assert len(manual.jobs) == 1
    manual.finish_all()
    assert second.result(0) == ((1,), {})


def test_an_input_may_belong_to_another_policy(pools):
    release = threading.Event()
    with ds.RoundRobinPolicy([pools["a"]]) as one, ds.EarliestFinishPolicy([pools["b"]]) as other:
        total = other.enqueue(ADD, one.enqueue(ds.Task("gate", cpu=release.wait)), 1)
        assert not other.submission_group().wait(0.01)
        release.set()
    assert total.result(0) == 2


def test_failure_travels_down_a_long_chain_and_is_logged_once(policy, manual, caplog):
    chain = [policy.enqueue(ds.Task("root").extend(manual=lambda resource: 1 / 0))]
    for _ in range(LONGER_THAN_THE_STACK):
        chain.append(policy.enqueue(ECHO, chain[-1]))
    manual.finish()
    policy.close()
    assert [record.levelno for record in caplog.records] == [logging.ERROR]
    assert chain[-1].exception(0) is chain[0].exception(0)
    [note] = chain[-1].exception().__notes__
    assert "task 'root' failed on 'a'" in note
    assert counts(policy) == (1, 0, 1, 0, 0)


def test_an_error_that_is_read_downstream_is_not_logged(policy, manual, caplog):
    root = policy.enqueue(manual_task(lambda resource: 1 / 0))
    manual.finish()
    with pytest.raises(ZeroDivisionError):
        policy.submit_and_wait(ECHO, root)
    policy.close()
    assert not caplog.records


def test_cancellation_travels_down_a_long_chain_but_not_up(policy, manual):
    chain = [policy.enqueue(ECHO)]
    for _ in range(LONGER_THAN_THE_STACK):
        chain.append(policy.enqueue(ECHO, chain[-1]))
    assert chain[2].cancel()
    assert cf.wait(chain[2:], timeout=0).not_done == set()
    assert chain[-1].cancelled()
    manual.finish_all()
    assert counts(policy) == (2, 2, 0, 0, 0)


def test_a_long_chain_on_a_back_end_that_ends_jobs_on_the_spot_needs_no_stack(policy, manual):
    with ds.RoundRobinPolicy(["here"], backend=Inline()) as inline:
        total = policy.enqueue(manual_task(lambda resource: 0))
        for _ in range(LONGER_THAN_THE_STACK):
            total = inline.enqueue(ADD, total, 1)
        manual.finish()
    assert total.result(0) == LONGER_THAN_THE_STACK


def test_errors_that_depend_on_an_input_land_on_the_submission(policy, manual):
    first = policy.enqueue(manual_task())
    unsized = policy.enqueue(manual_task(work=float), first)
    unwanted = policy.enqueue(manual_task(accepts=lambda resource, text: "dislikes text"), first)
    manual.finish()
    assert isinstance(unsized.exception(0), ValueError)
    assert isinstance(unwanted.exception(0), ds.NoResourceError)


def test_other_misuse_raises_at_once(policy):
    first = policy.enqueue(ECHO)
    with pytest.raises(TypeError, match=r"dselect\.task\(function\)"):
        policy.enqueue(lambda resource: None)
    with pytest.raises(ValueError, match=r"unknown resources \['c'\]: choose from \['a', 'b'\]"):
        policy.enqueue(ECHO.options(on="c"), first)
    with pytest.raises(ds.NoResourceError, match="has no implementation"):
        policy.enqueue(ADD, first, 1)
    with pytest.raises(TypeError, match="after= takes submissions"):
        ECHO.options(after=[cf.Future()])
    assert counts(policy)[0] == 1


def test_enqueue_refuses_past_its_limit_and_goes_on_afterwards(policy, manual, monkeypatch):
    assert arrivals.MAX_UNFINISHED_TASKS >= 1_000_000
    monkeypatch.setattr(arrivals, "MAX_UNFINISHED_TASKS", 2)
    second = policy.enqueue(ECHO, policy.enqueue(ECHO))
    with pytest.raises(RuntimeError, match="the limit"):
        policy.enqueue(ECHO)
    manual.finish()
    policy.enqueue(ECHO, second)


def test_an_intermediate_is_dropped_as_its_last_dependent_ends(policy, manual):
    class Value:
        def __init__(self, *inputs):
            alive.add(self)

    alive, make = weakref.WeakSet(), manual_task(Value)
    gc.disable()
    try:
        last = policy.enqueue(make)
        for _ in range(10):
            last = policy.enqueue(make, last)
        while manual.jobs:
            manual.finish()
            assert len(alive) == 1
    finally:
        gc.enable()


@pytest.mark.parametrize("policy_type", POLICIES)
def test_a_task_can_wait_for_a_chain_that_it_enqueued(pools, policy_type):
    def parent():
        total = earlier.result()
        for _ in range(20):
            total = policy.enqueue(ADD, total, 1)
        return total.result()

    release = threading.Event()
    with policy_type([pools["a"]], capacity=1) as policy:
        result = policy.enqueue(ds.Task("parent", cpu=lambda: release.wait() and parent()))
        earlier = policy.enqueue(ADD, policy.enqueue(ADD, 1, 1), 1)
        release.set()
        assert result.result(10) == 23


def test_a_task_that_waits_for_the_group_does_not_wait_for_its_dependents(pools):
    release = threading.Event()
    with ds.RoundRobinPolicy(pools) as policy:
        waiter = policy.enqueue(
            ds.Task("wait", cpu=lambda: release.wait() and policy.submission_group().wait(10))
        )
        total = policy.enqueue(ADD, waiter, 1)
        release.set()
    assert total.result(0) == 2


def test_a_callback_can_wait_for_a_dependent(pools):
    release, seen = threading.Event(), []
    with ds.RoundRobinPolicy([pools["a"]]) as policy:
        first = policy.enqueue(ds.Task("gate", cpu=release.wait))
        second = policy.enqueue(ADD, first, 1)
        first.add_done_callback(lambda _: seen.append(second.result(10)))
        release.set()
    assert seen == [2]


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_graphs_are_awaited(pools, library):
    async def main():
        async with ds.EarliestFinishPolicy(pools) as policy:
            first = policy.enqueue(ADD, 1, 2)
            second = await policy.submit_async(ADD, first, 3)
            return await policy.submit_and_wait_async(ADD, second, await first), policy.enqueue(
                ADD, second, 1
            )

    total, last = anyio.run(main, backend=library)
    assert (total, last.result(0)) == (9, 7)


def test_a_task_runs_in_a_copy_of_its_callers_context(pools):
    user = contextvars.ContextVar("user")
    swap = ds.Task("swap", cpu=lambda *_: (user.get(), user.set("task"))[0])

    async def request(policy, name):
        user.set(name)
        return await policy.enqueue(swap, policy.submit(swap)), user.get()

    async def main():
        with ds.RoundRobinPolicy(pools) as policy:
            return await asyncio.gather(request(policy, "x"), request(policy, "y"))

    assert asyncio.run(main()) == [("x", "x"), ("y", "y")]


class Paced(ds.PolicyBase):
    """A policy as the first release documented them: one task every `gap` seconds."""

    gap, free_at = 0.005, 0.0

    def try_select_impl(self, request):
        if self.now() < self.free_at:
            return None
        self.free_at = self.now() + self.gap
        return request.candidates[0]


def test_enqueued_work_goes_on_when_time_alone_changes_the_policys_mind(pools):
    ran = []
    with Paced(pools, submit_timeout=0) as policy:
        for number in range(8):
            policy.enqueue(ds.Task("append", cpu=ran.append), number)
    assert ran == list(range(8))


@pytest.mark.parametrize(("gap", "finished"), [(100.0, 5), (float("inf"), 1)])
def test_a_simulation_drains_enqueued_work_and_fails_what_is_refused_for_good(gap, finished):
    simulator = Simulator([SimulatedDevice("a", 1.0)])
    with Paced(simulator.resources, backend=simulator) as policy, simulator:
        policy.gap = gap
        tasks = [policy.enqueue(ds.Task("t").extend(simulated=id)) for _ in range(5)]
    assert sum(each.exception(0) is None for each in tasks) == finished


def test_a_broken_policy_fails_the_enqueued_task_by_name():
    class Broken(ds.PolicyBase):
        def try_select_impl(self, request):
            return 1 / 0

    assert "Broken.try_select_impl" in str(Broken(["a"], backend=ManualBackend()).enqueue(ECHO).exception(0))


def test_a_callback_can_wait_for_the_group_while_its_dependents_callbacks_are_due(manual):
    policy, waited = ds.RoundRobinPolicy(["a"], backend=manual), []
    first = policy.enqueue(manual_task(lambda resource: 1 / 0))
    second = policy.enqueue(manual_task(), first)
    first.add_done_callback(lambda _: waited.append(policy.submission_group().wait(1)))
    second.add_done_callback(lambda done: waited.append(type(done.exception())))
    manual.finish()
    assert waited == [True, ZeroDivisionError]


@pytest.mark.parametrize("way", ["close", "aclose", "shutdown"])
def test_waiting_for_all_work_keeps_no_result(manual, way):
    results, policy = weakref.WeakSet(), ds.RoundRobinPolicy(["a"], backend=manual)
    task = manual_task(lambda resource: results.add(result := threading.Event()) or result)
    executor = policy.executor()
    first, last = [executor.submit(task) for _ in range(5)][::4]
    waits = {
        "close": policy.close,
        "aclose": lambda: asyncio.run(policy.aclose()),
        "shutdown": executor.shutdown,
    }
    with cf.ThreadPoolExecutor(1) as waiter:
        waiter.submit(waits[way])
        try:
            eventually(lambda: is_waited_for(first) or is_waited_for(last))
            for _ in range(3):
                manual.finish(1)
            assert not results
        finally:
            manual.finish_all()


@pytest.mark.parametrize("options", [{"work": lambda x: 1 / 0}, {"accepts": lambda resource, x: "no"}])
def test_a_dependent_that_is_never_placed_lets_its_input_go(policy, manual, options):
    first = policy.enqueue(manual_task(lambda resource: {0}))
    second = policy.enqueue(manual_task(**options), first)
    manual.finish()
    alive = weakref.ref(first.result())
    del first
    gc.collect()
    assert second.exception(0) is not None
    assert alive() is None
