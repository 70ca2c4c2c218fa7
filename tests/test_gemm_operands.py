"""Operands that are not plain float arrays: residents, devices' own arrays and bfloat16. And kept results."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import dselect as ds
from dselect.gemm import GemmDesc, gemm, get_best_config, matmul, resident

properties = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)


def integers(*shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def to_device(queue, array):
    import pyopencl.array

    return pyopencl.array.to_device(queue, array)


@pytest.fixture(scope="module")
def discrete(cl_device):
    """A queue whose device is taken to have memory of its own, whether or not it has."""
    import pyopencl as cl

    from dselect.opencl.space import space_of

    context = cl.Context([cl_device])  # On Intel's runtime, a queue does not keep it alive.
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    space = space_of(queue)
    space.shares_host_memory = space.workspace.works_in_host_memory = False
    return queue


@pytest.fixture
def downloads(discrete, monkeypatch):
    """The bytes of each copy from the device."""
    from dselect.opencl.copier import Copier
    from dselect.opencl.view import DeviceView

    sizes, download, convert = [], Copier.download, DeviceView.__array__
    monkeypatch.setattr(Copier, "download", lambda *args: sizes.append(args[1].nbytes) or download(*args))
    monkeypatch.setattr(DeviceView, "__array__", lambda view, **_: sizes.append(view.nbytes) or convert(view))
    return sizes


def test_a_resident_is_a_snapshot_that_nobody_can_change(queue):
    weights = np.ones((20, 20), "f4")
    kept = resident(weights)
    weights[...] = 0
    for _ in range(2):
        np.testing.assert_array_equal(gemm.run(queue, kept, kept, beta=1, c=kept), np.full((20, 20), 21))


def test_a_pyopencl_array_gives_the_product_of_its_values_now(queue):
    a = integers(16, 16)
    array = to_device(queue, a)
    for scale in 1, 2:
        array.set(scale * a)
        np.testing.assert_array_equal(matmul(array, a), scale * a @ a, strict=True)
        np.testing.assert_array_equal(gemm.run(queue, a, array.T, beta=1, c=array), scale * (a @ a.T + a))


def test_pyopencl_arrays_in_a_list_or_as_a_mask_count_too(queue):
    a, mask = integers(4, 4), np.eye(2, dtype=bool)
    result = matmul([to_device(queue, a)] * 2, a, out_mask=to_device(queue, mask), mask_block=2)
    np.testing.assert_array_equal(result, matmul([a] * 2, a, out_mask=mask, mask_block=2), strict=True)


def test_a_policy_sees_where_a_pyopencl_array_lies(discrete):
    class Nearest(ds.PolicyBase):
        def try_select_impl(self, request):
            return min(request.candidates, key=request.transfer_bytes)

    a = integers(40, 24)
    with ThreadPoolExecutor(1) as executor, Nearest([executor, discrete]) as policy:
        submissions = [policy.submit(gemm, x, a[:24]) for x in (a, to_device(discrete, a))]
    assert [each.resource for each in submissions] == [executor, discrete]
    np.testing.assert_array_equal(submissions[1].result(), a @ a[:24])


@pytest.mark.parametrize("kernel", ["this device's", "generic"])
def test_a_chain_of_kept_results_comes_back_only_at_its_end(discrete, downloads, kernel):
    x, w, bias = integers(40, 24), integers(24, 24, seed=1), integers(24, seed=2)
    config = get_best_config(GemmDesc(40, 24, 24)) if kernel == "generic" else None
    options = {"epilogue": lambda z: np.maximum(z + bias, 0), "beta": 1, "config": config, "keep": True}
    hidden, expected, weights = to_device(discrete, x), x, resident(w)
    for _ in range(3):
        hidden = matmul(hidden, weights, c=hidden, **options)
        expected = np.maximum(expected @ w + expected + bias, 0)
        downloads.clear()  # of the check of a new program
    hidden = matmul(hidden, weights, c=hidden, **options)
    assert isinstance(hidden, ds.Resident) and not downloads
    np.testing.assert_array_equal(hidden.get(), np.maximum(expected @ w + expected + bias, 0), strict=True)
    assert downloads == [x.nbytes]


shapes = hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=1, max_side=4, max_dims=2)
places = st.sampled_from(["host", "resident", "device", "transposed on the device"])


@properties
@given(shapes, st.tuples(places, places, places), st.booleans(), st.integers(0, 2))
def test_operands_may_lie_anywhere(discrete, shapes, places, keep, missing_axes):
    def placed(array, place):
        if place == "host" or not array.ndim:
            return array
        if place == "transposed on the device":
            return to_device(discrete, array.T.copy()).T
        return resident(array) if place == "resident" else to_device(discrete, array)

    arrays = [integers(*shape, seed=len(shape)) for shape in shapes.input_shapes]
    arrays.append(np.asarray(integers(*shapes.result_shape[missing_axes:], seed=7)))
    a, b, c = map(placed, arrays, places)
    config = get_best_config(GemmDesc(40, 24, 24))  # one program for all
    result = gemm.run(discrete, a, b, beta=2, c=c, keep=keep, config=config)
    assert isinstance(result, ds.Resident) == keep
    np.testing.assert_array_equal(np.asarray(result), arrays[0] @ arrays[1] + 2 * arrays[2], strict=True)


@pytest.mark.parametrize("size", [4, 400])
@pytest.mark.parametrize("options", [{}, {"alpha": 2}, {"epilogue": np.sort}])
def test_a_result_kept_on_the_host_is_a_resident_too(size, options):
    a = integers(size, size)
    kept = matmul(a, a, keep=True, **options)
    assert isinstance(kept, ds.Resident)
    np.testing.assert_array_equal(kept.get(), matmul(a, a, **options), strict=True)


def test_keeping_what_an_epilogue_returns_leaves_the_users_array_alone():
    a, scratch = integers(4, 4), np.zeros((4, 4), "f4")
    kept = matmul(a, a, epilogue=lambda z: np.negative(z, out=scratch), keep=True)
    scratch[...] = 0
    np.testing.assert_array_equal(kept.get(), -a @ a)


def test_keep_and_out_exclude_each_other():
    a = integers(4, 4)
    with pytest.raises(ValueError, match="pass only one"):
        matmul(a, a, np.empty_like(a), keep=True)
    with pytest.raises(TypeError, match="pass keep=True"):
        matmul(a, a, resident(a))


@pytest.mark.parametrize("kind", ["csr_matrix", "coo_array"])
def test_a_sparse_matrix_is_refused_with_the_remedy(kind):
    sparse = getattr(pytest.importorskip("scipy.sparse"), kind)(np.eye(4))
    for operands in (sparse, np.eye(4)), (np.eye(4), sparse):
        with pytest.raises(TypeError, match=r"toarray\(\), with a block mask"):
            matmul(*operands)
    with pytest.raises(TypeError, match=r"toarray\(\), with a block mask"):
        resident(sparse)


@pytest.mark.parametrize("place", ["matmul", pytest.param("queue", marks=pytest.mark.opencl)])
@pytest.mark.parametrize("other", ["bfloat16", "float32", "float16", "float64"])
def test_bfloat16_gives_what_numpy_gives(request, place, other):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    a, b = integers(33, 700, dtype=bfloat16), integers(700, 20, dtype=other, seed=1)
    if other in ("float32", "float64"):
        b += 2.0**-10  # which bfloat16 cannot hold
    resource = request.getfixturevalue(place) if place == "queue" else None
    if resource is not None and other == "float64":
        pytest.skip("it is converted first, as any other type is")
    multiply = matmul if resource is None else lambda *args: gemm.run(resource, *args)
    np.testing.assert_array_equal(multiply(a, resident(b)), a @ b, strict=True)


def test_a_trace_shows_each_copy_of_a_product_once(discrete, tmp_path):
    a, b, c = integers(40, 24), integers(24, 24), resident(integers(40, 24))
    with ds.FixedResourcePolicy({"card": discrete}) as policy:
        policy.submit_and_wait(gemm, a, resident(b), c=c, beta=1)  # That sends `c` for good.
        with ds.Trace(policy) as trace:
            policy.submit_and_wait(gemm, a, resident(b), c=c, beta=1)
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    moves = [each["args"] for each in events if each.get("cat") == "move"]
    assert {each["task"] for each in moves} == {"gemm"}
    assert sorted((each["target"], each["bytes"]) for each in moves) == [
        ("card", b.nbytes),
        ("card", a.nbytes),
        ("host", a.nbytes),
    ]


def test_transfer_bytes_counts_numpy_operands_where_they_would_be_copied(discrete):
    seen = []

    class Watching(ds.PolicyBase):
        def try_select_impl(self, request):
            seen.append([request.transfer_bytes(each) for each in request.candidates])
            return request.candidates[0]

    a, b = integers(40, 24), integers(24, 8)
    with ThreadPoolExecutor(1) as executor, Watching([executor, discrete]) as policy:
        policy.submit_and_wait(gemm, a, resident(b), np.empty((40, 8), a.dtype))
    assert seen == [[0, a.nbytes + b.nbytes]]


def test_an_operand_is_converted_once_however_many_resources_look_at_it():
    conversions = []

    class Lazy:
        def __array__(self, dtype=None, copy=None):
            conversions.append(dtype)
            return np.ones((2, 2))

    with (
        ThreadPoolExecutor(1) as one,
        ThreadPoolExecutor(1) as two,
        ds.RoundRobinPolicy([one, two]) as policy,
    ):
        assert policy.submit_and_wait(gemm, Lazy(), b=Lazy()).tolist() == [[2, 2], [2, 2]]
    assert len(conversions) == 2


def test_an_out_of_the_wrong_shape_is_named_beside_the_products():
    with pytest.raises(ValueError, match=r"out has shape \(3, 3\), .* has \(2, 5\)"):
        matmul(np.ones((2, 4)), np.ones((4, 5)), np.empty((3, 3)))
