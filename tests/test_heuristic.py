import csv
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dselect.gemm import (
    ArchSpec,
    GemmDesc,
    Layout,
    LayoutInfo,
    calculate_occupancy,
    get_best_config,
    hardware,
)
from dselect.gemm.arch import FAMILIES, blackwell, cdna, cdna_mfma, generic, mobile, nvidia, rdna
from dselect.gemm.device.gpu import check
from dselect.gemm.heuristic import ranked_configs, ranked_layouts
from dselect.opencl.limits import KNOWN

GPUS = [name for name, known in KNOWN.items() if known.family != "cpu"]
SIZES = st.one_of(st.integers(1, 40), st.integers(1, 100_000))


def info(block_m=64, block_n=64, **figures):
    return LayoutInfo(Layout("pipelined", block_m, block_n, 8, 4, 4), **{"cycles": 1000, **figures})


def test_every_family_is_a_plain_module_that_meets_the_protocol():
    assert {known.family for known in KNOWN.values()} == set(FAMILIES)
    assert all(isinstance(arch, ArchSpec) for arch in (*FAMILIES.values(), cdna_mfma))


@settings(max_examples=200)
@given(
    st.sampled_from(GPUS),
    st.tuples(SIZES, SIZES, SIZES),
    st.sampled_from(["float16", "float32", "float64"]),
    st.sampled_from([1, 16, 64, 192, 256]),
    st.sampled_from([0, 1024, 16384]),
    st.sampled_from([0, 1, 48, 128]),
)
def test_every_candidate_fits_its_gpu(name, shape, dtype, threads, local_bytes, mask_block):
    gpu = replace(hardware(name), max_threads=threads, max_local_bytes=local_bytes, has_float64=True)
    desc = GemmDesc(*shape, dtype, gpu, mask_block=mask_block)
    configs = list(ranked_configs(desc))
    assert len(set(configs)) == len(configs) > 0
    for config in configs:
        check(gpu, desc, config)  # The launcher's own, which raises.
        fit = calculate_occupancy(
            gpu, config.threads_m * config.threads_n, config.local_bytes, config.registers
        )
        assert fit.ratio == config.occupancy > 0


@pytest.mark.parametrize(("card", "name", "units"), [("rtx2080ti", "sm_75", 68), ("rtx3090", "sm_86", 82)])
def test_the_large_square_plan_is_fast_in_the_public_sweeps(shared_data, card, name, units):
    config = get_best_config(
        GemmDesc(4096, 4096, 4096, hardware=replace(hardware(name), compute_units=units))
    )
    planned = {
        (config.block_m, config.block_n, config.threads_m, config.threads_n),
        (config.block_n, config.block_m, config.threads_n, config.threads_m),
    }
    with (shared_data / f"kerneltuner_xgemm_4096_{card}.csv").open() as file:
        times = [
            (float(row["time_ms"]), tuple(int(row[key]) for key in ("MWG", "NWG", "MDIMC", "NDIMC")))
            for row in csv.DictReader(file)
        ]
    assert min(times)[0] / min(time for time, tiling in times if tiling in planned) >= 0.9


