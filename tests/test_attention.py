"""What attention computes, in NumPy, in the device's own kernel, and in the GPU kernel on that device."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyopencl as cl
import pytest
from attention_support import check, normal, operands, planned, posing_as_gpu, random_mask, run_with, textbook
from hypothesis import given, settings
from hypothesis import strategies as st

from dselect.attention import sdpa
from dselect.gemm import hardware

GPU_TILES = planned("gfx942")  # They fit the local memory of any device.


@pytest.fixture(scope="module")
def in_numpy():
    with ThreadPoolExecutor(1) as pool:
        yield partial(sdpa.run, pool)


@pytest.fixture(scope="module")
def in_kernel(cl_context, cl_device):
    queue = cl.CommandQueue(cl_context)
    limits = hardware(cl_device)

    def run(q, k, v, **options):
        """A GPU's tiles follow the shape. Those of one shape spare it a build for each example."""
        real_bytes = 8 if any(each.dtype == np.float64 for each in (q, k, v)) else 4
        return run_with(
            planned(limits, depth=max(64, q.shape[-1]), real_bytes=real_bytes), queue, q, k, v, **options
        )

    return run


@pytest.fixture(scope="module")
def in_gpu_kernel(cl_device):
    queue = posing_as_gpu(cl_device)
    return lambda *args, **kwargs: run_with(GPU_TILES, queue, *args, **kwargs)


def ways(*names):
    params = [pytest.param(name, marks=[pytest.mark.opencl] * (name != "in_numpy")) for name in names]
    return pytest.fixture(scope="module", params=params)(
        lambda request: request.getfixturevalue(request.param)
    )


run = ways("in_numpy", "in_kernel", "in_gpu_kernel")
run_natively = ways("in_numpy", "in_kernel")  # For tests that need a program of their own.


@pytest.fixture(autouse=True)
def no_program_fails_its_check(caplog):
    yield
    assert not caplog.get_records("call")


@settings(max_examples=40)
@given(
    sizes=st.tuples(st.integers(1, 300), st.integers(1, 300), st.integers(1, 64), st.integers(1, 70)),
    batch=st.sampled_from([(), (3,), (2, 1, 2)]),
    causal=st.booleans(),
    block=st.sampled_from([None, 1, 5, 16, 24, 64, 100, 128, 10**12]),
    has_mask_per_head=st.booleans(),
)
def test_it_matches_the_textbook(run, sizes, batch, causal, block, has_mask_per_head):
    options = {}
    if block:
        mask = random_mask(*sizes[:2], block, batch=batch[-1:] * has_mask_per_head, seed=sum(sizes))
        options = {"block_mask": mask, "mask_block": block}
    check(run, *operands(*sizes, batch), causal=causal, **options)


def test_long_sequences_take_many_steps(run):
    check(run, *operands(600, 1500, 8), scale=1.5)
    check(run, *operands(700, 700, 8), causal=True, block_mask=random_mask(700, 700, 128, 0.7))


def test_wide_heads(run_natively):
    check(run_natively, *operands(20, 150, 256, 300))


def test_operands_may_have_any_strides(run):
    q, k, v = normal(2, 70, 3, 4, 24).transpose(2, 0, 3, 1, 4)
    check(run, q, k, v)
    check(run, q[::-1, :, ::-1], k[..., ::-1], v[..., ::2])
    check(run, *map(np.asfortranarray, (q, k, v)))
    check(run, q, np.broadcast_to(k[..., :1, :], k.shape), np.broadcast_to(v[..., :1], v.shape))
    check(run, q, *normal(2, 70, 256)[..., :24])
    unaligned = np.frombuffer(b"." + q.tobytes(), q.dtype, offset=1).reshape(q.shape)
    check(run, unaligned, k.astype(">f4"), v, block_mask=random_mask(70, 70, 16).T[::-1], mask_block=16)


def test_leading_axes_broadcast(run):
    check(run, normal(2, 3, 4, 20, 8), normal(2, 3, 1, 30, 8), normal(3, 1, 30, 5))
    check(run, normal(20, 8), normal(30, 8), normal(4, 30, 5))


def test_a_mask_may_repeat_along_the_queries_and_differ_by_head(run):
    live = np.array([[[1, 1, 1, 1]], [[1, 0, 0, 0]]], bool)
    q, k, v = (np.stack([each, each]) for each in operands(128, 128, 8))
    check(run, q, k, v, block_mask=np.broadcast_to(live, (2, 4, 4)), mask_block=32)


