import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from manual import counts

import dselect as ds
from dselect.backends.opencl.queue_threads import tick_seconds
from dselect.opencl import queues

PROFILING = cl.command_queue_properties.PROFILING_ENABLE
OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
COMPLETE = cl.command_execution_status.COMPLETE


class Timed(ds.DynamicLoadPolicy):
    reports = ds.Report.TIME


def fill(queue, host, value, wait_for=None):
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, host.nbytes)
    filled = cl.enqueue_fill_buffer(queue, buffer, np.int32(value), 0, host.nbytes, wait_for=wait_for)
    return cl.enqueue_copy(queue, host, buffer, wait_for=[filled], is_blocking=False)


@pytest.mark.parametrize("properties", [0, PROFILING, PROFILING | OUT_OF_ORDER])
def test_a_launcher_is_done_when_all_that_it_enqueued_is(cl_context, properties):
    queue = cl.CommandQueue(cl_context, properties=properties)
    gate, host, events = cl.UserEvent(cl_context), np.zeros(64, np.int32), []
    with ds.FixedResourcePolicy([queue]) as policy:
        submission = policy.submit(lambda queue: events.append(fill(queue, host, 7, [gate])) or "value")
        was_early = submission.wait(0.05)
        gate.set_status(COMPLETE)
        assert (was_early, submission.result(10), set(host)) == (False, "value", {7})
    assert policy.stats()["opencl0"].busy_seconds > 0


def test_a_launchers_error_lands_after_its_work(queue):
    gate, events = cl.UserEvent(queue.context), []

    def launcher(queue):
        events.append(cl.enqueue_marker(queue, wait_for=[gate]))
        raise KeyError

    with ds.FixedResourcePolicy([queue]) as policy:
        submission = policy.submit(launcher)
        was_early = submission.wait(0.05)
        gate.set_status(COMPLETE)
        assert not was_early
        assert isinstance(submission.exception(10), KeyError)


def test_an_interrupt_in_a_launcher_propagates_and_frees_the_queue(queue):
    def launcher(queue):
        raise KeyboardInterrupt

    with ds.FixedResourcePolicy([queue]) as policy, pytest.raises(KeyboardInterrupt):
        policy.submit(launcher)
    assert counts(policy) == (1, 0, 1, 0, 0)


@pytest.mark.parametrize("as_task", [False, True])
def test_a_failed_event_fails_that_one_submission(queue, as_task):
    def failing(queue):
        event = cl.UserEvent(queue.context)
        event.set_status(-5)
        return event

    with ds.FixedResourcePolicy([queue], capacity=1) as policy:
        error = policy.submit(ds.Task("t", opencl=failing) if as_task else failing).exception(10)
        assert isinstance(error, cl.Error)
        assert policy.candidates[0].backend.is_fault(error)
        assert policy.submit_and_wait(lambda queue: 1) == 1


def test_a_failed_build_carries_its_log_and_is_no_device_fault(queue):
    task = ds.Task(
        "build", opencl=lambda q: cl.Program(q.context, "kernel void k() { no_such_name; }").build()
    )
    with ds.FixedResourcePolicy([queue]) as policy:
        error = policy.submit(task).exception(60)
        assert "no_such_name" in str(error)
        assert not policy.candidates[0].backend.is_fault(error)


def test_a_returned_user_event_holds_up_no_later_launcher(queue):
    gate = cl.UserEvent(queue.context)
    with ds.FixedResourcePolicy([queue]) as policy:
        waiting = policy.submit(lambda queue: gate)
        try:
            assert policy.submit(lambda queue: 1).result(10) == 1
            assert not waiting.done()
        finally:
            gate.set_status(COMPLETE)


def test_a_stalled_queue_holds_up_no_other(cl_context):
    stalled, working = (cl.CommandQueue(cl_context, properties=PROFILING) for _ in range(2))
    gate = cl.UserEvent(cl_context)
    with ds.DynamicLoadPolicy([stalled, working]) as policy:
        stuck = policy.submit(lambda queue: cl.enqueue_marker(queue, wait_for=[gate]))
        try:
            assert [policy.submit(lambda queue: queue).result(10) for _ in range(5)] == [working] * 5
            assert not stuck.done()
        finally:
            gate.set_status(COMPLETE)


