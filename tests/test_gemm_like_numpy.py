"""gemm and matmul against numpy.matmul: shapes, dtypes, layouts, values and errors."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import dselect as ds
from dselect.gemm import gemm, matmul, resident

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
# The fixtures hold no state that one example could leave for the next.
properties = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)

ALL_DTYPES = ["?", "i1", "u1", "i4", "i8", "f2", "f4", "f8", "c8", "c16", "O"]
LAYOUTS = ["c", "f", "reversed", "stepped", "repeated", "unaligned", "swapped", "read-only", "resident"]


@pytest.fixture(params=["matmul", "executor", pytest.param("queue", marks=pytest.mark.opencl)])
def place(request):
    return request.param


@pytest.fixture
def multiply(request, place):
    if place == "matmul":
        yield matmul
        return
    with ThreadPoolExecutor(1) as executor:
        resource = executor if place == "executor" else request.getfixturevalue("queue")
        with ds.FixedResourcePolicy([resource]) as policy:
            yield lambda *args, **kwargs: policy.submit_and_wait(gemm, *args, **kwargs)


def integers(shape, dtype="f4", seed=0):
    """Small whole numbers, whose products are exact in every dtype and in any order of summation."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def laid_out(array, layout):
    if layout == "f":
        return np.asfortranarray(array)
    if layout == "reversed":
        return np.flip(np.flip(array).copy())
    if layout == "stepped":
        return np.repeat(array, 2, axis=-1)[..., ::2]
    if layout == "repeated":
        return np.broadcast_to(array[..., :1], array.shape)
    if layout == "swapped":
        return array.astype(array.dtype.newbyteorder())
    if layout == "read-only":
        array.flags.writeable = False
    if layout == "unaligned" and array.dtype != object:
        moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
        moved[...] = array
        return moved
    return resident(array) if layout == "resident" and array.dtype != object else array


def assert_same(result, expected):
    assert type(result) is type(expected)
    np.testing.assert_array_equal(result, expected, strict=True)


def assert_same_outcome(ours, numpys):
    try:
        expected = numpys()
    except (TypeError, ValueError) as error:
        with pytest.raises(type(error)):
            ours()
    else:
        assert_same(ours(), expected)


shapes = hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=5, max_dims=3)
layouts = st.sampled_from(LAYOUTS)


@properties
@given(shapes, layouts, layouts, st.data())
def test_any_shape_dtype_and_layout_gives_numpys_result(place, multiply, shapes, a_layout, b_layout, data):
    dtypes = [("f4", "f4"), ("f4", "i1"), ("f2", "f4")] if place == "queue" else None
    pairs = st.sampled_from(dtypes) if dtypes else st.tuples(*[st.sampled_from(ALL_DTYPES)] * 2)
    a_dtype, b_dtype = data.draw(pairs)
    a = laid_out(integers(shapes.input_shapes[0], a_dtype, 1), a_layout)
    b = laid_out(integers(shapes.input_shapes[1], b_dtype, 2), b_layout)
    assert_same(multiply(a, b), np.matmul(a, b))


@properties
@given(shapes, st.sampled_from([*LAYOUTS[:4], "unaligned", "swapped"]), st.sampled_from(["f2", "f4", "f8"]))
def test_out_of_any_layout_is_filled_and_returned(multiply, shapes, layout, dtype):
    a, b = (integers(shape, seed=seed) for seed, shape in enumerate(shapes.input_shapes))
    out = np.full(shapes.result_shape, np.nan, dtype)
    out = laid_out(out, layout) if out.ndim else out
    assert multiply(a, b, out) is out
    np.testing.assert_array_equal(out, a @ b)


any_shape = hnp.array_shapes(min_dims=0, max_dims=3, min_side=1, max_side=2)


@properties
@example((2,), (2, 1), (), "f4")
@given(any_shape, any_shape, st.none() | any_shape, st.sampled_from(["f4", "i4", "c8"]))
def test_shapes_pass_or_fail_as_in_numpy(multiply, a_shape, b_shape, out_shape, out_dtype):
    def call(function):
        out = None if out_shape is None else np.zeros(out_shape, out_dtype)
        return function(integers(a_shape, seed=1), integers(b_shape, seed=2), out)

    # Given a 0-d out, NumPy reads a row as a vector, and so lets operands pass that do not match.
    assume(not (out_shape == () and a_shape[-1:] == (2,) and b_shape[-2:] == (1, 2)))
    assert_same_outcome(lambda: call(multiply), lambda: call(np.matmul))


@properties
@given(shapes, st.sampled_from([1, -2, 0.5, np.float64(2)]), st.sampled_from([1, -0.5]), st.integers(0, 3))
def test_alpha_and_beta_scale_the_product_and_a_broadcast_c(multiply, shapes, alpha, beta, missing_axes):
    a, b = (integers(shape, seed=seed) for seed, shape in enumerate(shapes.input_shapes))
    c = integers(shapes.result_shape[missing_axes:], seed=3)
    assert_same(multiply(a, b, alpha=alpha, beta=beta, c=c), float(alpha) * (a @ b) + beta * c)


