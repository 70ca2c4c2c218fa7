"""The CPU kernel on a real driver. Each form, tile, dtype and epilogue is a build, so tests share them."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cpu_support
import numpy as np
import pyopencl as cl
import pytest
from cpu_support import FORMS, LAYOUTS, check_product, tiny_blocks
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from threadpoolctl import threadpool_limits

import dselect as ds
from dselect.gemm import GemmDesc, gemm, get_best_config, resident
from dselect.gemm.device import cpu, cpu_resident
from dselect.gemm.product import Product
from dselect.opencl.copier import Copier
from dselect.opencl.space import space_of
from dselect.opencl.workspace import workspace

GENERAL = tiny_blocks("cpu", 8)  # Its program is that of AVX2's plans too.
WIDTHS = dict.fromkeys(FORMS, 16) | {"cpu": GENERAL.vector_width}
# Every form plain, and then each vector width and pair of dtypes, most with a gate.
BUILDS = [
    *((form, WIDTHS[form], (np.float32,) * 2, False) for form in FORMS),
    ("cpu", 8, (np.float16,) * 2, True),
    ("cpu_stream", 4, (np.float16,) * 2, True),
    ("cpu_dot", 8, (np.float16,) * 2, True),
    ("cpu", 2, (np.float64,) * 2, False),
    ("cpu", 16, (bfloat16,) * 2, False),
    ("cpu", 8, (np.float32, bfloat16), True),
    ("cpu_dot", 4, (bfloat16, np.float32), True),
]

sizes = st.sampled_from([1, 2, 16, 64]) | st.integers(1, 150)
layouts = st.sampled_from(["rows", "rows", "columns", *LAYOUTS])


@pytest.fixture(autouse=True)
def _on_a_processor(request):
    if (
        "cl_device" in request.fixturenames
        and not request.getfixturevalue("cl_device").type & cl.device_type.CPU
    ):
        pytest.skip("the OpenCL device is not a processor")


@pytest.mark.parametrize(("form", "width", "dtypes", "gated"), BUILDS)
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_shape_stride_mask_and_blocking_matches_numpy(queue, form, width, dtypes, gated, data):
    config = tiny_blocks(
        form,
        width,
        block_m=data.draw(st.sampled_from([1, 20, 1000])),
        block_k=data.draw(st.sampled_from([7, 48, 1000])),
        split_k=data.draw(st.sampled_from([1, 1, 3])),
        transposed=data.draw(st.booleans()),
    )
    options = {
        "batch": st.sampled_from([(), (), (3,)]),
        "layouts": st.tuples(layouts, layouts),
        "scaled": st.booleans(),
        "masks": st.sampled_from([(), (), ("a_mask",), ("out_mask",), ("a_mask", "out_mask")]),
        "mask_block": st.sampled_from([1, 5, 16, 37, 128]),
        "residents": st.booleans(),
        "seed": st.integers(0, 99),
    }
    if form == "cpu_small":  # Masks would only turn it into one more tile of the general form.
        del options["masks"]
    columns = sizes.map(lambda n: n + gated)  # A gate's bias of one element would be another program.
    shape = data.draw(st.tuples(sizes, columns, sizes))
    check_product(
        queue, config, *shape, dtypes=dtypes, gated=gated, **data.draw(st.fixed_dictionaries(options))
    )


@pytest.mark.parametrize("name", ["avx2", "avx512", "neon"])
def test_a_plan_for_another_processor_runs_on_this_one(queue, name):
    check_product(queue, get_best_config(GemmDesc(700, 600, 1100, hardware=name)), 700, 600, 1100)


@pytest.mark.parametrize("n", [1, 3, 15, 16, 17, 40])
def test_the_small_form_overhangs_only_rows_that_it_has_yet_to_write(queue, n):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in [(2, 130, 5), (2, 5, n)])
    memory = np.full(2 * 130 * n + 16, np.nan, np.float32)
    out = memory[:-16].reshape(2, 130, n)
    gemm.run(queue, a, b, out, config=tiny_blocks("cpu_small", 16, block_m=50))
    np.testing.assert_array_equal(out, a @ b)
    assert np.isnan(memory[-16:]).all()


def test_a_transposed_product_that_is_a_vector_is_stored_in_order(queue):
    rng = np.random.default_rng(0)
    a, x, c = (rng.random(shape, np.float32) for shape in [(100, 70), (70, 1), (100, 1)])
    result = gemm.run(queue, a, x, beta=1, c=c, config=tiny_blocks("cpu_stream", 16, transposed=True))
    np.testing.assert_allclose(result, a @ x + c, rtol=1e-5)


def test_halves_are_summed_in_single_precision_across_passes(queue):
    # A half cannot count past 2048, and partial sums of 2^17 would overflow it.
    a = np.repeat(np.float16([[64, -64, 1]]), [2048, 2048, 4096], axis=1)
    b = np.ones((a.shape[1], 4), np.float16)
    epilogue = cpu_support.gate(np.zeros(2, np.float16))
    b[:, 2:] = 2**-12
    result = gemm.run(queue, a, b, epilogue=epilogue, config=tiny_blocks("cpu", 8, split_k=3))
    assert result.tolist() == [[4096, 4096]]


@pytest.mark.parametrize("k", [1, 33, 64])
def test_a_pair_of_bfloat16_takes_nothing_from_beyond_an_odd_k(queue, k):
    a, b = np.full((7, k + 1), np.nan, bfloat16), np.full((k + 1, 40), np.nan, bfloat16)
    a[:, :k], b[:k], b[k - 1, 3] = 1, 2, np.inf
    result = gemm.run(queue, a[:, :k], b[:k], config=tiny_blocks("cpu", 16))
    np.testing.assert_array_equal(result, a[:, :k].astype("f4") @ b[:k].astype("f4"))


def test_a_nan_in_b_does_not_reach_rows_whose_block_of_a_is_dead(queue):
    a, b = np.ones((8, 8), np.float32), np.ones((8, 8), np.float32)
    b[:4] = np.nan
    result = gemm.run(
        queue, a, b, a_mask=np.array([[False, True], [True, True]]), mask_block=4, config=GENERAL
    )
    assert (result[:4] == 4).all()
    assert np.isnan(result[4:]).all()


@pytest.mark.parametrize("form", FORMS)
def test_offsets_may_pass_four_gibibytes(queue, form):
    if queue.device.max_mem_alloc_size <= 2**32 + 2**20:
        pytest.skip("the device's buffers are too small")
    far_apart = np.zeros((2, 2**30 + 64), np.float32)[:, :50]  # Pages that are never touched cost nothing.
    far_apart[...] = np.arange(100).reshape(2, 50)
    result = gemm.run(queue, far_apart.T, far_apart, config=tiny_blocks(form, WIDTHS[form]))
    np.testing.assert_array_equal(result, far_apart.T.copy() @ far_apart.copy())


def test_a_resident_operand_is_packed_once(queue, monkeypatch):
    packs = []
    pack = cpu_resident.Packing._pack
    monkeypatch.setattr(cpu_resident.Packing, "_pack", lambda *args: packs.append(args) or pack(*args))
    b = np.arange(60 * 70, dtype=np.float32).reshape(60, 70)
    weights = resident(b)
    for rows in (5, 30, 55):
        np.testing.assert_array_equal(
            gemm.run(queue, np.eye(rows, 60, dtype=b.dtype), weights, config=GENERAL), b[:rows]
        )
    assert sum(packed.shape == (1, 60, 70) for _, _, packed in packs) == 1  # Checks pack others.


def test_parts_of_a_resident_that_lie_alike_are_packed_apart(queue):
    a, b = np.eye(9, dtype="f4"), np.arange(2 * 3 * 9 * 40, dtype="f4").reshape(2, 3, 9, 40)
    masks = np.ones((2, 3, 1, 1), bool)  # With a mask each, the matrices are multiplied one by one.
    np.testing.assert_array_equal(gemm.run(queue, a, resident(b), out_mask=masks, config=GENERAL), b)


@pytest.mark.parametrize("form", ["cpu", "cpu_axpy"])
def test_a_processor_with_its_own_memory_is_sent_each_input_once_and_no_output(cl_device, monkeypatch, form):
    queue = cl.CommandQueue(context := cl.Context([cl_device]))
    space_of(queue).shares_host_memory = workspace(queue).works_in_host_memory = False
    a, config = np.ones((300, 200), "f4"), tiny_blocks(form, WIDTHS[form], block_m=300)
    gemm.run(queue, a[:9], resident(a.T), config=config)  # The check of the program is not counted.

    sent, upload, buffer = [], Copier.upload, cl.Buffer

    def new_buffer(context, flags, size=0, hostbuf=None):
        sent.append(0 if hostbuf is None else hostbuf.nbytes)
        return buffer(context, flags, size, hostbuf)

    monkeypatch.setattr(Copier, "upload", lambda *args: sent.append(args[2].nbytes) or upload(*args))
    monkeypatch.setattr(cl, "Buffer", new_buffer)
    weights = resident(a.T)
    for _ in range(3):
        assert (gemm.run(cl.CommandQueue(context), a, weights, config=config) == 200).all()
    assert sum(sent) <= 3 * a.nbytes + weights.nbytes + 64  # Scratch starts with a line of zeros.


def test_the_limit_on_numpys_threads_binds_the_kernel(queue, monkeypatch):
    if not workspace(queue).works_in_host_memory:
        pytest.skip("the device is not the host's processor")
    workers, enqueue = [], cl.enqueue_nd_range_kernel

    def record(queue, kernel, size, *args, **kwargs):
        workers.append(size[0])
        return enqueue(queue, kernel, size, *args, **kwargs)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", record)
    for limit in (2, 1, 2):
        with threadpool_limits(limit):
            check_product(queue, GENERAL, 150, 140, 130)
        assert workers[-1] == min(limit, queue.device.max_compute_units)


def test_more_workers_than_queues_do_every_unit_once(cl_device):
    queue = cl.CommandQueue(context := cl.Context([cl_device]))
    space = workspace(queue)
    space.hardware = replace(space.hardware, compute_units=37)
    a, b = np.ones((1, 900, 300), "f4"), np.ones((1, 300, 400), "f4")
    for _ in range(2):  # The second launch needs the counters that the first has cleared.
        product = Product(a, b, np.zeros((1, 900, 400), "f4"))
        launch = cpu.prepare(cl.CommandQueue(context), product, GENERAL)
        launch(queue, product)
        assert launch.plan.workers == 37
        assert (product.out == 300).all()


def test_threads_that_share_a_device_do_not_share_scratch(queue):
    def work(seed):
        check_product(cl.CommandQueue(queue.context), GENERAL, 150, 140, 130, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(24)))


def test_an_out_of_order_queue_adds_the_parts_of_k_after_computing_them(queue):
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    if not queue.device.queue_properties & unordered:
        pytest.skip("the device has no out-of-order queues")
    queue = cl.CommandQueue(queue.context, properties=unordered)
    check_product(queue, replace(GENERAL, split_k=4), 90, 100, 3000, residents=True)


def test_a_one_core_sub_device_does_all_the_units(queue):
    if queue.device.partition_max_sub_devices < 2:
        pytest.skip("the device cannot be partitioned")
    core = queue.device.create_sub_devices([cl.device_partition_property.EQUALLY, 1])[0]
    context = cl.Context([core])
    check_product(cl.CommandQueue(context, device=core), GENERAL, 150, 140, 130)


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({"threads_m": 16}, "one thread a group"),
        ({"vector_width": 5}, "vector_width must be one of"),
        ({"tile_n": 20}, "multiple of vector_width"),
        ({"tile_m": 1000}, "64 vector registers"),
        ({"local_bytes": 2**30}, "local memory"),
        ({"block_m": 1, "split_k": 2**20}, "scratch memory"),
    ],
)
def test_an_impossible_config_is_refused_with_the_limit(queue, changes, limit):
    a = np.broadcast_to(np.float32(1), (4096, 4096))
    with pytest.raises((ds.NoResourceError, ValueError), match=limit):
        gemm.run(queue, a, a, config=replace(GENERAL, **changes))


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
@pytest.mark.analysis
def test_oclgrind_finds_no_race_and_no_access_out_of_bounds():
    command = ["oclgrind", "--data-races", "--compute-units", "2", sys.executable, cpu_support.__file__]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