def test_heads_of_one_query_may_share_their_keys(run_natively):
    q, k, v = normal(2, 3, 5, 1, 8), normal(2, 3, 1, 30, 8), normal(3, 1, 30, 5)
    check(run_natively, q, k, v)
    check(run_natively, q, k[0, 0, 0], v, causal=True)
    for bias in normal(2, 1, 1, 1, 30), normal(5, 1, 30):
        check(run_natively, q, k, v, score=lambda s, bias=bias: s + bias)


def test_heads_that_were_split_by_a_view_are_joined_by_one(run):
    q, k, v = normal(2, 10, 3, 4, 8).transpose(2, 0, 3, 1, 4)
    assert run(q, k, v).transpose(0, 2, 1, 3).flags.c_contiguous
    assert run(q.copy(), k, v).flags.c_contiguous


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        (("float16", "float16", "float16"), "float16"),
        (("float64", "float32", "int8"), "float64"),
        (("bfloat16", "float16", "bfloat16"), "float32"),
    ],
)
def test_the_result_has_the_dtype_that_matmul_would_give(run_natively, dtypes, expected):
    if "bfloat16" in dtypes:
        pytest.importorskip("ml_dtypes")
    arrays = [array.astype(dtype) for array, dtype in zip(operands(70, 150, 20), dtypes, strict=True)]
    assert check(run_natively, *arrays, causal=True).dtype == expected


def test_float16_scores_do_not_overflow(run_natively):
    q, k, v = operands(20, 30, 8, dtype=np.float16)
    check(run_natively, np.round(q) * 256, np.round(k) * 256, v, scale=1)


@pytest.mark.parametrize("size", [2.0**12, 2.0**60])
def test_huge_scores_do_not_overflow(run, size):
    q, k, v = operands(70, 300, 8)
    assert np.isfinite(check(run, np.round(q) * size, np.round(k) * size, v, scale=1)).all()
    check(run, np.ones_like(q) * size, -np.ones_like(k) * size, v, scale=1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(3))
def test_nan_and_infinity_spread_as_in_numpy(run, operand, value):
    arrays = operands(70, 300, 8, batch=(2,))
    arrays[operand][1, 33, 2] = value
    assert not np.isfinite(check(run, *arrays)).all()


