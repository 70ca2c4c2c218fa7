"""The Dask back end, on a real cluster of two worker processes on loopback."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

import dselect as ds
from dselect.core import context
from dselect.gemm import gemm, resident
from dselect.testing import check_backend

distributed = pytest.importorskip("distributed")

from dselect.backends import dask as dask_backend  # noqa: E402
from dselect.backends.dask.backend import DaskBackend  # noqa: E402
from dselect.backends.dask.pickling import Pickled  # noqa: E402
from dselect.backends.dask.space import WorkerSpace  # noqa: E402

POLICIES = [
    ds.FixedResourcePolicy,
    ds.RoundRobinPolicy,
    ds.DynamicLoadPolicy,
    ds.AutoTunePolicy,
    ds.EarliestFinishPolicy,
]


def start_cluster(workers):
    return distributed.LocalCluster(
        n_workers=workers,
        processes=True,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={
            "dashboard_address": "127.0.0.1:0"
        },  # Its health pages would take port 8787 regardless.
    )


@pytest.fixture(scope="module")
def client():
    with (
        # Or the cluster gives up a killed worker for good, if it happens to be restarting 15 s later.
        import_module("dask").config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        start_cluster(2) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def devices(client):
    return dask_backend.resources(client)


@pytest.fixture
def cpus(devices):
    return {name: resource for name, resource in devices.items() if resource.kind == "cpu"}


@pytest.fixture
def one_cpu(devices):
    with ds.FixedResourcePolicy({"remote": devices["dask:0/cpu"]}) as policy:
        yield policy


@pytest.fixture
def remote_queue(cl_device, devices):
    return next(resource for resource in devices.values() if resource.kind == "opencl")


class Recorder(ds.RoundRobinPolicy):
    reports = ds.Report.TIME

    def initialize_impl(self):
        super().initialize_impl()
        self.timings = []

    def report_impl(self, report):
        self.timings.append(report._replace(request=None))


def worker_name():
    return distributed.get_worker().name


def task(function, **options):
    return ds.Task("test", cpu=function, **options)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_every_worker_offers_its_cpu(cpus):
    assert list(cpus) == ["dask:0/cpu", "dask:1/cpu"]
    with ds.RoundRobinPolicy(cpus) as policy:
        submissions = [policy.submit(task(worker_name)) for _ in range(4)]
    assert [submission.result() for submission in submissions] == [0, 1, 0, 1]
    assert submissions[1].resource is cpus["dask:1/cpu"]


@pytest.mark.parametrize("policy_type", POLICIES)
def test_every_policy_works_beside_local_resources(policy_type, cpus):
    square = task(lambda x: x * x, work=np.size)
    with ThreadPoolExecutor(1) as local, policy_type({**cpus, "local": local}, capacity=2) as policy:
        results = list(policy.imap(square, [np.full(3, number) for number in range(9)]))
    assert [result[0] for result in results] == [number**2 for number in range(9)]
    assert policy.stats()["dask:0/cpu"].completed > 0


def test_the_back_end_conforms(cpus):
    check_backend(DaskBackend(), cpus["dask:0/cpu"])


def test_equal_calls_each_run_and_arguments_are_not_read_as_graphs(one_cpu):
    echo = task(lambda *args, **kwargs: (os.urandom(8), args, kwargs))
    first, second = (one_cpu.submit_and_wait(echo, (len, "abc"), key="k", workers=3) for _ in range(2))
    assert first[0] != second[0]
    assert first[1:] == (((len, "abc"),), {"key": "k", "workers": 3})


@pytest.mark.parametrize("size", [0, 5, 300_000])
def test_arrays_of_any_size_and_layout_come_back_writable(one_cpu, size):
    arrays = [np.arange(2.0 * size), np.arange(2.0 * size)[::-2], np.arange(2.0 * size).reshape(2, size).T]
    results = one_cpu.submit_and_wait(task(lambda arrays: [array + 1 for array in arrays]), arrays)
    for array, result in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(result, array + 1)
        assert result.flags.writeable and result.flags.aligned and array.flags.writeable
    [view] = one_cpu.submit_and_wait(task(lambda array: [array.T]), arrays[2])
    assert view.flags.writeable


def test_the_run_is_timed_on_the_worker_and_the_rest_is_transfer(cpus):
    def upload_and_note(array):
        context.record_transfer(-1000.0, 0)  # Only the worker's clock can add these seconds to the run.
        context.note("from the worker")

    with Recorder(cpus) as policy:
        submission = policy.submit(task(upload_and_note), np.zeros(1000))
    [timing] = policy.timings
    assert timing.seconds > 1000
    assert timing.transfer_bytes == 8000
    assert "from the worker" in submission.explain()


def test_small_work_stays_local(cpus):
    with ThreadPoolExecutor(1) as local, ds.EarliestFinishPolicy({**cpus, "local": local}) as policy:
        pids = [policy.submit_and_wait(task(os.getpid)) for _ in range(60)]
    assert pids[30:].count(os.getpid()) >= 27


def test_a_workers_opencl_device_runs_tasks_with_its_own_queue(remote_queue):
    def describe(queue, greeting):
        return greeting, os.getpid(), queue.device.name, ds.current_resource() is queue

    with ds.FixedResourcePolicy([remote_queue]) as policy:
        greeting, pid, name, is_current = policy.submit_and_wait(ds.Task("where", opencl=describe), "hello")
    assert (greeting, name, is_current) == ("hello", remote_queue.device.name, True)
    assert pid != os.getpid()


def test_gemm_runs_on_a_workers_opencl_device_and_integers_go_to_its_cpu(remote_queue, cpus):
    a, b = np.random.default_rng(0).random((2, 40, 40), np.float32)
    weights, integers = resident(b), np.arange(4).reshape(2, 2)
    with ds.DynamicLoadPolicy({"opencl": remote_queue, **cpus}) as policy:
        for _ in range(2):
            np.testing.assert_allclose(policy.submit_and_wait(gemm, a, weights), a @ b, rtol=1e-5)
        np.testing.assert_array_equal(policy.submit_and_wait(gemm, integers, integers), integers @ integers)
    assert [(each.completed, each.failed) for each in policy.stats().values()] == [(2, 0), (1, 0), (0, 0)]


def test_an_opencl_error_keeps_its_type_and_the_worker_says_whose_fault_it_is(remote_queue):
    import pyopencl as cl

    def lose_the_device(queue):
        event = cl.UserEvent(queue.context)
        event.set_status(cl.status_code.OUT_OF_RESOURCES)
        event.wait()

    with ds.FixedResourcePolicy([remote_queue]) as policy:
        fault = policy.submit(ds.Task("fault", opencl=lose_the_device)).exception()
        bug = policy.submit(ds.Task("bug", opencl=lambda queue: cl.Buffer(queue.context, 0, 0))).exception()
    assert (type(fault), type(bug)) == (cl.RuntimeError, cl.LogicError)
    assert "INVALID_BUFFER_SIZE" in str(bug)
    assert [DaskBackend().is_fault(error) for error in (fault, bug)] == [True, False]


def values_on(dask_worker):
    return sum(isinstance(value, Pickled) for value in dask_worker.data.values())


def test_a_resident_operand_crosses_once_per_worker_and_is_released_with_it(client, cpus):
    gc.collect()
    eventually(lambda: sum(client.run(values_on).values()) == 0)
    weights = resident(np.ones((300, 300)))
    with Recorder(cpus) as policy:
        submissions = [policy.submit(task(lambda w: (worker_name(), id(w))), weights) for _ in range(8)]
    assert len({submission.result() for submission in submissions}) == 2
    assert sorted(timing.transfer_bytes for timing in policy.timings)[:4] == [0] * 4  # The others waited.
    assert list(client.run(values_on).values()) == [1, 1]

    del weights
    eventually(lambda: sum(client.run(values_on).values()) == 0)


def test_a_chain_goes_from_worker_to_worker_and_only_its_end_comes_back(client, cpus, monkeypatch):
    downloads, download = [], WorkerSpace.download
    monkeypatch.setattr(WorkerSpace, "download", lambda *args: downloads.append(1) or download(*args))
    step = task(lambda x: (x + 1, x.sum(keepdims=True), worker_name()), staged=True)
    with ds.DynamicLoadPolicy(cpus) as policy:
        x, workers = np.zeros(1000), []
        for name in [*cpus] * 2:
            x, total, worker = policy.submit_and_wait(step.options(on=name), x)
            workers.append(worker)
    copies = [x.on(resource).future for resource in cpus.values()]
    client.amm.run_once()  # It drops replicas, so each worker's copy must be the only one under its key.
    holders = client.who_has(copies)
    assert [list(holders[copy.key]) for copy in copies] == [[each.address] for each in cpus.values()]
    assert (workers, downloads) == ([0, 1, 0, 1], [])
    assert (set(x.get()), total.get(), downloads) == ({4}, [3000], [1, 1])

    del x, total, copies
    eventually(lambda: sum(client.run(values_on).values()) == 0)


def test_a_kept_product_stays_on_the_workers_device_until_a_task_elsewhere_needs_it(remote_queue, cpus):
    def where(queue, x):
        return type(x).__module__, x.queue == queue

    a = np.random.default_rng(0).random((40, 40), np.float32)
    with ds.DynamicLoadPolicy({"opencl": remote_queue, **cpus}) as policy:
        square = policy.enqueue(gemm.options(on="opencl"), a, a, keep=True)
        found = policy.enqueue(ds.Task("where", opencl=where, staged=True), square)
        cube = policy.enqueue(gemm.options(on="dask:1/cpu"), square, a)
    assert found.result() == ("pyopencl.array", True)
    assert square.result().host is None
    np.testing.assert_allclose(cube.result(), a @ a @ a, rtol=1e-5)


def test_a_workers_opencl_device_is_passed_over_for_staged_arrays_that_it_cannot_hold(
    remote_queue, cpus, monkeypatch
):
    monkeypatch.setattr(remote_queue.device, "max_mem_alloc_size", 80)
    monkeypatch.setattr(remote_queue, "info", replace(remote_queue.info, capacity_bytes=100))
    where = ds.Task("where", cpu=lambda x, y=0: "cpu", opencl=lambda queue, x, y=0: "opencl", staged=True)
    largest = np.zeros(10)
    with ds.DynamicLoadPolicy({"opencl": remote_queue, **cpus}) as policy:
        assert policy.submit_and_wait(where.options(on="opencl"), largest, largest) == "opencl"
        for x, y, reason in [
            (np.zeros(1, np.dtype("f4").newbyteorder()), 0, "cannot hold an array of [<>]f4"),
            (0, np.zeros(1, object), "cannot hold an array of object"),
            (resident(np.zeros(11)), 0, "has buffers of at most 80 bytes, and an array takes 88"),
            (largest, np.zeros(3), "has room for 100 bytes, and the arguments take 104"),
        ]:
            assert policy.submit_and_wait(where, x, y=y) == "cpu"
            with pytest.raises(ds.NoResourceError, match=f"'opencl' {reason}"):
                policy.submit(where.options(on="opencl"), x, y=y)


def test_enqueued_tasks_wait_for_their_inputs_and_share_their_failures(cpus):
    with ds.EarliestFinishPolicy(cpus) as policy:
        total = policy.enqueue(task(pow), policy.enqueue(task(abs), -3), policy.enqueue(task(len), "ab"))
        doomed = policy.enqueue(task(abs), policy.enqueue(task(divmod), 1, 0))
        assert total.result() == 9
        assert isinstance(doomed.exception(), ZeroDivisionError)


def test_launchers_submit_as_to_an_executor_or_through_the_client(one_cpu):
    def through_the_client(resource):
        return resource.client.submit(worker_name, workers=[resource.address], pure=False)

    assert one_cpu.submit_and_wait(lambda resource, x: resource.submit(pow, x, 2), 7) == 49
    assert one_cpu.submit_and_wait(through_the_client) == 0
    assert one_cpu.submit_and_wait(lambda resource: ds.current_resource() is resource) is True
    with pytest.raises(ZeroDivisionError):
        one_cpu.submit_and_wait(lambda resource: resource.submit(divmod, 1, 0))


def test_task_run_works_on_a_dask_resource_and_inside_a_worker(cpus, one_cpu):
    inner = task(worker_name)
    assert inner.run(cpus["dask:1/cpu"]) == 1
    assert one_cpu.submit_and_wait(task(lambda: inner.run(ds.current_resource()))) == 0


def test_a_staged_task_that_is_run_with_no_arrays_leaves_its_result_on_the_worker(remote_queue, cpus):
    def on_device(queue, size):
        return import_module("pyopencl.array").to_device(queue, np.ones(size))

    ones = ds.Task("ones", cpu=np.ones, opencl=on_device, staged=True)
    for resource in (cpus["dask:0/cpu"], remote_queue):
        kept = ones.run(resource, 2)
        assert (kept.host, list(kept.get())) == (None, [1, 1])


def test_a_task_that_has_not_left_can_be_cancelled(one_cpu, tmp_path):
    gate = tmp_path / "gate"
    waiting = [one_cpu.submit(task(lambda: eventually(gate.exists))) for _ in range(2)]
    last = one_cpu.submit(task((tmp_path / "ran").touch))
    eventually(waiting[0].running)
    cancelled = waiting[0].cancel(), last.cancel()
    gate.touch()
    one_cpu.close()
    assert cancelled == (False, True)
    assert not (tmp_path / "ran").exists()


class Picky(Exception):
    def __init__(self, row, *, column):
        super().__init__(f"bad cell {row}:{column}")
        self.row = row
        self.lock = threading.Lock()


def test_an_exception_has_its_own_type_and_the_workers_traceback(one_cpu):
    def deep_inside():
        raise Picky(3, column=4)

    error = one_cpu.submit(task(deep_inside)).exception()
    assert (type(error), str(error), error.row) == (Picky, "bad cell 3:4", 3)
    assert "in deep_inside" in "".join(traceback.format_exception(error))
    assert not DaskBackend().is_fault(error)


def test_a_task_that_cannot_be_pickled_runs_locally_or_is_refused(cpus, one_cpu):
    lock = threading.Lock()
    stuck = task(lambda: lock.locked())
    with pytest.raises(ds.NoResourceError, match=r"'remote' is another process.*cannot be pickled"):
        one_cpu.submit(stuck)
    with ThreadPoolExecutor(1) as local, ds.RoundRobinPolicy({**cpus, "local": local}) as policy:
        assert policy.submit(stuck).resource is local


def test_arguments_and_results_that_cannot_be_pickled_give_clear_errors(one_cpu):
    with pytest.raises(TypeError, match="arguments cannot be pickled"):
        one_cpu.submit_and_wait(task(id), threading.Lock())
    with pytest.raises(TypeError, match="result cannot be pickled"):
        one_cpu.submit_and_wait(task(lambda: threading.Lock()))
    assert one_cpu.submit_and_wait(task(abs), -1) == 1


def test_an_output_array_is_never_silently_left_unwritten(cpus, one_cpu):
    a, out = np.eye(2), np.zeros((2, 2))
    negate = task(lambda x, out: np.negative(x, out))
    for call in ((negate, a, out), (gemm, a, a, out)):
        with pytest.raises(ds.NoResourceError, match="copy of out"):
            one_cpu.submit(*call)
        with pytest.raises(ds.NoResourceError, match="copy of out"):
            one_cpu.submit(*call[:-1], out=out)
    with pytest.raises(ValueError, match="only a copy"):
        one_cpu.submit_and_wait(task(lambda target: target.fill(1)), out)

    with ThreadPoolExecutor(1) as local, ds.RoundRobinPolicy({**cpus, "local": local}) as policy:
        policy.submit_and_wait(negate, a, out=out)
    np.testing.assert_array_equal(out, -a)


def test_dasks_own_executor_refuses_out_and_gives_errors_and_results_as_a_thread_would(client):
    def fail():
        raise Picky(3, column=4)

    out, negate = np.zeros(3), task(np.negative)
    with client.get_executor() as pool, ds.FixedResourcePolicy([pool]) as policy:
        with pytest.raises(ds.NoResourceError, match="copy of out"):
            policy.submit_and_wait(negate, np.ones(3), out=out)
        assert policy.submit(task(fail)).exception().row == 3
        for size in (5, 300_000):
            assert policy.submit_and_wait(task(np.ravel), np.ones(size)).flags.writeable
            assert policy.submit_and_wait(negate, np.ones(size)).flags.writeable


def test_a_killed_worker_is_a_fault_that_retries_move_from_and_its_restart_is_used(cpus, tmp_path):
    def record_and_wait(weights, label):
        with open(tmp_path / f"{label}-on-{worker_name()}", "a") as file:
            file.write("x")
        if worker_name() == 1:
            time.sleep(600)
        return worker_name()

    victim = cpus["dask:1/cpu"]
    pid, weights = task(os.getpid).run(victim), resident(np.ones(4))
    with (
        ds.DynamicLoadPolicy([victim, cpus["dask:0/cpu"]]) as policy,
        ds.FixedResourcePolicy([victim]) as fixed,
    ):
        moved = policy.submit(task(record_and_wait, retries=1), weights, "moved")
        eventually((tmp_path / "moved-on-1").exists)
        doomed = [fixed.submit(task(record_and_wait), weights, "doomed")]
        eventually(doomed[0].running)
        os.kill(pid, signal.SIGKILL)
        assert moved.result() == 0
        with pytest.raises(ds.DeviceError, match="Dask worker '1'"):
            doomed[0].result()

        total = task(lambda weights: np.sum(weights))
        eventually(lambda: fixed.submit(total, weights).exception() is None)
        assert fixed.submit_and_wait(task(os.getpid)) != pid
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "moved-on-1": "x",
        "moved-on-0": "x",
    }


@pytest.mark.parametrize("whole_cluster", [True, False])
def test_after_a_restart_the_next_task_runs_and_a_lost_result_says_so(client, cpus, one_cpu, whole_cluster):
    weights, total = resident(np.ones(4)), task(lambda weights: np.sum(weights))
    assert one_cpu.submit_and_wait(total, weights) == 4
    kept = one_cpu.submit_and_wait(ds.Task("ones", cpu=np.ones, staged=True), 4)
    if whole_cluster:
        client.restart()
    else:
        client.restart_workers([cpus["dask:0/cpu"].address])
    assert one_cpu.submit_and_wait(total, weights) == 4
    with pytest.raises(ds.DeviceError, match=r"task 'ones' on 'dask:0/cpu' is lost"):
        kept.get()


def test_a_result_outlives_a_worker_that_retires(client, cpus, monkeypatch):
    async def start_worker():  # In this process, which takes far less time than a new one.
        where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        return await distributed.Worker(client.scheduler.address, name="guest", memory_limit=0, **where)

    worker = client.sync(start_worker)
    try:
        guest = dask_backend.resources(client)["dask:guest/cpu"]
        read, passed_on = task(lambda x: (x + 1, x + 2), staged=True).run(guest, np.zeros(2))
        client.retire_workers([worker.address], close_workers=False)
    finally:
        client.sync(worker.close)
    # So that the worker is found missing both before the download and during it.
    monkeypatch.setattr("dselect.backends.dask.connection.POLL_SECONDS", 0)
    assert list(read.get()) == [1, 1]
    assert [task(np.sum, staged=True).run(resource, passed_on) for resource in cpus.values()] == [4, 4]
    assert passed_on.host is None


def test_a_call_for_an_earlier_worker_at_the_same_address_is_not_run(client):
    from dselect.backends.dask import worker as dask_worker
    from dselect.backends.dask.pickling import pack

    destination = dask_worker.Destination("the previous worker", "cpu", client.id)
    assert client.submit(dask_worker.serve, destination, pack(None)[0], pure=False).result() is None


def test_closing_the_client_fails_tasks_and_hangs_none(client, tmp_path):
    gate = tmp_path / "gate"
    with distributed.Client(client.scheduler.address, set_as_default=False) as second:
        policy = ds.FixedResourcePolicy(dask_backend.resources(second))
        submissions = [policy.submit(task(lambda: eventually(gate.exists))) for _ in range(4)]
        eventually(submissions[0].running)
    errors = [submission.exception() for submission in [*submissions, policy.submit(task(int))]]
    gate.touch()
    policy.close()
    assert {type(error) for error in errors} == {ds.DeviceError}
    with pytest.raises(RuntimeError, match="client is closed"):
        dask_backend.resources(second)


def test_a_worker_that_cannot_describe_itself_is_left_out_with_a_warning(client, cpus):
    def set_devices(value):
        from dselect.backends.dask import worker as dask_worker

        os.environ["DSELECT_DEVICES"] = value
        dask_worker._discover_once.cache_clear()

    broken = [cpus["dask:0/cpu"].address]
    client.run(set_devices, "no such device", workers=broken)
    try:
        with pytest.warns(ds.DselectWarning, match="cannot use Dask workers.*no such device"):
            found = dask_backend.resources(client)
    finally:
        client.run(set_devices, os.environ.get("DSELECT_DEVICES", ""), workers=broken)
    assert {name.partition("/")[0] for name in found} == {"dask:1"}


def test_resources_needs_a_client_with_workers():
    with pytest.raises(TypeError, match=r"distributed\.Client"):
        dask_backend.resources("tcp://127.0.0.1:8786")
    with (
        start_cluster(0) as cluster,
        distributed.Client(cluster, set_as_default=False) as empty,
        pytest.raises(ValueError, match="wait_for_workers"),
    ):
        dask_backend.resources(empty)


def test_a_missing_extra_names_the_install_command():
    script = "import sys; sys.modules['distributed'] = None; import dselect.backends.dask"
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[dask]"' in finished.stderr.splitlines()[-1]
