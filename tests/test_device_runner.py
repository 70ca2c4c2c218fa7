"""Fall-backs, faults, panels and threads, on the way from a product to a device."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from gpu_support import SMALL, assert_right, check, normal, product_of, random_product, swiglu, with_masks

import dselect as ds
from dselect.data.memory import memory_of
from dselect.gemm import gemm, get_best_config, resident
from dselect.gemm.device import gpu, panels, runner
from dselect.opencl import programs
from dselect.opencl.pool import BufferPool
from dselect.opencl.space import space_of
from dselect.opencl.workspace import workspace

NO_MEMORY = cl.MemoryError, cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
NO_RESOURCES = cl.RuntimeError, cl.status_code.OUT_OF_RESOURCES
STORED = replace(SMALL, split_k=2)


@pytest.fixture
def own_queue(cl_device):
    """On a new context, so that nothing is cached for it and nothing that a test does to it lasts."""
    context = cl.Context([cl_device])
    yield cl.CommandQueue(context)


@pytest.fixture(params=["cpu", "gpu"])
def chosen(request, cl_device):
    """A configuration for each launcher."""
    if request.param == "gpu":
        return SMALL
    return get_best_config(runner.describe(cl_device, random_product(200, 200, 200)))


@pytest.fixture
def ran(monkeypatch):
    """The product and configuration of each try."""
    calls, launch = [], runner._launch
    monkeypatch.setattr(runner, "_launch", lambda *args: calls.append(args[1:]) or launch(*args))
    return calls


def driver_error(kind, code):
    return kind(cl._cl._ErrorRecord(msg="injected", code=code, routine="clTest"))


def break_gpu_builds(monkeypatch):
    """Of SMALL's blocks."""

    def source(desc, config, *args, source=gpu.source):
        return source(desc, config, *args) + "no_such_name x;" * (replace(config, split_k=1) == SMALL)

    monkeypatch.setattr(gpu, "source", source)


def test_a_stored_config_is_preferred(queue, monkeypatch, ran):
    monkeypatch.setattr(runner, "stored_config", lambda *args: STORED)
    check(queue, random_product(20, 20, 20), None)
    assert [config for _, config in ran] == [STORED]


def test_a_stored_config_that_the_device_cannot_hold_is_ignored(queue, monkeypatch):
    monkeypatch.setattr(runner, "stored_config", lambda *args: replace(SMALL, threads_m=10**6))
    check(queue, random_product(200, 200, 200), None)


def test_a_config_that_does_not_build_is_tried_ever_more_rarely(own_queue, monkeypatch, ran, caplog):
    monkeypatch.setattr(runner, "stored_config", lambda *args: STORED)
    break_gpu_builds(monkeypatch)
    for _ in range(8):
        check(own_queue, random_product(200, 200, 200), None)
    assert "".join("x" if config == STORED else "." for _, config in ran) == "x..x.....x."
    assert ["no_such_name" in message for message in caplog.messages] == [True]


def test_a_device_that_launches_only_tiny_groups_gets_the_plainest_kernel(own_queue, monkeypatch, ran):
    def prepare(queue, product, config):
        if config != gpu.PLAINEST:
            raise driver_error(cl.LogicError, cl.status_code.INVALID_WORK_GROUP_SIZE)
        return gpu.Launch(queue, product, config)

    def enqueue(queue, kernel, size, group, *, wait_for, enqueue=cl.enqueue_nd_range_kernel):
        assert group == (16,)  # The kernel that packs the operands too.
        return enqueue(queue, kernel, size, group, wait_for=wait_for)

    monkeypatch.setattr(gpu, "prepare", prepare)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", enqueue)
    workspace(own_queue).hardware = replace(ds.gemm.hardware("generic"), max_threads=24)
    check(own_queue, random_product(200, 200, 200), None)
    assert ran[-1][1] == gpu.PLAINEST


