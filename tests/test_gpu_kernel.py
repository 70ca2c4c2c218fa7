"""The GPU kernel, run on whatever OpenCL device there is."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from gpu_support import (
    MFMA,
    SMALL,
    check,
    check_depths,
    config,
    normal,
    product_of,
    random_product,
    swiglu,
    with_masks,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dselect.gemm import GemmDesc, gemm, get_best_config, hardware, resident
from dselect.gemm.arch import cdna_mfma, gpu_cost
from dselect.gemm.device import gpu, gpu_operands, runner
from dselect.opencl import programs, watchdog
from dselect.opencl.session import Session
from dselect.opencl.workspace import workspace

ARCHITECTURES = ["sm_80", "sm_90", "sm_100", "gfx942", "gfx1100", "qualcomm", "samsung", "generic"]
ARCHITECTURES += ["intel", "apple"]
SPLIT = replace(SMALL, split_k=3)
shared_queue = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def planned(arch, m=4096, n=4096, k=4096, spec=None):
    return get_best_config(GemmDesc(m, n, k, "float32", arch), spec)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_each_architectures_kernel_matches_numpy_over_one_to_seven_ragged_tiles(queue, arch):
    check_depths(queue, planned(arch))


@pytest.mark.parametrize("kernel", ["single", "direct"])
def test_the_simpler_forms_match_numpy(queue, kernel):
    check_depths(queue, config(kernel))


def test_the_mfma_lane_mapping_is_right_under_the_stand_in(queue):
    check_depths(queue, planned("gfx942", spec=cdna_mfma))


def test_tiles_need_not_be_powers_of_two(queue):
    check_depths(queue, config(block=(15, 18, 3), tile=(3, 6)))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_precisions_match_numpy_whole_and_split(queue, dtype):
    check_depths(queue, SMALL, dtype)
    check(queue, random_product(33, 17, 70, dtype, alpha=2, beta=3, c=normal((1, 33, 17), dtype)), SPLIT)


@pytest.mark.parametrize("chosen", [SMALL, SPLIT])
def test_float16_accumulates_in_float32(queue, chosen):
    a = np.full((1, 1, 6000), 200, "float16")
    a[..., 3000:] = -200  # The running sum passes float16's largest number,
    a[..., 0] = 201  # and needs more than its eleven bits.
    product = product_of(a, np.ones((1, 6000, 1), "float16"))
    runner.multiply(queue, product, chosen)
    assert product.out.item() == 1


@pytest.mark.parametrize("halves", ["ab", "a", "b"])
def test_bfloat16_is_widened_and_a_float32_beside_it_is_not_rounded(queue, halves):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    a = normal((35, 50), bfloat16 if "a" in halves else "float32")
    b = normal((21, 50), bfloat16 if "b" in halves else "float32").T
    for weights in b, resident(b):
        result = gemm.run(queue, a, weights, config=SMALL)
        assert result.dtype == np.float32
        np.testing.assert_allclose(result, a.astype(float) @ b.astype(float), atol=1e-5)


@pytest.mark.parametrize("chosen", [SMALL, SPLIT])
def test_an_epilogue_may_end_in_a_cast_to_half_precision(queue, chosen):
    a, b = normal((35, 50)).round(), normal((50, 21)).round()
    result = gemm.run(queue, a, b, epilogue=lambda z: (z * 0.3).astype(np.float16), config=chosen)
    np.testing.assert_array_equal(result, (a @ b * 0.3).astype(np.float16), strict=True)


def test_a_long_product_is_cut_into_launches_that_a_watchdog_allows(queue, monkeypatch):
    product = random_product(300, 200, 64, batch=2)
    check(queue, product, SMALL)
    units, groups, launch = workspace(queue).hardware.compute_units, [], Session.launch

    def record(session, kernel, size, group, *args):
        groups.extend([size[0] // group[0]] * (kernel.function_name == "gemm"))
        launch(session, kernel, size, group, *args)

    monkeypatch.setattr(Session, "launch", record)
    monkeypatch.setitem(watchdog.MOST_MULTIPLY_ADDS, 4, 3 * SMALL.block_m * SMALL.block_n * 64)
    product.out[...] = np.nan
    check(queue, product, SMALL)
    assert (max(groups), sum(groups)) == (min(3 * units, 260), 260)


def test_no_work_group_takes_all_of_a_very_deep_product(queue):
    a, b = np.ones((2, 2**19), "float32"), np.ones((2**19, 3), "float32")
    assert gpu.splits(2**19, SMALL) == 16
    assert (gemm.run(queue, a, b, config=SMALL) == 2**19).all()


def test_a_config_for_one_shape_runs_any_other_through_gemm(queue):
    for chosen in planned("sm_90"), planned("sm_90", n=1):
        for m, n, k in (1, 1, 1), (1, 300, 7), (300, 1, 500), (129, 130, 33):
            a, b = normal((m, k)), normal((k, n))
            np.testing.assert_allclose(gemm.run(queue, a, b, config=chosen), a @ b, atol=1e-3)


@st.composite
def views(draw, shape):
    """An array of `shape` whose axes lie in any order, with any step, reversed or broadcast."""
    steps = [draw(st.sampled_from([1, 1, 2, -1, -3, 0])) for _ in shape]
    order = draw(st.permutations(range(3)))
    base = normal([max(1, shape[axis] * abs(steps[axis])) for axis in order]).transpose(np.argsort(order))
    return np.broadcast_to(base[tuple(slice(None, None, step or 1) for step in steps)], shape)


@shared_queue
@given(st.data(), st.tuples(st.integers(1, 3), *[st.integers(1, 70)] * 3), st.sampled_from([1, 2, 64]))
def test_any_shape_strides_and_split_match_numpy(queue, data, shape, split_k):
    batch, m, n, k = shape
    a, b, c = (data.draw(views((batch, *sides))) for sides in ((m, k), (k, n), (m, n)))
    frame = np.full((batch, m + 1, n + 2), 7, "float32")
    product = replace(product_of(a, b, alpha=-1.5, beta=0.5, c=c), out=frame[:, 1:, 1:-1])
    check(queue, product, replace(SMALL, split_k=split_k))
    product.out[...] = 7
    assert (frame == 7).all()


def test_nan_and_infinity_stay_in_their_own_row_and_column(queue):
    product = random_product(35, 19, 9)
    product.a[0, 34, 8], product.b[0, 8, 18] = np.nan, np.inf
    runner.multiply(queue, product, SMALL)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(product.out, product.a @ product.b, atol=1e-4)


@shared_queue
@given(st.tuples(*[st.integers(1, 90)] * 3), st.sampled_from([1, 3, 16, 32, 50, 10**12]), st.integers(0, 9))
def test_masks_of_any_block_size_hide_the_nans_in_dead_blocks(queue, shape, block, seed):
    product = random_product(*shape, batch=2, beta=1, c=normal((2, *shape[:2])))
    check(queue, with_masks(product, block, seed / 9, seed), SPLIT if seed % 2 else SMALL)


def test_dead_blocks_are_not_scheduled():
    product = replace(
        random_product(64, 64, 96),
        a_mask=np.array([[True, False, True], [False, True, False]]),
        out_mask=np.array([[True, False], [True, True]]),
        mask_block=32,
    )
    schedule = gpu_operands.schedule(product, config(block=(32, 32, 16)))
    lists = [schedule[first : first + count].tolist() for first, count in schedule[:8].reshape(4, 2)]
    assert lists == [[0, 1, 4, 5], [], [2, 3], [2, 3]]


@pytest.mark.parametrize("chosen", [SMALL, SPLIT, MFMA], ids=["fused", "split", "no pairs"])
def test_a_gated_epilogue_combines_the_halves_with_c_and_masks(queue, chosen):
    epilogue = swiglu(normal((21,)))
    product = random_product(37, 42, 30, batch=2, epilogue=epilogue, beta=2, c=normal((2, 37, 42)))
    check(queue, product, chosen, epilogue)
    check(queue, with_masks(product, 8), chosen, epilogue)


def test_shapes_scalars_masks_and_captured_values_recompile_nothing(queue, monkeypatch):
    def run(m, n, k, scale):
        rows, full = normal((m, 1)), normal((n, m)).T

        def epilogue(z):
            return np.maximum(z * scale + rows, full)

        product = random_product(m, n, k, epilogue=epilogue, alpha=scale)
        check(queue, with_masks(product, k) if scale > 2 else product, SMALL, epilogue)

    run(20, 30, 40, 1.5)
    monkeypatch.setattr(programs, "_build", None)
    run(45, 9, 13, 2.5)


def test_resident_operands_are_packed_once(queue, monkeypatch):
    def multiply_thrice(square):  # As both operands, which need different layouts.
        for _ in range(3):
            check(queue, product_of(square.get(), square.get(), a_resident=square, b_resident=square), SMALL)

    multiply_thrice(resident(normal((1, 40, 40))))
    packs, pack = [], gpu_operands.GpuOperand._pack
    monkeypatch.setattr(gpu_operands.GpuOperand, "_pack", lambda *args: packs.append(1) or pack(*args))
    multiply_thrice(resident(normal((1, 40, 40))))
    assert len(packs) == 2


def test_a_resident_operand_follows_each_calls_mask(queue):
    a = resident(normal((1, 40, 50)))
    product = product_of(a.get(), normal((1, 50, 20)), a_resident=a)
    for seed in range(3):
        check(queue, replace(with_masks(product, 7, seed=seed), a=a.get()), SMALL)
    check(queue, product, SMALL)


def test_the_kernels_reach_elements_past_32_bit_offsets(queue, monkeypatch):
    """The rows of `a` and `c` lie 2^31 elements apart, in memory that is mapped but barely touched."""
    gap = 2**31
    if queue.device.max_mem_alloc_size < 2.1 * gap or not workspace(queue).works_in_host_memory:
        pytest.skip("needs a CPU device with buffers of over 4 GiB")
    rows = np.lib.stride_tricks.as_strided(np.zeros(gap + 8, "float16"), (1, 2, 8), (0, 2 * gap, 2))
    rows[...] = normal((1, 2, 8))
    upload = Session._upload  # It would close the gap.

    def read(session, array):
        return (
            session._wrap(array, cl.mem_flags.READ_ONLY)
            if 2 * gap in array.strides
            else upload(session, array)
        )

    monkeypatch.setattr(Session, "_upload", read)
    check(queue, product_of(rows, normal((1, 8, 8), "float16"), beta=1, c=rows), SMALL)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (config(block=(512, 512, 1), tile=(2, 2)), "65536 threads in a work-group, and the limit of"),
        (config(block=(256, 256, 2**16), tile=(16, 16)), "bytes of local memory, and the limit of"),
        (config(block=(32, 32, 4), tile=(32, 32)), "1024 sums in a thread's registers"),
        (config("direct", block=(16, 16, 10**6)), "block_k, and the limit of the kernel is 256"),
        (replace(SMALL, block_m=48), "threads times its tile cover 32 x 16"),
        (replace(SMALL, vector_width=3), "must be 1, 2, 4, 8 or 16"),
        (replace(SMALL, kernel="mfma"), "whole 32 x 32 squares"),
        (replace(SMALL, kernel="fast"), "unknown kernel form 'fast'; choose from"),
    ],
)
def test_a_config_that_cannot_run_is_refused_with_its_limit(queue, bad, message):
    with pytest.raises(ValueError, match=message):
        runner.multiply(queue, random_product(4, 4, 4), bad)
    assert message in runner.refusal(queue.device, np.dtype("float32"), bad)


def test_the_largest_config_allowed_does_not_crash_the_driver(queue):
    largest = config(block=(512, 256, 2), tile=(8, 4))
    if reason := runner.refusal(queue.device, np.dtype("float32"), largest):
        pytest.skip(f"this device {reason}")
    check(queue, random_product(520, 20, 13), largest)


def test_float64_is_refused_where_the_hardware_or_the_instruction_lacks_it():
    with pytest.raises(ValueError, match="qualcomm has no float64"):
        runner.kernel_source(GemmDesc(8, 8, 8, "float64", "qualcomm"), SMALL)
    with pytest.raises(ValueError, match="no float64 instruction"):
        runner.kernel_source(GemmDesc(8, 8, 8, "float64", "gfx942"), MFMA)


def test_the_hot_loop_is_counted_per_thread_and_tile():
    desc = GemmDesc(4096, 4096, 4096, "float32", hardware("gfx942"))
    counts = {form: gpu_cost.hot_loop(desc, config(form, (128, 128, 16), (8, 8))) for form in gpu_cost.STAGES}
    assert counts == {
        "pipelined": (4, 4, 64, 1024, 1),
        "single": (4, 4, 64, 1024, 2),
        "direct": (64, 0, 0, 1024, 0),
        "mfma": (4, 4, 32, 32, 1),
    }


@pytest.mark.parametrize(("arch", "spec"), [("gfx942", cdna_mfma), ("gfx1100", None), ("sm_90", None)])
def test_planned_kernels_compile_for_real_gpus_without_spills(monkeypatch, arch, spec):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[1] / "benchmarks")])
    import gpu_resources

    if not gpu_resources.can_compile(arch):
        pytest.skip("needs clang-19 and libclc-19, and ptxas for NVIDIA")
    desc = GemmDesc(4096, 4096, 4096, "float32", arch)
    chosen = get_best_config(desc, spec)
    usage = gpu_resources.compile_for(arch, runner.kernel_source(desc, chosen))
    assert (usage.spilled_bytes, usage.local_bytes) == (0, chosen.local_bytes)
    assert chosen.registers == pytest.approx(usage.registers, rel=0.25)
