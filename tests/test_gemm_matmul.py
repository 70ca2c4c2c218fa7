"""matmul without a policy, and resident operands."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import dselect as ds
from dselect.gemm import default_policy, gemm, matmul, residency, resident
from dselect.gemm.call import parse
from dselect.selection import Outcome

LARGE = np.ones((400, 400), "f4")


def run_python(code, **environment):
    preamble = "import os, sys, threading, numpy as np; from dselect.gemm import matmul, resident\n"
    done = subprocess.run(
        [sys.executable, "-c", preamble + code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def numpy_only(monkeypatch):
    """A default policy of its own, over the CPU alone."""
    with default_policy.DefaultPolicy({"cpu": ds.discover()["cpu"]}) as policy:
        monkeypatch.setattr(default_policy, "_default", policy)
        yield policy


def test_small_products_start_no_driver_and_no_thread():
    code = """
a = np.ones((64, 64), "f4")
matmul(a, a), matmul(a.astype("f2"), resident(a)), matmul(a.tolist(), a, epilogue=np.exp, a_mask=[[True]])
matmul(np.ones((400, 400), "c8"), np.ones((400, 400), "c8"))  # large, but only NumPy can do it
print("pyopencl" in sys.modules, threading.active_count())
"""
    assert run_python(code) == "False 1\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_it_works_in_a_forked_child_and_at_exit_and_writes_no_store(tmp_path):
    code = """
import atexit
a = np.ones((400, 400), "f4")
atexit.register(lambda: print("exit", matmul(a, a, alpha=3)[0, 0]))
print("parent", matmul(a, a)[0, 0], flush=True)
if os.fork() == 0:
    print("child", {float(matmul(a, a, alpha=2)[0, 0]) for _ in range(4)}, flush=True)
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


def test_numpy_runs_on_the_callers_thread(numpy_only):
    assert matmul(LARGE, LARGE, epilogue=lambda z: threading.current_thread()) is threading.current_thread()
    assert numpy_only.stats()["cpu"].completed == 1


def test_a_policy_that_keeps_choosing_numpy_is_asked_less_often_but_still_asked(numpy_only, monkeypatch):
    monkeypatch.setattr(default_policy, "LONGEST_LEASE_SECONDS", 1e3)
    monkeypatch.setattr(default_policy, "BUILD_LEASE_SECONDS", 0)
    out = np.empty_like(LARGE)
    for _ in range(50):
        assert matmul(LARGE, LARGE, out) is out
    assert numpy_only.stats()["cpu"].completed == 5  # calls 1, 2, 3, 12 and 45
    assert matmul(LARGE, LARGE, alpha=2)[0, 0] == 800  # a lease for the plain product drops no option


def test_a_plain_product_that_settles_on_numpy_is_long_spared_further_trials(numpy_only, monkeypatch):
    monkeypatch.setattr(default_policy, "BUILD_LEASE_SECONDS", 1e6)
    for _ in range(20):
        matmul(LARGE, LARGE)
    assert numpy_only.stats()["cpu"].completed == 2


def test_with_a_second_processor_the_default_policy_splits(monkeypatch):
    a = np.ones((512, 512), "f4")
    with (
        ThreadPoolExecutor(1) as other,
        default_policy.DefaultPolicy({"cpu": ds.discover()["cpu"], "other": other}) as policy,
    ):
        monkeypatch.setattr(default_policy, "_default", policy)
        np.testing.assert_array_equal(matmul(a, a), a * 512)
    assert [stats.completed for stats in policy.stats().values()] == [1, 1]


@pytest.mark.parametrize(("options", "favoured"), [({}, 0), ({"epilogue": np.negative}, 1)])
def test_the_expected_winner_is_not_judged_on_runs_that_its_rival_crowded(cl_device, options, favoured):
    with default_policy.DefaultPolicy(ds.discover()) as policy:
        pair = [c for c in policy.candidates if c.silicon == policy.candidates[0].silicon]
        if len(pair) < 2:
            pytest.skip("no OpenCL device shares the processor")
        request = SimpleNamespace(key="key")
        policy._new_history("key", parse(LARGE, LARGE, **options))

        def counted(side, ended_at):
            report = Outcome(ds.Report.COMPLETION, pair[side], request, ended_at=ended_at)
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


class Buffer:
    pass


class Device:
    global_mem_size = 600  # of which residents may take half


def test_the_least_recently_used_copy_makes_room():
    queue, other = (SimpleNamespace(context=None, device=Device()) for _ in range(2))
    residents, made = [resident(np.zeros(100, "i1")) for _ in range(4)], []

    def use(index, queue=queue):
        residents[index].on_device(queue, "packed", lambda: (made.append(index), 100))

    for index in 0, 1, 2, 0:
        use(index)
    use(1, other)
    use(3)
    assert made == [0, 1, 2, 1, 3]
    assert [each.missing_bytes(queue) for each in residents] == [0, 100, 0, 0]
    assert residency.release_memory(queue)
    assert [each.missing_bytes(queue) for each in residents] == [100] * 4
    assert residents[1].missing_bytes(other) == 0


def test_copies_go_with_their_resident():
    kept = resident(np.zeros(4))
    buffer = weakref.ref(
        kept.on_device(SimpleNamespace(context=None, device=Device()), 0, lambda: (Buffer(), 1))
    )
    assert buffer() is not None
    del kept
    gc.collect()
    assert buffer() is None
