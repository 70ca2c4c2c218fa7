"""gemm among several resources: refusals, retries, other processes, threads, and splitting."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import dselect as ds
from dselect.gemm import GemmDesc, gemm, get_best_config, matmul, resident
from dselect.gemm.split import submit as split


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype("f4")


def counts(policy):
    return [stats.completed for stats in policy.stats().values()]


def halve(z):
    return z / 2


@pytest.fixture
def executor():
    with ThreadPoolExecutor(1) as executor:
        yield executor


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("dtype", ["i8", "c8", object])
def test_dtypes_without_a_kernel_go_elsewhere(queue, executor, dtype):
    a = integers(4, 4).astype(dtype)
    with ds.RoundRobinPolicy([queue, executor]) as policy:
        submission = policy.submit(gemm, a, a)
        assert submission.resource is executor
        np.testing.assert_array_equal(submission.result(), a @ a, strict=True)
    with ds.RoundRobinPolicy([queue]) as policy, pytest.raises(ds.NoResourceError, match="no kernel for"):
        policy.submit(gemm, a, a)


def test_exact_numbers_stay_exact():
    third = np.full((2, 2), Fraction(1, 3))
    assert matmul(third, third, alpha=9).tolist() == [[2, 2], [2, 2]]


def test_a_config_keeps_the_product_off_numpy(queue, executor):
    a = integers(8, 8)
    config = get_best_config(GemmDesc(8, 8, 8, "float32", queue.device))
    with ds.RoundRobinPolicy([executor, queue]) as policy:
        np.testing.assert_array_equal(matmul(a, a, config=config, policy=policy), a @ a)
    assert counts(policy) == [0, 1]


@pytest.mark.parametrize("shared", ["a", "c"])
def test_a_fault_halfway_is_retried_on_intact_inputs(queue, executor, monkeypatch, shared):
    def scribble_and_fail(queue, config, product):
        product.out[...] = np.nan
        raise ds.DeviceError("the card fell off the bus")

    monkeypatch.setattr("dselect.gemm.device.launch_cache.multiply", scribble_and_fail)
    arrays = {"a": integers(9, 9), "c": integers(9, 9, seed=1)}
    b = integers(9, 9, seed=2)
    expected = arrays["a"] @ b + arrays["c"]
    with ds.RoundRobinPolicy([queue, executor]) as policy:
        policy.submit_and_wait(gemm, arrays["a"], b, arrays[shared], beta=1, c=arrays["c"])
    np.testing.assert_array_equal(arrays[shared], expected)


def test_a_second_fault_is_the_callers(queue, monkeypatch):
    attempts = []

    def fail(*args):
        attempts.append(None)
        raise ds.DeviceError("lost")

    monkeypatch.setattr("dselect.gemm.device.launch_cache.multiply", fail)
    with ds.RoundRobinPolicy([queue]) as policy, pytest.raises(ds.DeviceError, match="lost"):
        policy.submit_and_wait(gemm, integers(2, 2), integers(2, 2))
    assert len(attempts) == 2


@pytest.mark.parametrize("kind", [ds.RoundRobinPolicy, ds.EarliestFinishPolicy])
def test_submissions_are_operands_and_options_apply(queue, executor, kind):
    x, w, go = integers(20, 20), integers(20, 20, seed=1), threading.Event()
    with kind({"cpu": executor, "device": queue}) as policy:
        first = policy.enqueue(ds.Task("load", cpu=lambda: go.wait() and x))
        hidden = policy.enqueue(gemm.options(on="device", work=1e6), first, resident(w), keep=True)
        last = policy.enqueue(gemm.options(on="cpu", priority=1), w, hidden, beta=1, c=first, epilogue=halve)
        misfit = policy.enqueue(gemm, hidden, integers(3, 3))
        go.set()
        np.testing.assert_array_equal(last.result(), (w @ (x @ w) + x) / 2)
        assert isinstance(hidden.result(), ds.Resident)
        assert (hidden.resource_name, last.resource_name) == ("device", "cpu")
        assert isinstance(misfit.exception(), ValueError)
        with pytest.raises(TypeError, match=r"pass its \.result"):
            matmul(first, w)


def test_gemm_survives_pickling(executor):
    a = integers(3, 3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(gemm)).run(executor, a, a), a @ a)


def test_a_process_pool_runs_everything_but_out(pool, executor):
    a, out = integers(5, 5), np.zeros((5, 5), "f4")
    with ds.RoundRobinPolicy([pool]) as policy:
        result = policy.submit_and_wait(gemm, a, resident(a), epilogue=halve, a_mask=[[True]])
        np.testing.assert_array_equal(result, a @ a / 2)
        for args, kwargs in ((a, a, out), {}), ((a, a), {"out": out}):
            with pytest.raises(ds.NoResourceError, match="copy of out"):
                policy.submit(gemm, *args, **kwargs)
    with ds.RoundRobinPolicy([pool, executor]) as policy:
        assert policy.submit_and_wait(gemm, a, a, out) is out
    np.testing.assert_array_equal(out, a @ a)


def test_an_epilogue_that_cannot_be_pickled_keeps_the_product_in_this_process(pool, executor):
    a = integers(5, 5)
    with ds.RoundRobinPolicy([pool, executor]) as policy:
        np.testing.assert_array_equal(policy.submit_and_wait(gemm, a, a, epilogue=lambda z: -z), -a @ a)
    with ds.RoundRobinPolicy([pool]) as policy, pytest.raises(ds.NoResourceError, match="pickled"):
        policy.submit(gemm, a, a, epilogue=lambda z: -z)


def test_keys_tell_apart_what_costs_differently_and_nothing_else():
    a, full, sparse = integers(256, 256), np.ones((2, 2), bool), np.eye(2, dtype=bool)
    calls = [{}, {"epilogue": halve}, {"epilogue": np.exp}, {"out_mask": full}, {"out_mask": sparse}]
    keys = {gemm.key(a, a, **options) for options in calls}
    assert len(keys | {gemm.key(a, a.T), gemm.key(a, resident(a)), gemm.key(a, a.astype("f8"))}) == 8
    assert gemm.key(a, a, out_mask=~sparse) in keys
    assert len({gemm.key(a + n, a, alpha=n + 2, epilogue=lambda z, n=n: z + n) for n in range(3)}) == 1
    assert max(gemm.work(a, a, out_mask=sparse)) == max(gemm.work(a, a)) / 2


def test_eight_threads_share_one_queue_and_a_kernel_that_is_not_built_yet(queue):
    a, start = integers(40, 40), threading.Barrier(8)

    def run(offset):
        start.wait()
        return gemm.run(queue, a, a, epilogue=lambda z: offset - abs(z))

    with ThreadPoolExecutor(8) as threads:
        for offset, result in enumerate(threads.map(run, range(8))):
            np.testing.assert_array_equal(result, offset - abs(a @ a))


# ---- Splitting ----


class Device:
    """Really multiplies, but reports the time that its speed implies, so that decisions repeat."""

    def __init__(self, seconds_per_row, start_seconds=0.0):
        self.seconds_per_row, self.start_seconds, self.rows = seconds_per_row, start_seconds, []
        self.seconds_per_panel_row = 0.0  # on top, as when two threads land on one core


class DeviceBackend(ds.BackendBase):
    """Holds each job until somebody waits for a result, as a device that takes time would."""

    kind = "cpu"

    def __init__(self, monkeypatch):
        self.jobs = []
        for wait in ds.Submission.result, ds.Submission.exception:
            monkeypatch.setattr(
                ds.Submission, wait.__name__, lambda *args, wait=wait: self.finish_all() or wait(*args)
            )

    def accepts(self, resource):
        return isinstance(resource, Device)

    def read_clock(self):
        return 0.0

    def submit(self, device, job):
        self.jobs.append((device, job))

    def finish_all(self):
        while self.jobs:
            device, job = self.jobs.pop()
            product = job.run()
            device.rows.append(len(product))
            seconds_per_row = device.seconds_per_row + device.seconds_per_panel_row * (len(product) < 768)
            job.finish(product, device.start_seconds + seconds_per_row * len(product))


@pytest.fixture
def split_anything(monkeypatch):
    monkeypatch.setattr(split, "LEAST_MULTIPLY_ADDS", 0)


@pytest.mark.parametrize(
    ("speeds", "rows"),
    [
        ([(1e-4,), (1e-4,)], [384, 384]),
        ([(2e-4,), (1e-4,)], [256, 512]),
        ([(1e-4,), (1e-4,), (1e-4,)], [256, 256, 256]),
        ([(1e-2,), (1e-4,)], [0, 768]),
        ([(1e-6, 1.0), (1e-6, 0.1)], [0, 768]),
    ],
)
def test_each_device_gets_the_share_that_ends_the_product_soonest(split_anything, monkeypatch, speeds, rows):
    a, b, devices = integers(768, 8), integers(8, 8), [Device(*speed) for speed in speeds]
    shares = []
    with ds.EarliestFinishPolicy(devices, backend=DeviceBackend(monkeypatch), submit_timeout=5) as policy:
        for _ in range(30):
            np.testing.assert_array_equal(matmul(a, b, policy=policy), a @ b)
            shares.append([sum(device.rows) for device in devices])
            for device in devices:
                device.rows.clear()
    assert shares[10:].count(rows) >= 17  # now and then the policy takes another look at a device


def test_a_few_slow_panels_do_not_spoil_the_shares_for_good(split_anything, monkeypatch):
    a, b, rng, largest_shares = integers(768, 8), integers(8, 8), np.random.default_rng(0), []
    backend = DeviceBackend(monkeypatch)
    for _ in range(12):
        devices = [Device(1e-4, 0.008), Device(1e-4, 0.008)]
        with ds.EarliestFinishPolicy(devices, backend=backend, submit_timeout=5) as policy:
            for call in range(40):
                for device in devices:
                    is_unlucky = call < 8 and rng.random() < 0.6
                    device.seconds_per_panel_row = rng.uniform(0.3e-4, 1.5e-4) if is_unlucky else 0.0
                    device.rows.clear()
                matmul(a, b, policy=policy)
                if call >= 20:
                    largest_shares.append(max(sum(device.rows) for device in devices) / len(a))
    assert np.mean(largest_shares) < 0.54


@pytest.fixture(params=["one context", "two contexts"])
def twins(request, cl_device):
    import pyopencl as cl

    if cl_device.partition_max_sub_devices < 2:
        pytest.skip("the device cannot be partitioned")
    cores = cl_device.create_sub_devices([cl.device_partition_property.EQUALLY, 1])[:2]
    contexts = [cl.Context(cores)] * 2 if request.param == "one context" else [cl.Context([c]) for c in cores]
    profiling = cl.command_queue_properties.PROFILING_ENABLE
    return [cl.CommandQueue(context, core, profiling) for context, core in zip(contexts, cores, strict=True)]


def test_twin_devices_share_one_product(twins):
    a, b = integers(512, 512), integers(512, 512, seed=1)
    expected = a @ b
    with ds.EarliestFinishPolicy(twins) as policy:
        assert matmul(a, resident(b), a, policy=policy) is a
    np.testing.assert_array_equal(a, expected)
    assert counts(policy) == [1, 1]


def test_the_panel_of_a_faulty_device_runs_elsewhere_and_the_device_rests(twins, monkeypatch):
    def multiply(queue, config, product):
        if queue is twins[1]:
            raise ds.DeviceError("lost")
        np.matmul(product.a, product.b, out=product.out)

    monkeypatch.setattr("dselect.gemm.device.launch_cache.multiply", multiply)
    a = integers(512, 512)
    with ds.EarliestFinishPolicy(twins) as policy:
        monkeypatch.setattr(
            type(policy.candidates[0].backend), "read_clock", lambda self: 0.0
        )  # no rest ends
        for _ in range(12):
            np.testing.assert_array_equal(matmul(a, a, policy=policy), a @ a)
    assert 1 <= list(policy.stats().values())[1].failed < 8


def gate(bias):
    return lambda z: np.multiply(*np.split(z + bias, 2, axis=-1))


@pytest.mark.parametrize(("batch", "m", "n"), [((), 300, 40), ((), 5, 300), ((4,), 9, 20), ((3,), 70, 20)])
@pytest.mark.parametrize("names", ["", "c", "a_mask out_mask", "epilogue", "c a_mask out_mask epilogue"])
def test_splitting_along_any_axis_keeps_every_option(split_anything, pool, executor, batch, m, n, names):
    rng = np.random.default_rng(0)
    a, b = resident(integers(*batch, m, 24)), resident(integers(*batch, 24, n))
    n_out = n // 2 if "epilogue" in names else n
    values = {
        "c": {"beta": 2, "c": integers(m, 1)},
        "a_mask": {"a_mask": rng.random((-(-m // 8), 3)) < 0.6},
        "out_mask": {"out_mask": rng.random((-(-m // 8), -(-n_out // 8))) < 0.6},
        "epilogue": {"epilogue": gate(integers(n))},
    }
    options = {key: value for name in names.split() for key, value in values[name].items()}
    with (
        ThreadPoolExecutor(1) as other,
        ds.EarliestFinishPolicy([executor, pool if batch else other]) as policy,
    ):
        result = matmul(a, b, mask_block=8, policy=policy, **options)
    np.testing.assert_array_equal(result, matmul(a, b, mask_block=8, **options), strict=True)
    assert sum(counts(policy)) == 2


batches = hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=4).map(lambda each: each[0])
sizes = st.sampled_from([(8, 8, 8), (40, 6, 5), (3, 50, 7)])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
@example(((3,), (6, 1)), (8, 8, 8), (True, False), ("f4", "f4"), None)
@given(
    batches,
    sizes,
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from([("f4", "f4"), ("f2", "f2"), ("f4", "f2")]),
    st.sampled_from([None, halve]),
)
def test_splitting_residents_and_broadcasting_go_together(
    split_anything, executor, batches, sizes, are_resident, dtypes, function
):
    m, n, k = sizes
    a, b = (
        integers(*batches[0], m, k).astype(dtypes[0]),
        integers(*batches[1], k, n, seed=1).astype(dtypes[1]),
    )
    operands = [
        resident(x) if is_resident else x for x, is_resident in zip((a, b), are_resident, strict=True)
    ]
    with ThreadPoolExecutor(1) as other, ds.EarliestFinishPolicy([executor, other]) as policy:
        for _ in range(2):
            result = matmul(*operands, prologue=function, epilogue=function, policy=policy)
            np.testing.assert_array_equal(result, a @ b / (4 if function else 1), strict=True)
    assert sum(counts(policy)) > 2


def test_any_policy_that_forecasts_may_split(executor):
    class Forecaster(ds.RoundRobinPolicy):
        def forecast(self, task, /, *args, **kwargs):
            seconds = max(task.work(*args, **kwargs)) * 1e-10
            return [
                SimpleNamespace(
                    candidate=each, seconds=seconds, wait_seconds=0, finish_seconds=seconds, is_timed=True
                )
                for each in self.candidates
            ]

    a = integers(512, 512)
    with ThreadPoolExecutor(1) as other, Forecaster([executor, other]) as policy:
        np.testing.assert_array_equal(matmul(a, a, policy=policy), a @ a)
    assert counts(policy) == [1, 1]


def test_small_products_and_policies_without_a_model_are_not_split(executor):
    with ThreadPoolExecutor(1) as other:
        for kind, size in (ds.EarliestFinishPolicy, 64), (ds.RoundRobinPolicy, 512):
            with kind([executor, other]) as policy:
                matmul(integers(size, size), integers(size, size), policy=policy)
            assert sum(counts(policy)) == 1
