"""matmul without a policy, and resident operands."""

import os
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

import dselect as ds
from dselect.core.selection import Outcome
from dselect.gemm import gemm, matmul, resident
from dselect.gemm.default import leases, route
from dselect.gemm.default import policy as default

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
    """Gives the test a default policy of its own, over the CPU and the given resources."""
    with ExitStack() as stack:

        def install(**others):
            policy = stack.enter_context(default.DefaultPolicy({"cpu": ds.discover()["cpu"], **others}))
            monkeypatch.setattr(default, "_default", policy)
            monkeypatch.setattr(route, "_leases", leases.Leases())
            return policy

        yield install


@pytest.fixture
def numpy_only(default_over):
    return default_over()


@pytest.fixture
def sixteenths(monkeypatch):
    """Each leased product seems to take a sixteenth of a second, so a lease lasts for four."""
    monkeypatch.setattr(leases, "perf_counter", count(step=1 / 16).__next__)


def counts(policy):
    return [stats.completed for stats in policy.stats().values()]


def test_small_products_and_the_first_plain_ones_start_no_driver_and_no_thread():
    code = """
a = np.ones((64, 64), "f4")
matmul(a, a), matmul(a.astype("f2"), resident(a)), matmul(a.tolist(), a, epilogue=np.exp, a_mask=[[True]])
matmul(np.ones((400, 400), "c8"), np.ones((400, 400), "c8"))  # large, but only NumPy can do it
matmul(np.ones((400, 400)), np.ones((400, 400)))
print("pyopencl" in sys.modules, threading.active_count())
"""
    assert run_python(code) == "False 1\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_it_works_in_a_forked_child_and_at_exit_and_writes_no_store(tmp_path):
    code = """
import atexit
a = np.ones((400, 400), "f4")
atexit.register(lambda: print("exit", matmul(a, a, alpha=3, epilogue=abs)[0, 0]))
print("parent", matmul(a, a, epilogue=abs)[0, 0], flush=True)
if os.fork() == 0:
    print("child", {float(matmul(a, a, alpha=2, epilogue=abs)[0, 0]) for _ in range(4)}, flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(code, DSELECT_CACHE_DIR=str(tmp_path)) == "parent 400.0\nchild {800.0}\nexit 1200.0\n"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"SQLite" in path.read_bytes()]


def test_inside_a_task_it_runs_in_place(queue, numpy_only):
    with ThreadPoolExecutor(1) as executor, ds.RoundRobinPolicy([executor, queue], capacity=1) as policy:

        def twice(*_):
            return matmul(LARGE, LARGE)[0, 0] + matmul(LARGE, LARGE, policy=policy)[0, 0]

        submissions = [policy.submit(ds.Task("twice", cpu=twice, opencl=twice)) for _ in range(2)]
        assert [submission.result() for submission in submissions] == [800, 800]
    assert "kernel" in submissions[1].explain()
    assert [stats.submitted for stats in (*policy.stats().values(), numpy_only.stats()["cpu"])] == [1, 1, 0]


def test_in_a_done_callback_it_does_not_wait_for_the_thread_that_it_is_on():
    go, product = threading.Event(), Future()
    with ThreadPoolExecutor(1) as executor, ds.FixedResourcePolicy([executor]) as policy:
        submission = policy.submit(ds.Task("wait", cpu=go.wait))
        submission.add_done_callback(lambda _: product.set_result(matmul(LARGE, LARGE, policy=policy)))
        go.set()
        assert product.result(timeout=10)[0, 0] == 400


def test_numpy_runs_on_the_callers_thread(numpy_only):
    assert matmul(LARGE, LARGE, epilogue=lambda z: threading.current_thread()) is threading.current_thread()
    assert numpy_only.stats()["cpu"].completed == 1


def test_a_policy_that_keeps_choosing_numpy_is_asked_less_often_but_still_asked(numpy_only, sixteenths):
    for _ in range(14):
        assert matmul(LARGE, LARGE, epilogue=np.negative)[0, 0] == -400
    assert counts(numpy_only) == [6]  # calls 1 to 4, 9 and 14


def test_a_lease_for_the_plain_product_drops_no_option(numpy_only):
    out = np.empty_like(LARGE)
    assert all(matmul(LARGE, LARGE, out) is out for _ in range(2))
    assert matmul(LARGE, LARGE, alpha=2)[0, 0] == 800
    assert matmul(LARGE, LARGE, beta=1, c=LARGE)[0, 0] == 401
    assert matmul(LARGE, LARGE, a_mask=np.zeros((4, 4), bool))[0, 0] == 0


def test_on_one_processor_a_plain_product_is_tried_elsewhere_only_once_it_has_run_for_long(
    numpy_only, sixteenths, monkeypatch
):
    monkeypatch.setattr(route, "BEFORE_BUILD_SECONDS", 6.0)
    for _ in range(96):
        matmul(LARGE, LARGE)
    assert counts(numpy_only) == [0]
    matmul(LARGE, LARGE)
    assert counts(numpy_only) == [1]


def test_with_a_second_processor_a_plain_product_is_soon_split(default_over, sixteenths):
    a = np.ones((512, 512), "f4")
    with ThreadPoolExecutor(1) as other:
        policy = default_over(other=other)
        for _ in range(81):
            np.testing.assert_array_equal(matmul(a, a), a * 512)
    assert counts(policy) == [1, 1]


def test_a_product_that_suits_the_kernel_starts_there_and_is_measured_later(default_over, queue, monkeypatch):
    monkeypatch.setattr(default, "HEAD_START_SECONDS", 1e-6)  # any run uses up the tenth that it may
    policy = default_over(device=queue)
    for _ in range(9):
        matmul(TALL, TALL.T, epilogue=abs)
    assert counts(policy) == [0, 9]
    for _ in range(4):
        matmul(TALL, TALL.T, epilogue=abs)
    assert counts(policy)[0] >= 2


def test_a_head_start_gives_way_to_a_fault(default_over, queue, monkeypatch):
    def fail(*args):
        raise ds.DeviceError("lost")

    monkeypatch.setattr("dselect.gemm.device.runner.multiply", fail)
    policy = default_over(device=queue)
    assert [matmul(TALL, TALL.T, epilogue=abs)[0, 0] for _ in range(6)] == [64] * 6
    assert 1 <= policy.stats()["device"].failed < 6


@pytest.mark.parametrize(("options", "favoured"), [({}, 0), ({"epilogue": np.negative}, 1)])
def test_the_favourite_is_not_judged_on_runs_that_its_rival_crowded(default_over, queue, options, favoured):
    policy = default_over(device=queue)
    if policy.has_other_processor:
        pytest.skip("the device does not share NumPy's processor")
    request = SimpleNamespace(key="key", work=gemm.work(LARGE, LARGE, **options))

    def counted(side, ended_at):
        report = Outcome(ds.Report.COMPLETION, policy.candidates[side], request, ended_at=ended_at)
        return policy._fair_seconds(report, 0.01)

    rival = 1 - favoured
    settled = [counted(favoured, 1.0), counted(rival, 2.0)]
    assert counted(favoured, 2.01) < 0.7 * settled[0]
    assert counted(rival, 2.02) == settled[1]
    assert counted(favoured, 3.0) == settled[0]


# ---- Residents ----


def test_a_resident_is_a_snapshot_that_nobody_can_change(queue):
    weights = np.ones((20, 20), "f4")
    kept = resident(weights)
    weights[...] = 0
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(kept)[0, 0] = 0
    assert resident(kept) is kept
    for _ in range(2):
        np.testing.assert_array_equal(gemm.run(queue, kept, kept), np.full((20, 20), 20))


def test_only_arrays_of_numbers_can_be_resident():
    for bad in 3.0, [["a"]]:
        with pytest.raises(ValueError, match="pass a vector, a matrix"):
            resident(bad)


def test_the_scheduler_sees_the_transfer_that_a_resident_saves(queue):
    kept = resident(LARGE)
    assert kept.missing_bytes(queue) == LARGE.nbytes
    gemm.run(queue, LARGE, kept)
    assert kept.missing_bytes(queue) == 0