def test_a_queue_whose_context_was_dropped_still_multiplies(cl_device):
    """Intel's runtime invalidates such a context. On other drivers the queue keeps it."""
    queue = cl.CommandQueue(cl.Context([cl_device]), properties=cl.command_queue_properties.PROFILING_ENABLE)
    a, b = normal((9, 7)), normal((7, 8))
    weights = resident(b)
    with ds.EarliestFinishPolicy([queue]) as policy:
        for _ in range(2):
            np.testing.assert_allclose(policy.submit_and_wait(gemm, a, weights), a @ b, atol=1e-5)
    assert weights.has_form_in(memory_of(space_of(queue)))


def test_an_explicit_config_is_never_replaced_and_its_error_has_the_build_log(queue, monkeypatch):
    break_gpu_builds(monkeypatch)
    with pytest.raises(ds.DeviceError, match=r"(?s)does not build.*no_such_name"):
        runner.multiply(queue, random_product(8, 8, 8), SMALL)


def test_a_device_on_which_nothing_launches_is_faulty_and_can_recover(queue, monkeypatch):
    def fail(*args):
        raise driver_error(*NO_RESOURCES)

    product = random_product(200, 200, 200)
    with monkeypatch.context() as patch:
        for launcher in set(runner.LAUNCHERS.values()):
            patch.setattr(launcher, "prepare", fail)
        with pytest.raises(ds.DeviceError, match=r"does not launch.*OUT_OF_RESOURCES"):
            runner.multiply(queue, product)
    check(queue, product, None)


@pytest.mark.parametrize("rows", [200, 20000], ids=["whole", "in slices"])
def test_a_failed_event_is_a_device_fault(own_queue, monkeypatch, chosen, rows):
    """The first kernel is made to wait for a real event, which fails while more commands queue up."""
    gates, enqueue = [cl.UserEvent(own_queue.context)], cl.enqueue_nd_range_kernel

    def enqueue_doomed(*args, wait_for=None):
        event = enqueue(*args, wait_for=gates or wait_for)
        if gates:
            threading.Timer(0.05, gates.pop().set_status, [-1]).start()
        return event

    product = random_product(rows, 200, 8)
    check(own_queue, product, chosen)
    with monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_nd_range_kernel", enqueue_doomed)
        with pytest.raises(ds.DeviceError, match="a command failed"):
            runner.multiply(own_queue, product, chosen)
    check(cl.CommandQueue(own_queue.context), product, chosen)  # Mesa fails all that follows on the queue.


def test_a_passing_failure_does_not_ban_a_config(own_queue, monkeypatch, ran):
    def fail_once(*args):
        monkeypatch.setattr(gpu, "prepare", gpu.Launch)
        raise driver_error(cl.LogicError, cl.status_code.INVALID_OPERATION)

    monkeypatch.setattr(runner, "stored_config", lambda *args: STORED)
    monkeypatch.setattr(gpu, "prepare", fail_once)
    a = normal((200, 200))
    with ds.FixedResourcePolicy([own_queue]) as policy:
        explained = [policy.submit(gemm, a, a) for _ in range(4)]
    assert ["ran the 'pipelined'" in each.explain() for each in explained] == [False, False, True, True]


def limit_allocations(monkeypatch, most_bytes, error=NO_MEMORY):
    def take(pool, nbytes, take=BufferPool.take):
        if nbytes > most_bytes:
            raise driver_error(*error)
        return take(pool, nbytes)

    monkeypatch.setattr(BufferPool, "take", take)


@pytest.mark.parametrize("error", [NO_MEMORY, NO_RESOURCES], ids=["most drivers", "Intel's"])
def test_a_failed_allocation_frees_residents_and_goes_on_in_smaller_panels(queue, monkeypatch, ran, error):
    weights = resident(normal((1, 8, 8)))
    check(queue, product_of(normal((1, 8, 8)), weights.get(), b_resident=weights), SMALL)
    assert weights.has_form_in(memory_of(space_of(queue)))
    limit_allocations(monkeypatch, 2 * 2**20, error)
    check(queue, random_product(1000, 1000, 4), SMALL)
    assert not weights.has_form_in(memory_of(space_of(queue)))
    assert len(ran) > 3


