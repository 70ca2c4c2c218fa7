"""matmul without a policy: where it runs, and how it behaves in somebody else's program."""

import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import dselect as ds
from dselect.gemm import GemmDesc, gemm, get_best_config, matmul, resident
from dselect.opencl import builds
from dselect.operations import default
from dselect.operations.turns import Schedule

LARGE = np.ones((400, 400), "f4")
TALL = np.ones((1024, 64), "f4")


def run_python(code, **environment):
    preamble = "import os, sys, threading, numpy as np; from dselect.gemm import matmul, resident\n"
    done = subprocess.run(
        [sys.executable, "-c", preamble + code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def default_over(monkeypatch):
    """Has discovery find the CPU and the given resources, with nothing timed yet. Gives their policy."""
    with ExitStack() as stack:

        def install(**others):
            devices = default.Devices.of({"cpu": ds.discover()["cpu"], **others})
            monkeypatch.setattr(default, "_devices", devices)
            monkeypatch.setattr(default, "_schedule", Schedule())
            monkeypatch.setattr(default, "_classes", {})
            return stack.enter_context(devices.policy)

        yield install


@pytest.fixture
def launches(monkeypatch, default_over, queue):
    """The threads on which `gemm` went to the host's kernel. NumPy stands in for it, to save the builds."""
    default_over(device=queue)
    if default._devices.host_queue is None:
        pytest.skip("the device is not the host's processor")
    threads = []

    def launch(queue, call):
        threads.append(threading.current_thread())
        return gemm.run_on_host(call)

    monkeypatch.setattr(gemm, "run_on_queue", launch)
    return threads


@pytest.fixture
def sixteenths(monkeypatch):
    """Each product seems to take a sixteenth of a second."""
    monkeypatch.setattr(default, "perf_counter", itertools.count(step=1 / 16).__next__)


def test_small_products_and_the_first_plain_ones_start_no_driver_and_no_thread():
    code = """
a = np.ones((64, 64), "f4")
matmul(a, a), matmul(a.astype("f2"), resident(a)), matmul(a.tolist(), a, epilogue=np.exp, a_mask=[[True]])
a = np.ones((256, 256), "f4")
[matmul(a, resident(a), epilogue=abs, keep=True) for _ in range(50)]
matmul(np.ones((400, 400), "c8"), np.ones((400, 400), "c8"))  # large, but only NumPy can do it
matmul(np.ones((400, 400)), np.ones((400, 400)))
print("pyopencl" in sys.modules, threading.active_count())
"""
    assert run_python(code) == "False 1\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_it_works_in_a_forked_child_after_the_main_thread_and_at_exit_and_writes_no_store(tmp_path):
    code = """
import atexit
a = np.ones((600, 600), "f2")
atexit.register(lambda: print("exit", float(matmul(a, a, alpha=3)[0, 0])))
print("parent", matmul(a, a)[0, 0], flush=True)
if os.fork() == 0:
    print("child", {float(matmul(a, a, alpha=2)[0, 0]) for _ in range(4)}, flush=True)
    os._exit(0)
os.wait()
threading.Thread(target=lambda: (threading.main_thread().join(), print("late", matmul(a, a)[0, 0]))).start()
"""
    printed = run_python(code, DSELECT_CACHE_DIR=str(tmp_path))
    assert printed == "parent 600.0\nchild {1200.0}\nlate 600.0\nexit 1800.0\n"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"SQLite" in path.read_bytes()]


def test_the_main_thread_may_end_during_discovery():
    code = """
a = np.ones((600, 600), "f2")
threading.Thread(target=lambda: print(matmul(a, a)[0, 0])).start()
"""
    assert run_python(code) == "600.0\n"


def test_inside_a_task_it_runs_in_place(queue, default_over):
    unused = default_over()
    with ThreadPoolExecutor(1) as executor, ds.RoundRobinPolicy([executor, queue], capacity=1) as policy:

        def twice(*_):
            return matmul(LARGE, LARGE)[0, 0] + matmul(LARGE, LARGE, policy=policy)[0, 0]

        submissions = [policy.submit(ds.Task("twice", cpu=twice, opencl=twice)) for _ in range(2)]
        assert [submission.result() for submission in submissions] == [800, 800]
    assert "kernel" in submissions[1].explain()
    assert [stats.submitted for stats in (*policy.stats().values(), unused.stats()["cpu"])] == [1, 1, 0]


def test_in_a_done_callback_it_does_not_wait_for_the_thread_that_it_is_on():
    go, product = threading.Event(), Future()
    with ThreadPoolExecutor(1) as executor, ds.FixedResourcePolicy([executor]) as policy:
        submission = policy.submit(ds.Task("wait", cpu=go.wait))
        submission.add_done_callback(lambda _: product.set_result(matmul(LARGE, LARGE, policy=policy)))
        go.set()
        assert product.result(timeout=10)[0, 0] == 400


def test_a_product_that_suits_the_kernel_starts_there_on_the_callers_thread(launches):
    assert matmul(TALL, TALL.T, epilogue=abs)[0, 0] == 64
    assert launches == [threading.current_thread()]


def test_one_that_may_gain_there_waits_for_a_build_only_if_it_is_called_again(launches, sixteenths):
    weights = resident(LARGE)
    matmul(LARGE, weights)
    assert not launches
    assert matmul(LARGE, weights)[0, 0] == 400
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("seconds", "beside_kernels", "is_tried"), [(2e-5, 0, 0), (2e-5, 1, 1), (1e-3, 0, 1)]
)
def test_a_small_product_waits_for_a_build_only_if_that_can_pay(
    launches, monkeypatch, seconds, beside_kernels, is_tried
):
    monkeypatch.setattr(default, "perf_counter", itertools.count(step=seconds).__next__)
    for _ in range(2 * beside_kernels):
        matmul(TALL, TALL.T, epilogue=abs)
    launches.clear()
    for _ in range(60):
        matmul(TALL[:200], TALL[:200].T, epilogue=abs)
    assert bool(launches) == is_tried


