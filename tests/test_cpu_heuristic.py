"""What the CPU architecture plans. No device is needed."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dselect.gemm import GemmDesc, get_best_config, hardware
from dselect.gemm.device import cpu
from dselect.gemm.device.cpu_plan import PlanInputs, make_plan
from dselect.gemm.heuristic import ranked_configs
from dselect.opencl.integers import ceil_div

PROCESSORS = ["sse", "avx2", "avx512", "neon"]
sizes = st.integers(1, 70) | st.integers(1, 100_000)


def plan(m, n, k, name="avx512", cores=8, **options):
    return get_best_config(
        GemmDesc(m, n, k, hardware=replace(hardware(name), compute_units=cores), **options)
    )


@given(
    shape=st.tuples(sizes, sizes, sizes),
    dtype=st.sampled_from([np.float16, np.float32, np.float64]),
    name=st.sampled_from(PROCESSORS),
    cores=st.sampled_from([1, 2, 6, 7, 64, 192]),
    batch=st.sampled_from([1, 3, 1000]),
    flags=st.fixed_dictionaries(dict.fromkeys(["a_transposed", "b_transposed", "gated"], st.booleans())),
    mask_block=st.sampled_from([0, 0, 1, 32, 100, 128]),
)
def test_every_candidate_fits_the_registers_and_the_launcher(
    shape, dtype, name, cores, batch, flags, mask_block
):
    limits = replace(hardware(name), compute_units=cores)
    desc = GemmDesc(*shape, dtype, limits, batch=batch, mask_block=mask_block, **flags)
    for config in ranked_configs(desc):
        cpu.check(limits, desc, config)
        assert config.registers <= limits.max_registers
        assert config.vector_width * desc.accumulator_bytes * 8 <= limits.vector_bits


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_large_product_keeps_its_panel_in_half_of_l2(name):
    config = plan(4096, 4096, 4096, name)
    assert config.kernel == "cpu"
    assert config.vector_width * 32 == hardware(name).vector_bits
    assert 0.3 <= config.panel_n * config.block_k * 4 / hardware(name).l2_bytes <= 0.6


@pytest.mark.parametrize(
    ("shape", "options", "form", "transposed"),
    [
        ((8000, 1, 4000), {}, "cpu_dot", False),
        ((8000, 1, 4000), {"a_transposed": True}, "cpu_axpy", True),
        ((1, 8000, 4000), {}, "cpu_axpy", False),
        ((1, 8000, 4000), {"b_transposed": True}, "cpu_dot", True),
        ((32, 8000, 4000), {"b_resident": True}, "cpu", False),
        ((8000, 32, 4000), {}, "cpu", False),
        ((8, 8, 8), {"batch": 100_000}, "cpu_small", False),
        ((8, 8, 8), {}, "cpu", False),
    ],
)
@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_the_form_follows_the_shape_and_the_layout(name, shape, options, form, transposed):
    config = plan(*shape, name, **options)
    assert (config.kernel, config.transposed) == (form, transposed)


@pytest.mark.parametrize("shape", [(2048, 2048, 2048), (16, 16, 10**6), (10**5, 4, 512), (4, 10**5, 512)])
@pytest.mark.parametrize("cores", [2, 12, 64])
def test_every_core_gets_work(shape, cores):
    config = plan(*shape, cores=cores)
    m, n = shape[1::-1] if config.transposed else shape[:2]
    assert ceil_div(m, config.block_m) * ceil_div(n, config.block_n) * config.split_k >= 0.9 * cores


@pytest.mark.parametrize("size", [2048, 6476])
@pytest.mark.parametrize("cores", [1, 2, 16])
def test_scratch_is_smaller_than_a_copy_of_the_operands(size, cores):
    config = plan(size, size, size, cores=cores, a_transposed=True)
    assert make_plan(PlanInputs(1, size, size, size, 4, cores), config).scratch_bytes <= 2 * size**2 * 4


def test_a_shallow_gated_product_keeps_no_intermediate():
    config = plan(8192, 4096, 256, cores=2, gated=True)
    inputs = PlanInputs(1, 8192, 2048, 256, 4, 2, gated=True, pack_a=False)
    assert make_plan(inputs, config).scratch_bytes <= 2 * hardware("avx512").l2_bytes
