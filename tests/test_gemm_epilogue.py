"""Epilogues give NumPy's result, fused where they can be and afterwards where they cannot."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import dselect as ds
from dselect.fusion import NotFusable, trace
from dselect.gemm import gemm, matmul

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

M, N = 6, 40
SPECIAL = [np.nan, np.inf, -np.inf, 0, 1, -1, 1e-7, 12, -20, 89, -104, 700, 6e4]


def sample(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def with_special_values(dtype, seed=0):
    z = sample((M, N), dtype, seed)
    z.flat[np.random.default_rng(seed).permutation(z.size)[: 4 * len(SPECIAL)]] = 4 * SPECIAL
    return z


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


def assert_close(result, expected, ulps=4):
    limits = np.finfo(expected.dtype)
    np.testing.assert_allclose(result, expected, ulps * limits.eps, limits.smallest_normal, strict=True)


# ---- The tracer, against NumPy ----

UNARY = [
    *(np.negative, np.abs, np.sqrt, np.exp, np.tanh, np.square, np.isnan, np.logical_not, np.sin),
    lambda x: x**2,
    lambda x: x**0.5,
    lambda x: 2**x,
    lambda x: ~(x > 0),
    lambda x: x.astype(np.float32),
    lambda x: x.astype(np.float16),
    lambda x: x.astype(bool),
    lambda x: x.clip(-1, 1),
    lambda x: x[..., : N // 2],
    lambda x: x[:, N // 2 :],
    lambda x: x[::-1],
    lambda x: np.split(x, 2, axis=-1)[1],
    lambda x: x - x.max(),
    lambda x: np.full_like(x, 0.1),
]
BINARY = [
    *(np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum, np.fmax, np.less, np.equal),
    *(np.logical_and, np.bitwise_or, np.power),
    lambda x, y: np.multiply(y, x),
    lambda x, y: np.where(x > y, x, y),
    lambda x, y: np.where(y, x, 0),
    lambda x, y: np.clip(x, y, 2),
    lambda x, y: x.__iadd__(y),
    lambda x, y: np.maximum(x, y, out=x),
]


def expressions(dtype):
    shapes = st.sampled_from([(N,), (M, 1), (M, N), (1, 1), (), (N // 2,), (2, M, N)])
    arrays = st.builds(sample, shapes, st.sampled_from([dtype] * 6 + ["?", "i1", "f2", "f8", ">f4"]))
    numbers = st.sampled_from([0, 2, -1, True, 0.1, 1e30, np.nan, -np.inf, np.float32(3), np.float64(0.5)])
    constants = (arrays | numbers).map(lambda value: lambda z: value)
    return st.recursive(
        st.just(lambda z: z),
        lambda inner: (
            st.builds(lambda f, x: lambda z: f(x(z)), st.sampled_from(UNARY), inner)
            | st.builds(
                lambda f, x, y: lambda z: f(x(z), y(z)), st.sampled_from(BINARY), inner, inner | constants
            )
        ),
        max_leaves=6,
    )


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_whatever_the_tracer_accepts_computes_what_numpy_does(dtype):
    accepted = []

    @settings(max_examples=300)
    @given(expressions(dtype))
    def check(epilogue):
        z = with_special_values(dtype)
        try:
            fused = trace(epilogue, z.shape, z.dtype)
        except NotFusable:
            return
        accepted.append(fused)
        assert_close(fused(z.copy()), epilogue(z))

    check()
    assert len(accepted) > 50


def in_place_relu(z):
    z += 1
    z[z < 0] = 0
    return z


def reuses_its_scratch_array(z):
    scratch = np.ones(N, z.dtype)
    first = z * scratch
    scratch *= 5
    return first + scratch


@pytest.mark.parametrize(
    "epilogue",
    [
        in_place_relu,
        reuses_its_scratch_array,
        np.tanh,
        lambda z: z / z.shape[-1] ** 0.5,
        lambda z: 0.5 * z * (1 + np.tanh(0.7978845608 * (z + 0.044715 * z**3))),
        lambda z: np.where(np.tri(M, N, dtype=bool), z, -np.inf),
        lambda z: np.multiply(*np.hsplit(z + np.arange(N, dtype="i1"), 2)),
        lambda z: np.clip(z, a_min=0, a_max=None),
        lambda z: np.maximum(z, np.zeros_like(z)) / z.size,
        lambda z: z * 2 if isinstance(z, np.ndarray) else z,
    ],
)
def test_everyday_spellings_are_fused(epilogue):
    z = sample((M, N))
    assert_close(trace(epilogue, z.shape, z.dtype)(z.copy()), epilogue(z))


def test_the_source_depends_on_the_structure_alone():
    def source(scale, bias):
        return trace(lambda z: z * scale + bias, (M, bias.size), np.dtype("f4")).source

    assert source(2.0, sample(8)) == source(-7, sample(9)[::-1])


# ---- Fused, on every kind of resource ----


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_each_operation_follows_numpy_through_nan_and_infinity(policy, dtype):
    z, other = with_special_values(dtype), with_special_values(dtype, seed=1)
    per_row, keep = sample((M, 1), dtype), sample((N, M)).T > 0

    def results(z):
        y = np.where(keep, other, z)
        bounded = [np.maximum(z, y), np.minimum(z, y), np.fmax(z, y), np.fmin(z, y), z.clip(-1, per_row)]
        tests = [z < y, (z <= y) ^ np.isinf(y), (z == y) | np.isnan(z), (z != y) & ~np.isfinite(y), z >= y]
        arithmetic = [z + y, z - y, z * y, z / y, -z, abs(z), z**2, z**3, z**-1]
        return [*bounded, *arithmetic, np.sqrt(z), np.exp(z), np.tanh(z), *(t.astype(dtype) for t in tests)]

    def chosen_result(z):  # one kernel, with the choice as its arguments
        result = z
        for index, each in enumerate(results(z)):
            result = np.where(index == choice, each, result)
        return result

    for choice, expected in enumerate(results(z)):
        submission = submit_on(policy, z, chosen_result)
        assert_close(submission.result(), expected)
        assert "was fused" in submission.explain(), choice


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=4)  # a build each
@given(st.lists(expressions("f4"), min_size=12, max_size=12))
def test_random_expressions_give_the_same_in_a_kernel(queue, candidates):
    z = sample((M, N))
    a, b = np.zeros((M, 1), "f4"), np.zeros((1, N), "f4")
    epilogue = max(candidates, key=lambda each: fused_steps(each, z))
    assume(fused_steps(epilogue, z))
    result = gemm.run(queue, a, b, beta=1, c=z, epilogue=epilogue)
    np.testing.assert_allclose(result, epilogue(z), rtol=1e-4, atol=1e-5, strict=True)


def fused_steps(epilogue, z):
    try:
        return len(trace(epilogue, z.shape, z.dtype).steps)
    except NotFusable:
        return 0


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
        (lambda z: z / z.sum(axis=-1, keepdims=True), ".sum"),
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
