"""Block masks, against masking by hand."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dselect as ds
from dselect.gemm import gemm, host, matmul


@pytest.fixture(params=["skipping", "dense", pytest.param("queue", marks=pytest.mark.opencl)])
def multiply(request, monkeypatch):
    """The kernel, and both of the NumPy path's ways, between which it chooses by size."""
    monkeypatch.setattr(host, "_skipping_pays", lambda product: request.param == "skipping")
    with ThreadPoolExecutor(1) as executor:
        resource = request.getfixturevalue("queue") if request.param == "queue" else executor
        with ds.FixedResourcePolicy([resource]) as policy:
            yield lambda *args, **kwargs: policy.submit_and_wait(gemm, *args, **kwargs)


def expanded(mask, block, shape):
    return mask.repeat(block, -2).repeat(block, -1)[..., : shape[-2], : shape[-1]]


def gate(z):
    left, right = np.split(z + 1, 2, axis=-1)
    return left * right


def centre(z):
    return z - z.max(axis=-1, keepdims=True)


sizes = st.integers(1, 70)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80)
@given(
    st.tuples(sizes, sizes, sizes),
    st.sampled_from([1, 3, 16, 32, 1000]),
    st.sampled_from([(), (2,), (2, 3)]),
    st.sampled_from(["a_mask", "out_mask", "a_mask out_mask"]),
    st.sampled_from([0, 0.3, 0.8]),
    st.sampled_from([None, gate, centre]),
    st.booleans(),
)
def test_false_blocks_count_as_zeros(multiply, sizes, block, batch, names, live, epilogue, per_matrix):
    m, n, k = sizes
    rng = np.random.default_rng(sizes)
    a, b, c = (rng.integers(-3, 4, shape).astype("f4") for shape in [(*batch, m, k), (k, 2 * n), (2 * n,)])
    widths = {"a_mask": k, "out_mask": n if epilogue is gate else 2 * n}
    masks = {
        name: rng.random((*batch[-1:] * per_matrix, -(-m // block), -(-widths[name] // block))) < live
        for name in names.split()
    }
    live_a = expanded(masks["a_mask"], block, a.shape) if "a_mask" in masks else True
    expected = (epilogue or np.asarray)(2 * np.where(live_a, a, 0) @ b - c)
    if "out_mask" in masks:
        expected = np.where(expanded(masks["out_mask"], block, expected.shape), expected, 0)

    out = np.full_like(expected, np.nan)
    poisoned = np.where(live_a, a, np.nan)
    multiply(poisoned, b, out, alpha=2, beta=-1, c=c, epilogue=epilogue, mask_block=block, **masks)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", ["f2", "i4", "c8"])
@pytest.mark.parametrize("skipping", [True, False])
def test_numpy_masks_any_dtype(dtype, skipping, monkeypatch):
    monkeypatch.setattr(host, "_skipping_pays", lambda product: skipping)
    a, mask = np.ones((6, 6), dtype), np.tri(3, dtype=bool)
    live = expanded(mask, 2, a.shape)
    result = matmul(a, a, a_mask=mask, out_mask=mask.T, mask_block=2)
    np.testing.assert_array_equal(result, (a * live) @ a * live.T, strict=True)


def test_numpy_multiplies_only_the_live_blocks_of_a_large_product(monkeypatch):
    a, multiplied, numpy_matmul = np.ones((512, 512), "f4"), [], np.matmul
    with ThreadPoolExecutor(1) as executor:
        gemm.work(a, a)  # looks the dtype up in the real ufunc
        monkeypatch.setattr(
            np, "matmul", lambda a, b, out: multiplied.append(out.size) or numpy_matmul(a, b, out)
        )
        gemm.run(executor, a, a, out_mask=np.eye(4, dtype=bool))
    assert multiplied == [128 * 128] * 4


def test_a_vector_takes_a_mask_of_one_axis():
    a, x = np.ones((4, 4)), np.ones(4)
    np.testing.assert_array_equal(matmul(a, x, out_mask=[False, True], mask_block=2), [0, 0, 4, 4])
    np.testing.assert_array_equal(matmul(x, a, a_mask=[False, True], mask_block=2), [2, 2, 2, 2])


def test_masking_leaves_an_array_that_the_epilogue_returns_alone():
    ones = np.ones((2, 2))
    assert not matmul(ones, ones, epilogue=lambda z: ones, out_mask=[[False]]).any()
    assert ones.all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [("a_mask", r"\(3, 1\)"), ("out_mask", r"\(3, 4\)"), ("out_mask epilogue", r"\(3, 2\)")],
)
def test_a_mask_of_the_wrong_shape_names_the_expected_one(options, expected):
    values = {"a_mask": np.ones((2, 2), bool), "out_mask": np.ones((2, 2), bool), "epilogue": gate}
    with pytest.raises(ValueError, match=expected):
        matmul(np.ones((300, 100)), np.ones((100, 400)), **{name: values[name] for name in options.split()})