def test_allocations_that_keep_failing_are_a_device_fault(queue, monkeypatch):
    limit_allocations(monkeypatch, 0)
    with ds.FixedResourcePolicy([queue]) as policy:
        error = policy.submit(gemm, normal((9, 7)), normal((7, 8)), config=SMALL).exception()
    assert isinstance(error, ds.DeviceError)
    assert "no memory left for a 9 x 8 x 7 product" in str(error)


@pytest.mark.parametrize(
    ("shape", "batch"),
    [((3000, 40, 50), 1), ((40, 3000, 50), 1), ((500, 500, 10), 1), ((60, 60, 60), 30), ((5, 6, 40000), 1)],
    ids=["a", "b", "out", "batch", "depth"],
)
def test_a_product_larger_than_any_buffer_is_streamed_in_panels(
    queue, monkeypatch, ran, chosen, shape, batch
):
    limit_bytes = 2**18
    cut = panels.largest_panel
    monkeypatch.setattr(panels, "largest_panel", lambda *args: cut(*args[:3], limit_bytes))
    m, n, _ = shape
    epilogue = swiglu(normal((n // 2,)))
    plain = random_product(*shape, batch=batch, alpha=0.5, beta=2, c=normal((batch, m, n)))
    gated = random_product(*shape, batch=batch, alpha=0.125, epilogue=epilogue)
    check(queue, plain, chosen)
    check(queue, with_masks(gated, 24, share=0.9), chosen, epilogue)
    assert len(ran) > 2
    assert max(max(part.a.nbytes, part.b.nbytes, part.out.nbytes) for part, _ in ran) <= limit_bytes


def test_the_devices_own_largest_buffer_sets_the_panels(own_queue, ran, chosen):
    workspace(own_queue).largest_buffer_bytes = 2**23
    check(own_queue, random_product(2100, 1100, 8), chosen)  # Its column panels span more than a buffer.
    check(own_queue, random_product(8, 2100, 1100), chosen)
    assert len(ran) >= 4


def test_eight_threads_on_a_cold_cache_build_each_program_once(own_queue, monkeypatch, chosen):
    built, build = [], programs._build
    monkeypatch.setattr(programs, "_build", lambda *args: built.append(args[1]) or build(*args))
    start = threading.Barrier(8, timeout=30)

    def work(index):
        queue = own_queue if index % 2 else cl.CommandQueue(own_queue.context)
        start.wait()
        for size in range(50, 55):
            check(queue, random_product(size + index, size, 33), chosen)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(built) == len(set(built)) > 0


@pytest.fixture(scope="module")
def twins(cl_device):
    if cl_device.partition_max_sub_devices < 2:
        pytest.skip("the device cannot be partitioned")
    return cl_device.create_sub_devices([cl.device_partition_property.EQUALLY, 1])[:2]


@pytest.mark.parametrize("shared", [True, False], ids=["one context", "two contexts"])
def test_twin_sub_devices_run_side_by_side(twins, chosen, shared):
    contexts = [cl.Context(twins)] * 2 if shared else [cl.Context([twin]) for twin in twins]
    queues = [cl.CommandQueue(context, twin) for context, twin in zip(contexts, twins, strict=True)]
    weights = resident(normal((1, 70, 90)))

    def work(queue):
        for rows in range(60, 66):
            check(queue, product_of(normal((1, rows, 70)), weights.get(), b_resident=weights), chosen)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, queues))


def test_an_out_of_order_queue_keeps_the_steps_in_order(cl_context, cl_device, chosen):
    out_of_order = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    if not cl_device.queue_properties & out_of_order:
        pytest.skip("the device has no out-of-order queues")
    queue = cl.CommandQueue(cl_context, properties=out_of_order)
    for seed in range(10):
        product = product_of(normal((1, 90, 2000), seed=seed), normal((1, 2000, 70), seed=seed))
        runner.multiply(queue, product, replace(chosen, split_k=4))
        assert_right(product)


def test_a_device_without_float64_says_so_before_any_build(cl_device, monkeypatch):
    monkeypatch.setattr(runner, "hardware", lambda device: ds.gemm.hardware("qualcomm"))
    assert runner.refusal(cl_device, np.dtype("float64"), None) == "has no float64 support"
    assert runner.refusal(cl_device, np.dtype("float16"), SMALL) is None