@pytest.mark.parametrize("block", [3, 40])
def test_what_a_hidden_key_holds_reaches_nothing(run, block):
    q, k, v = operands(150, 150, 8)
    mask = random_mask(150, 150, block, seed=1)
    options = {"causal": True, "block_mask": mask, "mask_block": block}
    expected = textbook(q, k, v, **options)
    k[20], v[70, 0], v[70, 1] = np.nan, np.nan, np.inf
    sees = {key: mask[np.arange(150) // block, key // block] & (np.arange(150) >= key) for key in (20, 70)}
    expected[sees[70], :2] = np.nan, np.inf
    expected[sees[20]] = np.nan
    np.testing.assert_allclose(run(q, k, v, **options), expected, atol=1e-5)


def test_a_query_that_sees_no_key_gives_zeros(run):
    q, k, v = operands(40, 40, 8)
    result = run(q, k, v, causal=True, block_mask=np.array([[False, True], [True, False]]), mask_block=20)
    assert not result[:20].any()
    assert result[20:].all()
    assert np.array_equal(run(q, k[:0], v[:0]), np.zeros((40, 8)))


def test_empty_axes(run):
    q, k, v = operands(5, 6, 4, batch=(2,))
    assert run(q[:, :0], k, v).shape == (2, 0, 4)
    assert run(q[:0], k[:0], v[:0]).shape == (0, 5, 4)
    assert run(q, k, v[..., :0]).shape == (2, 5, 0)
    check(run, q[..., :0], k[..., :0], v, scale=1)


# ---- Score functions ----


def test_a_padding_mask_may_change_and_may_hide_every_key(run_natively):
    q, k, v = operands(70, 150, 8, batch=(3, 2))
    padding = np.zeros((3, 1, 1, 150))  # float64, as np.where(mask, 0, -np.inf) is

    for lengths in (150, 20, 0), (1, 140, 64):
        padding[:, 0, 0] = np.where(np.arange(150) < np.c_[list(lengths)], 0, -np.inf)
        check(run_natively, q, k, v, score=lambda s: s + padding)
    padding[padding < 0] = np.finfo(np.float64).min
    check(run_natively, q, k, v, score=lambda s: s + padding)


def test_a_bias_with_a_soft_cap_under_both_masks(run_natively):
    q, k, v = operands(70, 150, 8, batch=(3, 2))
    bias, allowed, slopes = normal(2, 70, 150), normal(3, 1, 70, 150) > -1, normal(2, 70, 1)

    def score(s):
        s += bias
        s[np.broadcast_to(~allowed, s.shape)] = -np.inf
        return np.where(allowed, 3 * np.tanh(s * slopes / np.sqrt(9)), -np.inf)

    check(run_natively, q, k, v, score=score)
    check(run_natively, q, k, v, score=score, causal=True, block_mask=random_mask(70, 150, 32), mask_block=32)


@pytest.mark.parametrize(
    "score",
    [
        lambda s: np.arctan(s) - np.abs(np.arange(s.shape[-2])[:, None] - np.arange(s.shape[-1])) / 9,
        lambda s: s / np.abs(s).max(),
        lambda s: np.tril(s),
        lambda s: np.ones(s.shape[-1]),
    ],
    ids=["kernels lack it", "reduces", "depends on position", "ignores the scores"],
)
def test_a_function_that_does_not_fuse_gives_the_same_result(run_natively, score):
    check(run_natively, *operands(300, 200, 8, batch=(2,)), score=score, causal=True)


def clips_into_a_positional_out(s):
    np.clip(s, -0.1, 0.1, s)
    return s


def replaces_nan_in_place(s):
    s = np.sqrt(s)
    np.nan_to_num(s, copy=False)
    return s


def writes_through_an_alias(s):
    alias = s.astype(s.dtype, copy=False)
    alias *= 2
    return s


def writes_a_comparison_into_the_scores(s):
    np.greater(s, 0, out=s)
    return s + s


def reuses_a_scratch_array(s):
    scratch = np.arange(s.shape[-1]) / s.shape[-1]
    s = s + scratch
    scratch *= -3
    return s + scratch


def catches_a_refusal(s):
    try:
        return np.tril(s)
    except Exception:
        return s


@pytest.mark.parametrize(
    "score",
    [
        clips_into_a_positional_out,
        replaces_nan_in_place,
        writes_through_an_alias,
        writes_a_comparison_into_the_scores,
        reuses_a_scratch_array,
        catches_a_refusal,
        lambda s: 2 * s if isinstance(s, np.ndarray) else s,
        lambda s: 2 * s if hasattr(s, "mean") else s,
        lambda s: 2 * s if (s > 0).dtype == bool else s,
    ],
)
@pytest.mark.parametrize("keys", [50, 40_000], ids=["short", "long"])
def test_a_function_acts_as_it_would_on_real_scores(in_numpy, score, keys):
    check(in_numpy, *operands(3, keys, 4), score=score)


def test_a_function_that_keeps_the_scores_gets_real_ones(in_numpy):
    q, k, v = operands(5, 6, 4)
    seen = []
    in_numpy(q, k, v, scale=1, score=lambda s: seen.append(s) or s)
    np.testing.assert_allclose(seen[-1], q @ k.T, atol=1e-6)


def test_large_float64_terms_may_cancel(run_natively):
    seconds = 1.7e9 + np.arange(6.0)
    check(run_natively, *operands(6, 6, 4), score=lambda s: s + seconds - seconds[:, None])


def test_a_float64_exponential_does_not_overflow(run_natively):
    bias = 100 + np.arange(6.0) / 8
    check(run_natively, *operands(6, 6, 4), score=lambda s: np.log1p(np.exp(s + bias)) - 100)


def test_the_least_float64_is_a_finite_score(run_natively):
    padding = np.where(np.arange(5)[:, None] < 3, 0, np.finfo(np.float64).min) + np.zeros(6)
    check(run_natively, *operands(5, 6, 4), score=lambda s: s + padding)


@pytest.mark.parametrize(
    ("score", "error", "words"),
    [
        (lambda s: s + np.ones((5, 7)), ValueError, r"shape \(5, 7\).*\(5, 6\)"),
        (lambda s: s + np.ones((2, 5, 6)), ValueError, r"shape \(2, 5, 6\).*\(5, 6\)"),
        (lambda s: s[:, :3], ValueError, r"shape \(5, 3\).*\(5, 6\)"),
        (lambda s: None, TypeError, "returned None"),
        (lambda s: s * 1j, TypeError, "complex"),
        (lambda s: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_faulty_function_is_an_error(run_natively, score, error, words):
    with pytest.raises(error, match=words):
        run_natively(*operands(5, 6, 4), score=score)


@pytest.mark.parametrize("score", [None, lambda s: np.arctan(s) + np.ones(3200, np.float32)])
def test_the_scores_are_never_stored(run_natively, score):
    arrays = operands(2000, 3200, 32)
    run_natively(*operands(5, 3200, 32), score=score)
    tracemalloc.start()
    try:
        run_natively(*arrays, causal=True, score=score)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < sum(array.nbytes for array in arrays)
