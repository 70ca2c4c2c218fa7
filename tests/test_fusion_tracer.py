"""Whatever the tracer accepts computes what NumPy does, with the values captured at that call."""

import pickle
import types

import numpy as np
import pytest
from fusion_support import (
    M,
    N,
    functions,
    gelu,
    layer_norm,
    log_sum_exp,
    rms_norm,
    sample,
    softmax,
    with_special_values,
)
from hypothesis import given, settings

import dselect as ds
from dselect.fusion import NotFusable, trace

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run_traced(function, z):
    fused = trace(function, z.shape, z.dtype, (-2,) * (z.ndim == 1))
    return fused(np.atleast_2d(z)).reshape(fused.result_shape(z.shape))


@pytest.mark.parametrize(("dtype", "rows"), [("f2", M), ("f4", M), ("f8", M), ("f4", N)])
def test_whatever_the_tracer_accepts_computes_what_numpy_does(dtype, rows):
    """With as many rows as columns, a reduction without keepdims also broadcasts the wrong way."""
    accepted = []

    @settings(max_examples=200)
    @given(functions(dtype, rows))
    def check(function):
        z = np.resize(with_special_values(dtype), (rows, N))
        try:
            result = run_traced(function, z)
        except NotFusable:
            return
        accepted.append(function)
        np.testing.assert_array_equal(result, function(z.copy()), strict=True)

    check()
    assert len(accepted) > 30


def in_place_relu(z):
    z += 1
    z[z < 0] = 0
    return z


def in_place_softmax(z):
    z -= z.max(-1, keepdims=True)
    np.exp(z, out=z)
    z /= z.sum(-1, keepdims=True)
    return z


def reuses_its_scratch_array(z):
    scratch = np.ones(N, z.dtype)
    first = z * scratch
    scratch *= 5
    return first + scratch


@pytest.mark.parametrize("shape", [(N,), (M, N), (2, M, N)])
@pytest.mark.parametrize(
    "function",
    [
        *(in_place_relu, in_place_softmax, reuses_its_scratch_array),
        *(gelu, rms_norm, layer_norm, softmax, log_sum_exp),
        lambda z: z / z.shape[-1] ** 0.5,
        lambda z: 0.5 * z * (1 + np.tanh(0.7978845608 * (z + 0.044715 * z**3))),
        lambda z: np.where(np.arange(N) % 3 > 0, z, -np.inf),
        lambda z: np.multiply(*np.split(z + np.arange(N, dtype="i1"), 2, axis=-1)).sum(-1),
        lambda z: np.clip(z, a_min=0, a_max=None),
        lambda z: np.maximum(z, np.zeros_like(z)) / z.size,
        lambda z: z * 2 if isinstance(z, np.ndarray) else z,
        lambda z: (z + 1).astype(np.float16),
        lambda z: sample(N) / np.expand_dims(z.std(-1, ddof=1), -1) * z,
        lambda z: z.max(-1, keepdims=True)[..., 0] - sample(z.shape[:-1]),
        lambda z: (z > 0).mean(axis=-1, dtype=np.float32),
        lambda z: z + ds.resident(sample(N)),
    ],
)
def test_everyday_spellings_are_fused(function, shape):
    z = sample(shape)
    np.testing.assert_array_equal(run_traced(function, z), function(z.copy()), strict=True)


def changes_a_large_array_after_using_it(z):
    scratch = np.ones(z.shape, z.dtype)
    first = z * scratch
    scratch *= 5
    return first + scratch


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda z: z.sum(), "other than along the last axis"),
        (lambda z: np.mean(z, axis=0), "other than along the last axis"),
        (lambda z: z - z.mean(-1), "combines shapes"),
        (lambda z: z.sum(-1, dtype=np.float64), "float64"),
        (lambda z: (z > 0).sum(-1), "cast them to float32"),
        (lambda z: z.max(-1, keepdims=True).sum(-1), "of a reduction"),
        (lambda z: np.add.reduce(z, -1, where=z > 0), "passes where"),
        (lambda z: np.multiply(*np.hsplit(rms_norm(z), 2)), "after a reduction"),
        (lambda z: z[:, :256] * z.sum(-1, keepdims=True), "different lengths"),
        (lambda z: z.round(2), "decimal places"),
        (changes_a_large_array_after_using_it, "changes a large array"),
    ],
)
def test_a_refusal_says_why(function, reason):
    with pytest.raises(NotFusable, match=reason):
        trace(function, (512, 512), np.dtype("f4"))


