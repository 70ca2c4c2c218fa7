"""Fused functions in OpenCL C, on a real driver, against NumPy."""

import numpy as np
import pytest
from fusion_support import (
    BINARY,
    SCIPY,
    SPECIAL,
    UNARY,
    M,
    N,
    assert_close,
    functions,
    layer_norm,
    log_sum_exp,
    sample,
    softmax,
    with_special_values,
)
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dselect.fusion import NotFusable, trace
from dselect.gemm.device import row_kernel
from dselect.opencl.checks import WrongAnswerError
from dselect.opencl.workspace import workspace

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
shares_the_queue = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])

GPU_FORM = row_kernel.Form(lanes=1, threads=8)


def in_kernel(queue, function, z, form=None):
    if z.dtype == np.float64 and not queue.device.double_fp_config:
        pytest.skip("the device has no float64")
    fused = trace(function, z.shape, z.dtype).map_arrays(lambda array: array[None])
    result = np.empty((1, len(z), fused.result_columns(z.shape[1])), fused.dtype)
    form = form or row_kernel.best_form(workspace(queue).hardware, fused)
    row_kernel.launch(queue, fused, z[None], result, form)
    return result.reshape(fused.result_shape(z.shape))


def each_in_kernel(queue, operations, z, form=None):
    """The result of each operation, from one kernel that takes the choice as an argument."""
    choices = np.repeat(np.arange(len(operations)), len(z))[:, None].astype(z.dtype)

    def chosen(z):
        result, left = z, np.zeros_like(z) + choices
        one = np.ones_like(z)
        for operation in operations:
            result = np.where(left, result, operation(z))
            left = left - one
        return result

    return np.split(in_kernel(queue, chosen, np.tile(z, (len(operations), 1)), form), len(operations))