def test_tasks_run_side_by_side_across_queues_and_can_be_cancelled_behind_one(cl_context):
    barrier = threading.Barrier(3, timeout=10)
    task = ds.Task("meet", opencl=lambda queue: barrier.wait())
    with ds.RoundRobinPolicy([cl.CommandQueue(cl_context) for _ in range(2)]) as policy:
        submissions = [policy.submit(task) for _ in range(3)]
        assert submissions[2].cancel()
        barrier.wait()
    assert counts(policy) == (3, 2, 0, 1, 0)


@pytest.mark.parametrize("as_task", [False, True])
def test_one_queue_runs_one_at_a_time_across_policies(queue, as_task):
    busy = threading.Lock()

    def alone(queue):
        assert busy.acquire(blocking=False)
        threading.Event().wait(0.001)
        busy.release()
        return True

    task = ds.Task("alone", opencl=alone) if as_task else alone
    with (
        ds.FixedResourcePolicy([queue]) as a,
        ds.FixedResourcePolicy([queue]) as b,
        ThreadPoolExecutor(4) as pool,
    ):
        assert all(pool.map(lambda policy: policy.submit_and_wait(task), [a, b] * 20))


def test_a_queue_without_profiling_is_left_out_with_the_fix(queue):
    with pytest.warns(ds.DselectWarning, match="PROFILING_ENABLE"):
        policy = Timed([cl.CommandQueue(queue.context), queue])
    assert policy.resources == [queue]


def test_sub_devices_are_separate_silicon_and_whole_processors_are_not(cl_device, queue):
    if not cl_device.type & cl.device_type.CPU or cl_device.max_compute_units < 2:
        pytest.skip("needs a CPU device with two cores")
    parts = cl_device.create_sub_devices([cl.device_partition_property.EQUALLY, 1])[:2]
    context = cl.Context(parts)
    queues = [cl.CommandQueue(context, device=part) for part in parts]
    hosts = [np.zeros(8, np.int32) for _ in queues]
    with ThreadPoolExecutor(1) as pool, ds.RoundRobinPolicy([*queues, queue, pool]) as policy:
        assert [candidate.silicon for candidate in policy.candidates] == [0, 1, 2, 2]
        for value, host in enumerate(hosts, 1):
            policy.submit(ds.Task("fill", opencl=fill), host, value)
    assert [set(host) for host in hosts] == [{1}, {2}]


def test_enqueued_tasks_wait_for_their_inputs_and_the_urgent_go_first(queue):
    gate, order = threading.Event(), []
    log = ds.Task("log", opencl=lambda queue, name: order.append(name) or name + "'s dependent")
    with ds.FixedResourcePolicy([queue]) as policy:
        policy.enqueue(ds.Task("block", opencl=lambda queue: gate.wait(10)).options(priority=2))
        policy.enqueue(log, policy.enqueue(log, "plain"))
        policy.enqueue(log.options(priority=1), "urgent")
        gate.set()
    assert order == ["urgent", "plain", "plain's dependent"]


def driver_error(routine, code):
    return (cl.LogicError if code <= -30 else cl.RuntimeError)(cl._cl._ErrorRecord(routine, code, ""))


@pytest.mark.parametrize(
    ("routine", "code", "is_fault"),
    [
        ("clFinish", -36, True),
        ("clEnqueueReadBuffer", -36, True),
        ("clWaitForEvents", -9999, True),
        ("clEnqueueNDRangeKernel", -5, True),
        ("clEnqueueNDRangeKernel", -54, False),
        ("clEnqueueNDRangeKernel", -34, False),
        ("clSetKernelArg", -51, False),
    ],
)
def test_a_crashed_device_is_rested_and_a_misused_one_is_not(queue, routine, code, is_fault):
    def fail(queue):
        raise driver_error(routine, code)

    task = ds.Task("step", cpu=int, opencl=fail)
    with ThreadPoolExecutor(1) as cpu, ds.RoundRobinPolicy([queue, cpu]) as policy:
        failures = sum(policy.submit(task).exception() is not None for _ in range(20))
    assert (failures < 10) == is_fault