def test_the_last_axis_of_a_product_with_a_vector_is_not_reduced():
    with pytest.raises(NotFusable, match="across the rows"):
        trace(softmax, (M,), np.dtype("f4"), lost_axes=(-1,))


def test_the_source_depends_on_the_structure_alone():
    def traced(scale, bias):
        return trace(lambda z: z * scale + bias, (M, bias.size), np.dtype("f4"))

    first, second = traced(2.0, sample(8)), traced(-7, sample(9)[::-1])
    assert first.structure is second.structure is pickle.loads(pickle.dumps(second)).structure


SCALE = 2.0


@pytest.mark.parametrize("shape", [(M, N), (300, 300)])  # captured arrays are copied, or read where they lie
def test_each_call_sees_the_closure_globals_attributes_and_arrays_as_they_are_then(monkeypatch, shape):
    z, residual, shift = sample(shape), sample(shape, seed=1), 1
    layer = types.SimpleNamespace(bias=sample(shape[1]), activation=np.tanh, power=2)

    def function(z):
        return layer.activation(z * SCALE + layer.bias + residual) ** layer.power + shift

    for change in (
        lambda: monkeypatch.setitem(globals(), "SCALE", -3.0),
        lambda: setattr(layer, "bias", sample(shape[1], seed=2)),
        lambda: layer.bias.fill(7),
        lambda: setattr(layer, "bias", sample((shape[0], 1), "f2")),
        lambda: residual.__setitem__((3, 5), 100),
        lambda: setattr(layer, "activation", np.sin),
        lambda: setattr(layer, "power", 3),
    ):
        run_traced(function, z)
        change()
        shift += 1
        np.testing.assert_array_equal(run_traced(function, z), function(z))


def test_a_huge_broadcast_array_is_captured_without_being_filled_in():
    shape = (64, 2**16, 2**16)
    mask = np.broadcast_to(np.arange(shape[-1]) % 2 == 0, shape)
    (captured,) = trace(lambda z: z * mask, shape, np.dtype("f4")).arrays
    assert captured.strides == (0, 0, 4)


# ---- Known answers ----


@pytest.mark.parametrize("function", [lambda z: np.maximum(z + sample(N), 0), gelu, layer_norm, log_sum_exp])
def test_a_known_answer_notices_one_wrong_element(function):
    fused = trace(function, (M, N), np.dtype("f4")).sample((2, M, N))
    z = np.random.default_rng(0).integers(0, 16, (2, M, N)).astype("f4") / 8
    result = fused(z).copy()
    assert not fused.mismatches(z, result).any()
    result[1, 2, -1] += 1e-3
    assert np.argwhere(fused.mismatches(z, result)).tolist() == [[1, 2, result.shape[-1] - 1]]


def test_a_known_answer_allows_a_fused_multiply_add_and_flushing_to_zero():
    z = sample((1, M, N))
    fused = trace(lambda z: z * z - z, z.shape, z.dtype)
    assert not fused.mismatches(z, (z.astype("f8") ** 2 - z).astype("f4")).any()
    z[...] = -100
    assert not trace(lambda z: np.log(np.exp(z)), z.shape, z.dtype).mismatches(z, z * np.inf).any()


def test_a_known_answer_allows_for_a_function_that_magnifies_an_ulp():
    z = np.arange(1, 1 + M * N, dtype="f4").reshape(1, M, N)
    fused = trace(lambda z: np.where(np.exp(np.log(z)) > z, z, -z), z.shape, z.dtype).sample(z.shape)
    assert not fused.mismatches(z, z).any()
    assert not fused.mismatches(z, -z).any()
