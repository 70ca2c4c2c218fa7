"""Prologues, and epilogues that reduce: both need whole rows."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from fusion_support import gelu, layer_norm, log_sum_exp, rms_norm, sample, softmax
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dselect as ds
from dselect.gemm import GemmDesc, gemm, get_best_config, host, matmul
from dselect.gemm.device import cpu_rows, rowwise
from dselect.gemm.split import submit as split


@pytest.fixture(params=["executor", pytest.param("queue", marks=pytest.mark.opencl)])
def policy(request, monkeypatch):
    """A queue takes the row kernel, as a GPU does. The CPU kernel's own pass has tests of its own."""
    monkeypatch.setattr(cpu_rows, "multiply", lambda queue, product: None)
    with ThreadPoolExecutor(1) as executor:
        resource = executor if request.param == "executor" else request.getfixturevalue("queue")
        with ds.FixedResourcePolicy([resource]) as policy:
            yield policy


def block_mask(shape, block, seed):
    """A mask for the last two axes, and the same with an entry for each element."""
    rows, columns = (1, *shape)[-2:]
    mask = np.random.default_rng(seed).random((-(-rows // block), -(-columns // block))) < 0.6
    return mask, mask.repeat(block, 0).repeat(block, 1)[:rows, :columns].reshape(shape[-2:])


# Each takes the shape of its argument, to capture arrays that fit.
PROLOGUES = [
    lambda shape: None,
    lambda shape: lambda a: rms_norm(a) * sample(shape[-1]) + sample(shape, seed=3),
]
EPILOGUES = [
    lambda shape: None,
    lambda shape: lambda z: layer_norm(z + sample(shape, seed=4)) * sample(shape[-1]),
    lambda shape: log_sum_exp,
    lambda shape: lambda z: np.multiply(*np.split(z + sample(shape[-1]), 2, axis=-1)).max(-1, keepdims=True),
]


def test_any_product_with_norms_and_reductions_is_numpys(policy, monkeypatch):
    for module, name in (
        (host, "PANEL_ELEMENTS"),
        (rowwise, "CPU_PANEL_ELEMENTS"),
        (rowwise, "GPU_PANEL_ELEMENTS"),
    ):
        monkeypatch.setattr(module, name, 2000)  # so that small products take several panels

    device = getattr(policy.resources[0], "device", None)
    config = device and get_best_config(
        GemmDesc(256, 256, 256, "float32", device)
    )  # one build for all shapes

    @settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
    @given(
        rows=st.sampled_from([(), (7,), (150,), (3, 9), (2, 1, 70)]),
        b_batch=st.sampled_from([(), (), (3,)]),
        k=st.sampled_from([5, 48]),
        n=st.sampled_from([34, 100]),
        make_prologue=st.sampled_from(PROLOGUES),
        make_epilogue=st.sampled_from(EPILOGUES),
        options=st.sets(st.sampled_from(["transposed", "resident", "c", "a_mask", "out_mask", "keep"])),
    )
    def check(rows, b_batch, k, n, make_prologue, make_epilogue, options):
        a, b = sample((*rows, k)), sample((*b_batch, k, n), seed=1)
        a = np.asfortranarray(a) if "transposed" in options else a
        arguments = {"prologue": make_prologue(a.shape), "mask_block": 16, "keep": "keep" in options}
        expected = a if arguments["prologue"] is None else arguments["prologue"](a)
        if "a_mask" in options:
            arguments["a_mask"], live = block_mask(a.shape, 16, seed=2)
            expected = expected * live
        expected = expected @ b
        if "c" in options:
            arguments |= {"alpha": 0.5, "beta": 2, "c": sample(n, seed=5)}
            expected = 0.5 * expected + 2 * arguments["c"]
        if epilogue := make_epilogue(expected.shape):
            arguments["epilogue"], expected = epilogue, epilogue(expected)
        if "out_mask" in options and rows and expected.ndim > 1:
            arguments["out_mask"], live = block_mask(expected.shape, 16, seed=3)
            expected = expected * live

        operands = map(ds.resident, (a, b)) if "resident" in options else (a, b)
        submission = policy.submit(gemm, *operands, config=config, **arguments)
        np.testing.assert_allclose(np.asarray(submission.result()), expected, 1e-4, 1e-3, strict=True)
        assert "not fused" not in submission.explain()

    check()


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "prologue"),
    [
        ("f2", "f2", lambda a: a * 3),
        ("f2", "f2", lambda a: gelu(a.astype("f4"))),
        ("f4", "f8", rms_norm),
        ("i1", "f4", lambda a: a * np.float32(0.5)),
        ("f4", "f4", lambda a: a * 1j),
        ("f4", "bfloat16", lambda a: a.astype("bfloat16")),
        ("f8", "f8", lambda a: a.astype("bfloat16")),
        ("bfloat16", "f4", lambda a: a * 3),
    ],
)
def test_the_products_dtype_follows_the_prologues(policy, a_dtype, b_dtype, prologue):
    pytest.importorskip("ml_dtypes")
    a, b = (2 * sample((9, 33))).astype(a_dtype), sample((33, 20), b_dtype, seed=1)
    expected = prologue(a) @ b
    tolerance = 2e-2 if expected.dtype == np.float16 else 1e-4
    result = policy.submit_and_wait(gemm, a, b, prologue=prologue)
    np.testing.assert_allclose(result, expected, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("epilogue", [log_sum_exp, lambda z: z.var(-1)])
def test_a_norm_a_product_and_a_reduction_store_nothing_of_full_size(policy, epilogue):
    a, b = sample((8192, 256)), sample((256, 512), seed=1)
    options = {"prologue": rms_norm, "epilogue": epilogue}
    policy.submit_and_wait(gemm, a, b, **options)
    tracemalloc.start()
    try:
        result = policy.submit_and_wait(gemm, a, b, **options)
        assert tracemalloc.get_traced_memory()[1] < 0.6 * a.nbytes  # the product is twice as large as a
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(result, epilogue(rms_norm(a) @ b), rtol=1e-4, strict=True)


def test_one_column_may_be_reduced_beside_a_value_for_each_row(policy):
    a, b, shift = sample((5, 4)), sample((4, 1), seed=1), sample((5,), seed=2)
    result = matmul(a, b, epilogue=lambda z: z.max(-1) + shift, policy=policy)
    np.testing.assert_allclose(result, (a @ b)[:, 0] + shift, 1e-5, 1e-6, strict=True)


def clip_by_assignment(a):
    a = a + 0
    a[a > 0.7] = 0.7
    return a


@pytest.mark.parametrize(
    "clip", [lambda a: np.clip(a, -0.1, 0.7), lambda a: np.where(a > 0.7, 0.7, a), clip_by_assignment]
)
def test_bfloat16_is_clipped_in_the_dtype_that_numpy_takes(policy, clip):
    def prologue(a):
        return clip(a) * 3

    a = sample((3, 4)).astype(ml_dtypes.bfloat16)
    result = matmul(a, np.eye(4, dtype="f4"), prologue=prologue, policy=policy)
    np.testing.assert_allclose(result, prologue(a).astype("f4"), 1e-6)


@pytest.mark.parametrize(("before", "after"), [("f2", "f4"), ("i1", "f4"), ("f4", "f2")])
def test_a_number_as_c_takes_the_dtype_that_the_prologue_gives(policy, before, after):
    a, b = np.ones((3, 4), before), np.ones((4, 5), "f2")
    result = matmul(a, b, c=2049, beta=1, prologue=lambda a: a.astype(after), policy=policy)
    np.testing.assert_array_equal(result, a.astype(after) @ b + 2049, strict=True)


def test_a_reduction_fills_out_and_may_read_it(policy):
    a, b, best = sample((40, 9)), sample((9, 50), seed=1), sample(40, seed=2) + 5
    expected = np.maximum((a @ b).max(-1), best)
    assert policy.submit_and_wait(gemm, a, b, best, epilogue=lambda z: np.maximum(z.max(-1), best)) is best
    np.testing.assert_allclose(best, expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(300, 24), (4, 9, 24), (5, 24)])
@pytest.mark.parametrize("epilogue", [log_sum_exp, softmax, lambda z: z.astype("f2")])
def test_a_product_split_over_devices_keeps_its_rows_whole(monkeypatch, shape, epilogue):
    monkeypatch.setattr(split, "LEAST_MULTIPLY_ADDS", 0)
    a, b, weight = sample(shape), sample((24, 300), seed=1), sample(shape, seed=2)
    with (
        ThreadPoolExecutor(1) as one,
        ThreadPoolExecutor(1) as other,
        ds.EarliestFinishPolicy([one, other]) as policy,
    ):
        result = matmul(a, b, prologue=lambda a: rms_norm(a) * weight, epilogue=epilogue, policy=policy)
    np.testing.assert_allclose(result, epilogue((rms_norm(a) * weight) @ b), 2e-3, 1e-4, strict=True)
    assert shape[0] == 5 or [stats.completed for stats in policy.stats().values()] == [1, 1]


@pytest.mark.parametrize(
    "prologue",
    [
        lambda a: a.sum(-1),
        lambda a: a.max(-1, keepdims=True),
        lambda a: a[:, :4],
        lambda a: a.T,
        lambda a: a[:2],
    ],
)
def test_a_prologue_that_changes_the_shape_is_an_error_that_names_both(policy, prologue):
    a = sample((6, 8))
    with pytest.raises(ValueError) as raised:
        policy.submit_and_wait(gemm, a, sample((8, 3)), prologue=prologue)
    assert str(a.shape) in str(raised.value) and str(prologue(a).shape) in str(raised.value)


def doubles_in_place(a):
    a *= 2
    return a


def sorts_in_place(a):
    a.sort(axis=-1)
    return a


@pytest.mark.parametrize(("prologue", "note"), [(doubles_in_place, "was fused"), (sorts_in_place, ".sort")])
def test_a_prologue_never_writes_to_the_users_array(policy, prologue, note):
    a, b = sample((6, 8)), sample((8, 3), seed=1)
    expected = prologue(a.copy()) @ b
    submission = policy.submit(gemm, a, b, prologue=prologue)
    np.testing.assert_allclose(submission.result(), expected, atol=1e-5)
    np.testing.assert_allclose(matmul(a, b, prologue=prologue), expected, atol=1e-5)
    np.testing.assert_array_equal(a, sample((6, 8)))
    assert note in submission.explain()


def test_a_dead_block_of_a_counts_as_zeros_after_the_prologue_has_read_it(policy):
    a, b, mask = sample((8, 8)), sample((8, 3), seed=1), np.array([[True, False], [True, True]])
    expected = softmax(a)
    expected[:4, 4:] = 0
    result = policy.submit_and_wait(gemm, a, b, prologue=softmax, a_mask=mask, mask_block=4)
    np.testing.assert_allclose(result, expected @ b, atol=1e-5)