@pytest.fixture
def broken(monkeypatch):
    """The queues and contexts in this set fail every `finish`, as NVIDIA's do after a crash."""
    broken, finish = set(), cl.CommandQueue.finish

    def finish_or_fail(queue):
        if broken & {queue, queue.context}:
            raise driver_error("clFinish", -36)
        finish(queue)

    monkeypatch.setattr(cl.CommandQueue, "finish", finish_or_fail)
    monkeypatch.setattr(queues, "_contexts", {})
    return broken


@pytest.mark.parametrize("as_task", [False, True])
@pytest.mark.parametrize("part", ["queue", "context"])
def test_a_discovered_queue_or_context_that_stays_broken_is_replaced(cl_device, broken, part, as_task):
    def use(queue):
        queue.finish()
        return queue

    step = ds.Task("use", opencl=use) if as_task else use
    queue = list(ds.discover().values())[1]
    with ds.FixedResourcePolicy([queue]) as policy:
        assert policy.submit_and_wait(step) is queue
        broken.add(queue if part == "queue" else queue.context)
        assert isinstance(policy.submit(step).exception(), cl.Error)
        replacement = policy.submit_and_wait(step)
        echo = ds.Task("echo", opencl=lambda queue, x: x.context == queue.context and x, staged=True)
        assert policy.submit_and_wait(echo, np.arange(3)).get().tolist() == [0, 1, 2]
    assert (replacement.context == queue.context) == (part == "queue")
    assert list(ds.discover().values())[1].context == replacement.context


@pytest.mark.parametrize("as_task", [False, True])
def test_work_goes_on_after_a_command_has_really_failed(cl_device, as_task):
    """Mesa's driver fails all that follows on that queue."""

    def fail(queue):
        gate, buffer = cl.UserEvent(queue.context), cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4)
        doomed = cl.enqueue_fill_buffer(queue, buffer, np.int32(1), 0, 4, wait_for=[gate])
        queue.flush()
        gate.set_status(cl.status_code.OUT_OF_RESOURCES)
        return doomed

    host = np.zeros(8, np.int32)
    with ds.FixedResourcePolicy([list(ds.discover().values())[1]]) as policy:
        error = policy.submit(ds.Task("fail", opencl=fail) if as_task else fail).exception()
        policy.submit_and_wait(ds.Task("fill", opencl=fill) if as_task else fill, host, 7)
    assert (type(error), set(host)) == (cl.RuntimeError, {7})


def test_a_passing_fault_replaces_nothing_and_nor_does_a_fault_of_the_programs_own_queue(queue, broken):
    def fail(queue):
        raise driver_error("clEnqueueNDRangeKernel", -5)

    broken.add(queue)
    for each in (queue, list(ds.discover().values())[1]):
        seen = []
        with ds.FixedResourcePolicy([each]) as policy:
            policy.submit(ds.Task("fail", opencl=fail)).exception()
            policy.submit(ds.Task("look", opencl=seen.append)).exception()
        assert seen[0] is each


@pytest.mark.parametrize(
    ("platform", "model", "nanoseconds"),
    [("Apple", "Apple M2", 41.7), ("Apple", "AMD Radeon Pro 5500M", 1), ("rusticl", "Apple M1 (G13G B1)", 1)],
)
def test_only_apples_driver_on_apples_chips_counts_in_ticks(platform, model, nanoseconds):
    device = SimpleNamespace(platform=SimpleNamespace(name=platform), name=model)
    assert round(tick_seconds(device) * 1e9, 1) == nanoseconds


def test_a_dropped_policy_leaves_no_thread(cl_device):
    before = set(threading.enumerate())
    policy = ds.EarliestFinishPolicy()
    policy.submit_and_wait(ds.Task("on the CPU", cpu=int))
    policy.submit_and_wait(ds.Task("on the device", opencl=id))
    policy.submit_and_wait(id)
    started = set(threading.enumerate()) - before
    del policy
    for _ in range(100):
        gc.collect()
        started = {thread for thread in started if thread.join(0.02) or thread.is_alive()}
        if not started:
            break
    assert not started