@pytest.mark.parametrize("name", GPUS)
def test_skinny_and_small_products_still_fill_the_device(name):
    for m, n, k in ((16, 4096, 4096), (4096, 1, 4096), (64, 64, 65536), (512, 512, 512), (35, 8457, 2048)):
        config = get_best_config(GemmDesc(m, n, k, hardware=name))
        groups = -(-m // config.block_m) * -(-n // config.block_n) * config.split_k
        assert groups >= 0.75 * hardware(name).compute_units, (m, n, k)
        assert config.block_m < 2 * m and config.block_n < 2 * n


@pytest.mark.parametrize("name", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_a_large_gpu_is_filled_with_small_blocks_when_k_is_too_short_to_split(name):
    config = get_best_config(GemmDesc(256, 256, 64, hardware=name))
    assert 256 * 256 // (config.block_m * config.block_n) >= 0.75 * hardware(name).compute_units


@given(st.sampled_from(GPUS), st.tuples(*[st.integers(1, 70)] * 2, SIZES))
def test_even_the_smallest_outputs_get_whole_warps(name, shape):
    for m, n, k in shape, (1, 1, shape[2]):
        for config in ranked_configs(GemmDesc(m, n, k, hardware=name)):
            assert config.threads_m * config.threads_n % hardware(name).warp_size == 0


def test_k_is_split_only_when_blocks_are_too_few():
    assert get_best_config(GemmDesc(64, 64, 65536, hardware="sm_90")).split_k > 1
    assert get_best_config(GemmDesc(64, 64, 65536, hardware="sm_90", batch=1000)).split_k == 1
    assert get_best_config(GemmDesc(4096, 4096, 4096, hardware="sm_90")).split_k == 1


def test_blocks_are_no_larger_than_a_masks():
    config = get_best_config(GemmDesc(4096, 4096, 4096, hardware="sm_90", mask_block=64))
    assert max(config.block_m, config.block_n) == 64


def test_each_form_is_chosen_somewhere_but_mfma_only_when_asked():
    descs = [GemmDesc(2048, 2048, k, hardware=name) for name in GPUS for k in (8, 2048)]
    assert {get_best_config(desc).kernel for desc in descs} == {"pipelined", "single", "direct"}
    assert get_best_config(GemmDesc(1, 2048, 2048, hardware="gfx942"), cdna_mfma).kernel == "mfma"


@pytest.mark.parametrize(
    ("arch", "winner", "loser"),
    [
        (nvidia, info(cycles=999, waves=9, occupancy=0.1), info()),
        (blackwell, info(waves=1, last_wave_fill=0.1), info(waves=2)),
        (blackwell, info(waves=2, last_wave_fill=0.1), info(waves=3)),
        (blackwell, info(128, 128), info(last_wave_fill=0.9)),
        (blackwell, info(64, 64), info(16, 128)),
        (blackwell, info(32, 96), info(64, 64, cycles=999)),
        (blackwell, info(waves=2), info(waves=1, excess=0.5)),
        (cdna, info(cycles=1100, occupancy=0.25), info(occupancy=0.125)),
        (cdna, info(occupancy=0.25), info(cycles=1100)),
        (rdna, info(cycles=1100, occupancy=0.25), info(occupancy=0.1875)),
        (mobile, info(cycles=1050, excess=0.05, traffic_bytes=1), info(traffic_bytes=2)),
        (mobile, info(traffic_bytes=2), info(excess=0.5, traffic_bytes=1)),
        (generic, info(cycles=1050), info(occupancy=0.25)),
    ],
)
def test_each_architecture_compares_by_its_own_rule(arch, winner, loser):
    assert arch.compare(winner, loser)
    assert not arch.compare(loser, winner)
    assert not arch.compare(winner, winner)


def test_a_users_architecture_decides_and_is_asked_once():
    asked = []

    class Smallest:
        def __getattr__(self, name):
            return getattr(nvidia, name)

        def get_layout_candidates(self, desc):
            asked.append(desc)
            return iter(nvidia.get_layout_candidates(desc))

        def compare(self, a, b):
            return a.layout.block_m < b.layout.block_m

    arch = Smallest()
    for _ in range(2):
        assert get_best_config(GemmDesc(4096, 4096, 4096, hardware="sm_90"), arch).block_m == 32
    assert len(asked) == 1
    assert get_best_config(asked[0]).block_m == 128


def test_an_architecture_need_not_be_hashable_but_must_offer_something():
    arch = SimpleNamespace(**vars(nvidia))
    desc = GemmDesc(100, 100, 100, hardware="sm_90")
    assert get_best_config(desc, arch) == get_best_config(desc)
    arch.get_layout_candidates = lambda desc: []
    with pytest.raises(ValueError, match="no layout of a 100 x 100 x 100 product fits sm_90"):
        get_best_config(desc, arch)


def test_a_comparator_is_told_how_far_each_layout_is_from_the_fewest_cycles():
    arch = SimpleNamespace(**{**vars(nvidia), "compare": lambda a, b: a.excess > b.excess})
    slowest, *_, fastest = ranked_layouts(GemmDesc(4096, 4096, 4096, hardware="sm_90"), arch)
    assert (fastest.excess, slowest.excess) == (0, slowest.cycles / fastest.cycles - 1)


def test_a_name_is_not_an_architecture_nor_a_shape_a_description():
    with pytest.raises(TypeError, match="must be a GemmDesc"):
        get_best_config((8, 8, 8))
    with pytest.raises(TypeError, match=r"GemmDesc\(.*hardware="):
        get_best_config(GemmDesc(8, 8, 8), "sm_90")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 1, 1), ValueError, "m must be at least 1"),
        ((1, -4, 1), ValueError, "n must be at least 1"),
        ((1, 1, 2**31), ValueError, "k must be .* at most 2147483647"),
        ((10**9, 10**9, 1), ValueError, "too large: the limit is"),
        ((1.5, 1, 1), TypeError, "m must be a whole number"),
        ((1, 1, 1, "int32"), ValueError, "float16, float32 or float64"),
    ],
)
def test_a_product_that_makes_no_sense_names_the_limit(arguments, error, message):
    with pytest.raises(error, match=message):
        GemmDesc(*arguments)


def test_descriptions_are_equal_however_they_are_spelled():
    assert {GemmDesc(np.int64(8), 8, 8, np.float32, "SM_90"), GemmDesc(8, 8, 8, "f4", hardware("sm_90"))} == {
        GemmDesc(8, 8, 8, hardware="sm_90")
    }


@pytest.mark.parametrize(
    "change", [{"block_m": 0}, {"tile_n": "4; evil()"}, {"split_k": -1}, {"kernel": None}]
)
def test_a_configuration_holds_only_sound_values(change):
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        replace(get_best_config(GemmDesc(8, 8, 8)), **change)