@pytest.mark.parametrize(
    ("a", "b", "out"),
    [
        (np.ones((2, 3)), np.ones((4, 2)), None),
        (np.ones((2, 2, 2)), np.ones((3, 2, 2)), None),
        (2.0, np.ones(2), None),
        (None, np.ones(2), None),
        (np.array([["a"]]), np.array([["b"]]), None),
        ([[1, 2], [3]], [1, 2], None),
        (np.ones((2, 2)), np.ones((2, 2)), np.ones((3, 2))),
        (np.ones((2, 2)), np.ones((2, 2)), np.ones((2, 2), int)),
        (np.ones((2, 2)), np.ones((2, 2)), [[0, 0], [0, 0]]),
        (np.ones((2, 2)), np.ones((2, 2)), np.broadcast_to(0.0, (2, 2))),
    ],
)
def test_numpys_error_is_raised_by_submit_itself(a, b, out):
    with pytest.raises((TypeError, ValueError)) as expected:
        np.matmul(a, b, out)
    with ThreadPoolExecutor(1) as executor, ds.RoundRobinPolicy([executor]) as policy:
        with pytest.raises(expected.type) as raised:
            policy.submit(gemm, a, b, out)
        assert str(raised.value) == str(expected.value)
        assert [stats.submitted for stats in policy.stats().values()] == [0]


def test_operands_that_do_not_fit_are_both_named():
    with pytest.raises(ValueError, match=r"a has shape \(5, 4\) and b has shape \(3, 2\)"):
        matmul(np.ones((5, 4)), np.ones((3, 2)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"beta": 1}, ValueError, "pass c="),
        ({"beta": 1, "c": np.ones((3, 2))}, ValueError, r"\(3, 2\).*\(2, 2\)"),
        ({"alpha": np.ones(2)}, TypeError, "alpha"),
        ({"epilogue": "relu"}, TypeError, "function"),
        ({"epilogue": lambda z: None}, TypeError, "returned None"),
        ({"config": {"block_m": 64}}, TypeError, "GemmConfig"),
        ({"mask_block": 0}, ValueError, "at least 1"),
        ({"mask_block": 1.5}, TypeError, "whole number"),
        ({"a_mask": [[0.5]]}, TypeError, "boolean"),
        ({"policy": ds.RoundRobinPolicy}, TypeError, "policy object"),
    ],
)
def test_a_bad_option_says_what_is_wrong(options, error, message):
    with pytest.raises(error, match=message):
        matmul(np.ones((2, 2)), np.ones((2, 2)), **options)


def test_lists_are_operands(multiply):
    a, b = integers((3, 2), "f8").tolist(), integers((2, 4), "f8").tolist()
    assert_same(multiply(a, b), np.matmul(a, b))


def test_scaling_promotes_as_numpy_does():
    a = integers((3, 3), "i4")
    assert_same(matmul(a, a, alpha=2), 2 * a @ a)
    assert_same(matmul(a, a, alpha=0.5), 0.5 * a @ a)
    assert_same(matmul(a, a, alpha=1j), 1j * a @ a)
    a = integers((3, 3), "f4")
    assert_same(matmul(a, a, beta=1, c=np.eye(3)), a @ a + np.eye(3))
    assert_same(matmul(a, a, beta=2, c=1.5), a @ a + 3)


def test_nan_and_infinity_spread_as_in_numpy(multiply):
    a, b = integers((37, 19), seed=1), integers((19, 70), seed=2)
    a[3, 18], a[36, 0], b[5, 69], b[18, 0] = np.nan, np.inf, -np.inf, np.inf
    assert_same(multiply(a, b), np.einsum("ik,kj->ij", a, b))


def test_c_is_never_read_when_beta_is_zero(multiply):
    a = integers((5, 5))
    out = np.full((5, 5), np.nan, "f4")
    assert_same(multiply(a, a, out, c=out), a @ a)


@pytest.mark.parametrize("shared", ["a", "b", "c", "shifted"])
def test_out_may_overlap_an_input(multiply, shared):
    memory = integers((141, 140))
    arrays = {"a": memory[:-1], "b": integers((140, 140), seed=1), "c": integers((140, 140), seed=2)}
    expected = arrays["a"] @ arrays["b"] + 2 * arrays["c"]
    out = arrays.get(shared, memory[1:])
    multiply(arrays["a"], arrays["b"], out, beta=2, c=arrays["c"])
    assert_same(out, expected)


def test_float16_is_summed_in_float32(multiply):
    a, b = np.ones((3, 4100), "f2"), np.ones((4100, 5), "f2")  # a float16 sum would stick at 2,048
    assert_same(multiply(a, b), np.full((3, 5), 4100, "f2"))
    assert_same(multiply(a * 100, b, alpha=0.125), np.full((3, 5), 51250, "f2"))  # 410,000 on the way


def test_rows_may_lie_beyond_two_gibibytes(multiply):
    row_bytes = 2**30 + 64
    memory = mmap.mmap(-1, 3 * row_bytes)  # untouched pages cost nothing
    far = np.ndarray((3, 8), "f4", memory, strides=(row_bytes, 4))
    far[...] = near = integers((3, 8))
    b = integers((8, 8), seed=1)
    assert_same(multiply(far, b), near @ b)
    assert_same(multiply(b[:, :3], far), b[:, :3] @ near)
    assert_same(multiply(near, b, far), near @ b)


def test_a_result_too_large_for_memory_is_refused_at_once_with_its_size(multiply):
    column = np.broadcast_to(np.float32(1), (2**24, 1))
    with pytest.raises(MemoryError, match=r"1,048,576\.0 GiB"):
        multiply(column, column.T)
