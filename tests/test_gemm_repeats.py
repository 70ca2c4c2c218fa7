"""A plain product that has run on a queue runs again without the runner, and to the same effect."""

import numpy as np
import pyopencl as cl
import pytest

import dselect as ds
from dselect.gemm import gemm, matmul
from dselect.gemm.device import cpu, repeats, runner


@pytest.fixture
def planned(monkeypatch, cl_device):
    """The products that went the long way."""
    if not cl_device.type & cl.device_type.CPU:
        pytest.skip("only the CPU kernel's launches are repeated")
    products, multiply = [], runner.multiply
    monkeypatch.setattr(runner, "multiply", lambda *args: products.append(args[1]) or multiply(*args))
    return products


def integers(shape, seed=0, order="C"):
    """Each seed starts at another distance from an aligned address."""
    values = np.random.default_rng(seed).integers(-3, 4, np.prod(shape) + seed).astype("f4")
    return values[seed:].reshape(shape, order=order)


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "order"),
    [
        ((130, 70), (70, 128), "C"),
        ((900, 600), (600, 16), "F"),
        ((300, 500), (500,), "C"),
        ((300, 500), (500,), "F"),
        ((3, 60, 70), (70, 128), "C"),
        ((2, 3, 60, 70), (2, 3, 70, 128), "C"),
        ((1, 400_000), (400_000, 1), "C"),
    ],
)
def test_a_repeat_multiplies_its_own_arrays(queue, planned, a_shape, b_shape, order, with_out):
    for seed in range(3):
        a, b = integers(a_shape, seed, order), integers(b_shape, seed + 1, order)
        expected = a @ b
        out = integers(expected.shape, seed) if with_out else None
        result = gemm.run(queue, a, b, out=out)
        np.testing.assert_array_equal(result, expected, strict=True)
        assert result is out or not with_out
    assert len(planned) == 1


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (integers((60, 70)).astype("i2"), integers((70, 128))),
        (integers((60, 70)).astype(">f4"), integers((70, 128))),
        (integers((2, 1, 60, 70)), integers((3, 70, 128))),
        (integers((60, 0)), integers((0, 128))),
        (integers(70), integers(70)),
    ],
)
def test_a_call_that_is_more_than_a_launch_is_right_the_second_time(queue, a, b):
    for _ in range(2):
        result = gemm.run(queue, a, b)
        np.testing.assert_array_equal(result, a @ b, strict=True)
        assert type(result) is type(a @ b)


def test_options_neither_set_nor_follow_a_precedent(queue):
    a = integers((128, 128))
    for alpha in 2, 1, 1, 2:
        options = {} if alpha == 1 else {"alpha": alpha}
        np.testing.assert_array_equal(gemm.run(queue, a, a, **options), alpha * a @ a)


def test_out_is_still_checked(queue):
    a, b, out = (integers((128, 128), seed) for seed in range(3))
    gemm.run(queue, a, b, out)
    expected = a @ b
    np.testing.assert_array_equal(gemm.run(queue, a, b, b), expected)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        gemm.run(queue, a, b, out)


def test_a_policy_repeats_and_still_explains(queue, planned):
    a = integers((128, 128))
    with ds.RoundRobinPolicy([queue]) as policy:
        matmul(a, a, policy=policy)
        np.testing.assert_array_equal(matmul(a, a, policy=policy), a @ a)
        submission = policy.submit(gemm, a, a)
        submission.result()
    assert len(planned) == 1
    assert "kernel with" in submission.explain()


def test_a_newly_tuned_config_ends_a_precedent(queue, planned, monkeypatch):
    a = integers((128, 128))
    gemm.run(queue, a, a)
    monkeypatch.setattr(repeats, "stored_config", lambda device, desc: "another")
    gemm.run(queue, a, a)
    assert len(planned) == 2


def test_a_repeat_that_does_not_launch_goes_the_long_way(queue, planned, monkeypatch):
    def run_out_of_memory(*args):
        raise cl.MemoryError("injected")

    a = integers((128, 128))
    gemm.run(queue, a, a)
    monkeypatch.setattr(cpu, "run_again", run_out_of_memory)
    np.testing.assert_array_equal(gemm.run(queue, a, a), a @ a)
    assert len(planned) == 2
