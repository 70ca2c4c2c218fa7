"""Epilogues give NumPy's result, fused where they can be and afterwards where they cannot."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fusion_support import M, N, assert_close, sample, with_special_values

import dselect as ds
from dselect.gemm import gemm, matmul

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


@pytest.fixture(params=["executor", pytest.param("queue", marks=pytest.mark.opencl)])
def policy(request):
    with ThreadPoolExecutor(1) as executor:
        resource = executor if request.param == "executor" else request.getfixturevalue("queue")
        with ds.FixedResourcePolicy([resource]) as policy:
            yield policy


def submit_on(policy, z, epilogue, **options):
    """Runs the epilogue on exactly these values, NaN included, by passing them as c."""
    a, b = np.zeros((z.shape[0], 1), z.dtype), np.zeros((1, z.shape[1]), z.dtype)
    return policy.submit(gemm, a, b, beta=1, c=z, epilogue=epilogue, **options)


# ---- Fused, on every kind of resource ----


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_captured_arrays_of_each_layout_meet_nan_and_infinity_as_in_numpy(policy, dtype):
    z, other = with_special_values(dtype), with_special_values(dtype, seed=1)
    per_row, keep = sample((M, 1), dtype), sample((N, M)).T > 0

    def epilogue(z):
        return np.where(keep, np.maximum(z, other), np.power(z, 0.5) * per_row)

    submission = submit_on(policy, z, epilogue)
    assert_close(submission.result(), epilogue(z))
    assert "was fused" in submission.explain()


@pytest.mark.parametrize(("dtype", "cast"), [("f4", "f2"), ("f8", "f2"), ("f2", "f4")])
def test_a_final_cast_is_fused(policy, dtype, cast):
    z = with_special_values(dtype)
    submission = submit_on(policy, z, lambda z: (z * 2).astype(cast))
    np.testing.assert_array_equal(submission.result(), (z * 2).astype(cast), strict=True)
    assert "was fused" in submission.explain()


def test_halves_need_no_more_than_their_own_alignment(policy):
    a, b, floor = sample((130, 17), "f2"), sample((17, 70), "f2", seed=1), sample((71,), "f2")[1:]
    result = policy.submit_and_wait(gemm, a, b, epilogue=lambda z: np.maximum(z, floor))
    np.testing.assert_allclose(result, np.maximum(a @ b, floor), 1e-2, 1e-2, strict=True)


def swiglu(scale, bias):
    def epilogue(z):
        gate, up = np.split(z * scale + bias, 2, axis=-1)
        return gate / (1 + np.exp(-gate)) * up

    return epilogue


@pytest.mark.parametrize("a_shape", [(70, 9), (2, 3, 35, 9), (9,), (1100, 9)])
def test_gated_halves_are_fused_with_fresh_captured_values(policy, a_shape):
    a, b, bias = sample(a_shape), sample((9, 2 * 37), seed=1), sample(2 * 37, seed=2)
    for scale in (0.5, -2):
        bias += 1
        submission = policy.submit(gemm, a, b, epilogue=swiglu(scale, bias))
        np.testing.assert_allclose(submission.result(), swiglu(scale, bias)(a @ b), 1e-4, 1e-4, strict=True)
        assert "was fused" in submission.explain()


def test_gating_makes_no_full_size_intermediate(policy):
    a, b, epilogue = sample((1024, 16)), sample((16, 2048), seed=1), swiglu(0.5, sample(2048, seed=2))
    policy.submit_and_wait(gemm, a, b, epilogue=epilogue)
    tracemalloc.start()
    try:
        result = policy.submit_and_wait(gemm, a, b, epilogue=epilogue)
        assert tracemalloc.get_traced_memory()[1] < 1.6 * result.nbytes  # the whole product would make it 3
    finally:
        tracemalloc.stop()


def test_an_epilogue_may_read_the_array_that_it_is_written_to(policy):
    a, b, residual = sample((300, 20)), sample((20, 300), seed=1), sample((300, 300), seed=2)
    expected = a @ b + residual.T
    policy.submit_and_wait(gemm, a, b, residual, epilogue=lambda z: z + residual.T)
    np.testing.assert_allclose(residual, expected, atol=1e-4)


def test_captured_arrays_line_up_with_the_result_of_a_vector_product(policy):
    a, x, bias = sample((2, 30, 20)), sample(20, seed=1), sample(30, seed=2)
    result = policy.submit_and_wait(gemm, a, x, epilogue=lambda z: z + bias)
    np.testing.assert_allclose(result, a @ x + bias, atol=1e-4, strict=True)


# ---- Afterwards ----


def swallows_the_refusal(z):
    try:
        return np.asarray(z) + 1
    except Exception:
        return z


def writes_through_a_view(z):
    half = z[:, : N // 2]
    half *= 2
    return z


@pytest.mark.parametrize(
    ("epilogue", "reason"),
    [
        (np.arctan, "arctan"),
        (lambda z: 2**z, "power"),
        (lambda z: z / z.sum(axis=0), "last axis"),
        (lambda z: np.sort(z)[:, :3], "sort"),
        (lambda z: z + np.ones(N), "float64"),
        (lambda z: z > 0, "bool"),
        (lambda z: z[:, ::2] * z[:, 1::2], "column halves"),
        (lambda z: z + np.ones((2, M, N), "f4"), "shapes"),
        (lambda z: z if z[0, 0] > 0 else -z, "indexes"),
        (lambda z: sum(z * i for i in range(200)), "steps"),
        (lambda z: np.ones(3), "does not return"),
        (swallows_the_refusal, "values"),
        (lambda z: z * len(f"{z}"), "values"),
        (lambda z: z * np.sqrt(2 / np.pi), "in float()"),
        (writes_through_a_view, "slice"),
    ],
)
def test_the_rest_runs_afterwards_and_explain_says_why(policy, epilogue, reason):
    z = sample((M, N))
    submission = submit_on(policy, z, epilogue)
    np.testing.assert_array_equal(submission.result(), epilogue(z.copy()), strict=True)
    assert reason in submission.explain().partition("afterwards")[2]


def test_an_epilogue_that_keeps_the_product_ends_up_with_the_real_one(policy):
    z, kept = sample((M, N)), {}
    submit_on(policy, z, lambda product: kept.update(product=product) or product + 1).result()
    np.testing.assert_array_equal(kept["product"], z)


def test_an_epilogue_that_raises_gives_its_own_error_and_is_not_retried(policy):
    def broken(z):
        raise KeyError("no such layer")

    with pytest.raises(KeyError, match="no such layer"):
        submit_on(policy, sample((M, N)), broken).result()
    assert [stats.submitted for stats in policy.stats().values()] == [1]


@pytest.mark.parametrize("epilogue", [lambda z: z[:, : N // 2], lambda z: z[:, ::2]])
def test_out_must_suit_what_the_epilogue_gives(epilogue):
    a, b = sample((M, 3)), sample((3, N))
    with pytest.raises(ValueError, match=rf"\({M}, {N // 2}\)"):
        matmul(a, b, np.empty((M, N), "f4"), epilogue=epilogue)
    with pytest.raises(TypeError, match="int32"):
        matmul(a, b, np.empty((M, N // 2), "i4"), epilogue=epilogue)
    out = np.empty((M, N // 2), "f8")
    np.testing.assert_allclose(matmul(a, b, out, epilogue=epilogue), epilogue(a @ b), atol=1e-5)


def test_a_finished_product_keeps_no_captured_array_alive(policy):
    z, residual = sample((300, 300)), sample((300, 300), seed=1)
    alive = weakref.ref(residual)
    gc.disable()  # a cycle would hold a large array until some later collection
    try:
        gemm.run(policy.resources[0], z, z, epilogue=lambda z, residual=residual: z + residual)
        del residual
        assert alive() is None
    finally:
        gc.enable()