def test_numpy_gets_no_large_product_if_the_environment_hides_it(launches, sixteenths, monkeypatch):
    monkeypatch.setenv("DSELECT_DEVICES", "opencl")
    for _ in range(50):
        matmul(LARGE, LARGE)
    assert len(launches) == 50


def test_a_plain_product_is_tried_in_the_kernel_only_once_it_has_run_for_long(launches, monkeypatch):
    monkeypatch.setattr(default, "perf_counter", itertools.count().__next__)  # a second a call
    for _ in range(30):
        matmul(LARGE, LARGE)
    assert not launches
    matmul(LARGE, LARGE)
    assert len(launches) == 1


def test_a_plain_product_among_fused_ones_soon_joins_them_in_the_kernel(launches, sixteenths):
    for _ in range(8):
        matmul(TALL, TALL.T, epilogue=abs)
        matmul(LARGE, LARGE)
    assert len(launches) > 8


def test_a_config_goes_to_the_kernel_however_small_the_product(launches, queue):
    a = np.ones((8, 8), "f4")
    assert matmul(a, a, config=get_best_config(GemmDesc(8, 8, 8, "float32", queue.device)))[0, 0] == 8
    assert len(launches) == 1


def test_a_config_without_a_device_is_refused(default_over):
    default_over()
    with pytest.raises(ds.NoResourceError, match="config= is for the OpenCL kernel"):
        matmul(LARGE, LARGE, config=get_best_config(GemmDesc(8, 8, 8)))


def test_with_a_second_processor_a_plain_product_is_soon_split(default_over, sixteenths):
    a = np.ones((512, 512), "f4")
    with ThreadPoolExecutor(1) as other:
        policy = default_over(other=other)
        for _ in range(5 * 16):
            matmul(a, a)
        assert not any(stats.submitted for stats in policy.stats().values())
        for _ in range(6):
            np.testing.assert_array_equal(matmul(a, a), a * 512)
    assert all(stats.completed for stats in policy.stats().values())


def test_the_kernel_is_not_judged_on_runs_that_waited_for_builds(launches, monkeypatch):
    clock = [0.0]

    def on_host(call):
        clock[0] += 0.01

    def on_queue(queue, call):
        launches.append(None)
        builds.count += len(launches) <= 3
        clock[0] += 2 if len(launches) <= 3 else 0.005

    monkeypatch.setattr(default, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(gemm, "run_on_host", on_host)
    monkeypatch.setattr(gemm, "run_on_queue", on_queue)
    for _ in range(100):
        matmul(LARGE, LARGE, epilogue=abs)
    assert len(launches) == 99


def test_after_a_fault_numpy_takes_over(launches, monkeypatch):
    def fail(*args):
        launches.append(None)
        raise ds.DeviceError("lost")

    monkeypatch.setattr(gemm, "run_on_queue", fail)
    assert [matmul(TALL, TALL.T, epilogue=abs)[0, 0] for _ in range(6)] == [64] * 6
    assert len(launches) == 1


def test_under_a_thread_limit_it_runs_on_that_many_cores(launches, queue, monkeypatch):
    from threadpoolctl import threadpool_limits

    if default.threads.limit() is None or queue.device.partition_max_sub_devices < 2:
        pytest.skip("NumPy's BLAS has no thread limit, or the device cannot be partitioned")
    monkeypatch.setattr(gemm, "run_on_queue", lambda queue, call: queue.device.max_compute_units)
    for limit in 1, 2, 1:
        with threadpool_limits(limit):
            assert matmul(TALL, TALL.T, epilogue=abs) == limit


def test_kernels_keep_to_the_thread_limit_that_numpy_obeys(queue, monkeypatch):
    from threadpoolctl import threadpool_info, threadpool_limits

    if not any(library["user_api"] == "blas" for library in threadpool_info()):
        pytest.skip("NumPy's BLAS has no thread limit")
    products = []
    monkeypatch.setattr("dselect.gemm.device.launch_cache.multiply", lambda *args: products.append(args[-1]))
    for limit in 1, 2, 1:
        with threadpool_limits(limit):
            gemm.run(queue, LARGE, LARGE)
    assert [product.threads for product in products] == [1, 2, 1]