def groups(operations, size=14):
    return [operations[start : start + size] for start in range(0, len(operations), size)]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_every_spelling_follows_numpy_through_nan_and_infinity(queue, dtype):
    limits = np.finfo(dtype)
    edges = np.array([*SPECIAL, limits.max, -limits.max, limits.smallest_normal], dtype)
    floats = st.floats(width=limits.bits, allow_subnormal=False)  # which a GPU may flush to zero
    unary = UNARY + (SCIPY if dtype != "f2" else [])
    binary = [lambda z, f=f: f(*np.hsplit(z, 2)) for f in BINARY]

    @settings(shares_the_queue, max_examples=10)
    @given(arrays(dtype, (len(edges), 2), elements=st.sampled_from(edges) | floats))
    @example(np.stack(np.meshgrid(edges, edges), axis=-1).reshape(-1, 2))
    def check(pairs):
        z = pairs.T.reshape(1, -1)
        for group in groups(unary):
            for index, result in enumerate(each_in_kernel(queue, group, z)):
                assert_close(result, group[index](z))
        choices = np.arange(len(binary))[:, None].astype(dtype)

        def chosen(z):
            result = z[:, : len(pairs)]
            left, one = np.zeros_like(result) + choices, np.ones_like(result)
            for operation in binary:
                result, left = np.where(left, result, operation(z)), left - one
            return result

        tiled = np.tile(z, (len(binary), 1))
        np.testing.assert_allclose(
            in_kernel(queue, chosen, tiled), chosen(tiled), 3 * limits.eps, limits.tiny
        )

    check()


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_the_sign_of_a_zero_leads_to_the_infinity_that_numpy_gives(queue, dtype):
    z = np.array([[0.0, -0.0] * 16], dtype)
    keep_zero = [np.sqrt, np.rint, np.expm1, np.log1p, np.sin, np.tanh]
    bound = [lambda z: np.maximum(z, 0), lambda z: np.minimum(0, z)]
    if np.lib.NumpyVersion(np.__version__) >= "2.4.0":  # NumPy 2.0 drops the sign in these two.
        keep_zero += [lambda z: np.power(z, 0.5), lambda z: z.clip(0, 6)]
    operations = [lambda z, f=f: 1 / f(z) for f in keep_zero + bound]
    np.testing.assert_array_equal(each_in_kernel(queue, operations, z), [each(z) for each in operations])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_functions_are_within_a_few_ulp_over_their_whole_range(queue, dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    magnitudes = np.exp(random.uniform(np.log(limits.tiny), np.log(limits.max), 4096))
    parts = [magnitudes, -magnitudes, np.arange(4096) * np.pi / 2]
    parts += [random.uniform(-reach, reach, 4096) for reach in (1, 5, np.log(limits.max) + 2, 9000)]
    z = random.permutation(np.concatenate(parts)).astype(dtype)[None]  # near and far share a vector
    operations = [np.exp, np.expm1, np.log, np.log1p, np.sin, np.cos, np.tanh, *SCIPY]
    for operation, result in zip(operations, each_in_kernel(queue, operations, z), strict=True):
        assert_close(result, operation(z.astype("f8")).astype(dtype), ulps=3)


@pytest.mark.parametrize(("wide", "narrow"), [("f4", "float16"), ("f8", "float16"), ("f4", "bfloat16")])
def test_a_final_cast_rounds_as_numpy_does(queue, wide, narrow):
    pytest.importorskip("ml_dtypes")
    numbers = np.arange(2**16, dtype="u2").view(narrow).astype(wide)
    ties = numbers[:-1] / 2 + numbers[1:] / 2
    z = np.stack([numbers[:-1], ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    z[0, :3] = 65519.9, 65520, -np.finfo(wide).max
    z[abs(z) < np.finfo("f4").tiny * 2] = 0  # which a GPU may flush to zero
    result = in_kernel(queue, lambda z: z.astype(narrow), z)
    assert result.dtype == narrow
    np.testing.assert_array_equal(result.astype("f4"), z.astype(narrow).astype("f4"))


@pytest.mark.parametrize(("dtype", "form"), [("f4", None), ("f2", GPU_FORM)])
def test_reductions_follow_numpy_through_nan_and_infinity(queue, dtype, form):
    names = "sum", "mean", "var", "max", "min"
    operations = [lambda z, name=name: getattr(z, name)(-1, keepdims=True) for name in names]
    small_integers = st.integers(-4, 4).map(float)  # whose sums do not depend on the order

    @settings(shares_the_queue, max_examples=25)
    @given(
        st.integers(2, 700), st.lists(st.sampled_from([np.nan, np.inf, -np.inf, 6e4]), max_size=3), st.data()
    )
    def check(length, specials, data):
        z = data.draw(arrays(dtype, (2, length), elements=small_integers))
        for special in specials:
            z[0, data.draw(st.integers(0, length - 1))] = special
        for operation, result in zip(operations, each_in_kernel(queue, operations, z, form), strict=True):
            assert_close(result[:, :1], operation(z), ulps=8)

    check()


@pytest.mark.parametrize("form", [None, GPU_FORM])
@pytest.mark.parametrize("length", [384, 300_001])
def test_a_layer_norm_keeps_numpys_accuracy_when_the_mean_is_large(queue, length, form):
    z = sample((8, length)) + 10_000
    truth = layer_norm(z.astype("f8"))
    error = abs(in_kernel(queue, layer_norm, z, form) - truth).max()
    assert error <= 2 * max(abs(layer_norm(z) - truth).max(), np.spacing(np.float32(10_000)))


@pytest.mark.parametrize("function", [softmax, log_sum_exp])
def test_huge_and_masked_values_do_not_overflow(queue, function):
    z = sample((M, 37)) * 1e4
    z[0, ::2] = z[1] = -np.inf
    assert_close(in_kernel(queue, function, z), function(z))


@settings(shares_the_queue, max_examples=3)  # a build each
@given(st.lists(functions("f4"), min_size=12, max_size=12))
def test_random_functions_pass_their_check_and_give_the_same_in_a_kernel(queue, candidates):
    z = with_special_values("f4")[None]

    def traced(function):
        try:
            return trace(function, (M, N), z.dtype).map_arrays(lambda array: array[None])
        except NotFusable:
            return None

    fused = max(filter(None, map(traced, candidates)), key=lambda each: len(each.steps), default=None)
    assume(fused)
    result = np.empty((1, M, fused.result_columns(N)), fused.dtype)
    row_kernel.run(queue, fused, z, result)
    assert not fused.mismatches(z, result).any()


def test_a_miscompiled_row_kernel_gives_way_to_the_plainest_and_never_serves(queue, monkeypatch):
    program, broken = (
        row_kernel.program,
        [row_kernel.best_form(workspace(queue).hardware, trace(np.abs, (1,), np.dtype("f4")))],
    )

    def miscompiled(structure, rows, target, form):
        source = program(structure, rows, target, form)
        return source.replace("begin += 16 * EP_STEP", "begin += 17 * EP_STEP") if form in broken else source

    monkeypatch.setattr(row_kernel, "program", miscompiled)
    z, result = np.ones((1, M, 9000), "f4"), np.empty((1, M, 1), "f4")
    fused = trace(lambda z: z.sum(-1), z.shape, z.dtype)
    row_kernel.run(queue, fused, z, result)
    assert (result == 9000).all()
    broken.append(row_kernel.PLAINEST)
    with pytest.raises(WrongAnswerError):
        row_kernel.run(queue, fused, z, result)
