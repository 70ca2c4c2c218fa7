"""A kind of product that has run on a device runs again without the runner, and to the same effect."""

import numpy as np
import pyopencl as cl
import pytest

import dselect as ds
from dselect.gemm import gemm, resident
from dselect.gemm.device import launch_cache, runner
from dselect.gemm.tuning import winners
from dselect.opencl.session import CommandError
from dselect.opencl.workspace import workspace


@pytest.fixture
def planned(monkeypatch, queue):
    """The products that went the long way."""
    monkeypatch.setitem(workspace(queue).attached, launch_cache.__name__, {})
    products, multiply = [], runner.multiply
    monkeypatch.setattr(runner, "multiply", lambda *args: products.append(args[1]) or multiply(*args))
    return products


def integers(shape, seed=0, order="C"):
    """Each seed starts at another distance from an aligned address."""
    values = np.random.default_rng(seed).integers(-3, 4, np.prod(shape) + seed).astype("f4")
    return values[seed:].reshape(shape, order=order)


def spoil_plans(queue, error):
    def fail(*args):
        raise error

    kept = workspace(queue).attached[launch_cache.__name__]
    kept.update({key: plan._replace(launch=fail) for key, plan in kept.items()})


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "order"),
    [
        ((130, 70), (70, 128), "C"),
        ((900, 600), (600, 16), "F"),
        ((300, 500), (500,), "C"),
        ((3, 60, 70), (70, 128), "C"),
        ((2, 1, 60, 70), (3, 70, 128), "C"),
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


def test_nothing_that_a_call_captures_goes_stale(queue, planned):
    a, bias, settings = integers((130, 70)), integers(128), {"floor": 0.0}

    def epilogue(z):
        return np.maximum(z + bias, settings["floor"])

    for turn in range(4):
        b, c = integers((70, 128), turn), integers((130, 128), turn)
        if turn % 2:
            bias += 1
        else:
            bias = integers(128, turn)
        settings["floor"] -= 3
        result = gemm.run(queue, a, resident(b), alpha=turn + 2, beta=turn - 9, c=c, epilogue=epilogue)
        np.testing.assert_array_equal(result, epilogue((turn + 2) * a @ b + (turn - 9) * c))
    assert len(planned) == 1


def test_calls_of_one_shape_do_not_take_each_others_plans(queue):
    a, wide = integers((128, 128)), integers((128, 256), 1)
    mask = np.eye(2, dtype=bool)
    operands = [a, a.T, wide[:, :128], wide[:, ::2], a[::-1], resident(a.T)]
    for _ in range(2):
        for b in operands:
            np.testing.assert_array_equal(gemm.run(queue, a, b), a @ b)
            np.testing.assert_array_equal(gemm.run(queue, b, a, alpha=2), 2 * (b @ a))
        masked = gemm.run(queue, a, a, out_mask=(mask := ~mask), mask_block=64)
        np.testing.assert_array_equal(masked, (a @ a) * np.kron(mask, np.ones((64, 64))))


def test_out_is_still_checked(queue):
    a, b, out = (integers((128, 128), seed) for seed in range(3))
    gemm.run(queue, a, b, out)
    expected = a @ b
    np.testing.assert_array_equal(gemm.run(queue, a, b, b), expected)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        gemm.run(queue, a, b, out)


def test_a_repeat_still_explains(queue, planned):
    a = integers((128, 128))
    with ds.RoundRobinPolicy([queue]) as policy:
        submissions = [policy.submit(gemm, a, a) for _ in range(2)]
    assert len(planned) == 1
    assert all("kernel with" in submission.explain() for submission in submissions)


def test_tuning_ends_the_plans(queue, planned):
    a = integers((128, 128))
    gemm.run(queue, a, a)
    winners.reload()
    gemm.run(queue, a, a)
    assert len(planned) == 2


def test_a_repeat_that_does_not_start_goes_the_long_way_and_a_fault_is_reported(queue, planned):
    a = integers((128, 128))
    gemm.run(queue, a, a)
    spoil_plans(queue, cl.MemoryError("injected"))
    np.testing.assert_array_equal(gemm.run(queue, a, a), a @ a)
    assert len(planned) == 2
    spoil_plans(queue, CommandError("the card fell off the bus"))
    with pytest.raises(ds.DeviceError, match="fell off"):
        gemm.run(queue, a, a)
