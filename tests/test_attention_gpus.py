"""Attention for GPUs that are not here: its tiles, under Oclgrind, and through AMD's and NVIDIA's compilers.

Run as a script, this file is the program that Oclgrind watches.
"""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from attention_support import check, normal, operands, planned, random_mask, run_with
from hypothesis import given, settings
from hypothesis import strategies as st

from dselect.attention.device import known_answer
from dselect.attention.device.source import NO_SCORE, source
from dselect.attention.heuristic import PLAINEST, GpuTiles, Sizes, ranked_tiles
from dselect.opencl.limits import KNOWN
from dselect.opencl.occupancy import occupancy


@given(
    hardware=st.sampled_from(list(KNOWN.values())),
    sizes=st.builds(
        Sizes,
        *[st.integers(1, most) for most in (999, 99999, 999, 999)],
        st.sampled_from([4, 8]),
        st.integers(0, 256),
    ),
)
@settings(max_examples=25)
def test_every_choice_fits_its_architecture(hardware, sizes):
    for tiles in ranked_tiles(hardware, sizes):
        if not isinstance(tiles, GpuTiles):
            assert 5 * tiles.tile_vectors < hardware.max_registers
        elif tiles is not PLAINEST:
            needs = tiles.threads, tiles.local_bytes(sizes.real_bytes), tiles.registers(sizes.real_bytes)
            assert occupancy(hardware, *needs).groups


def test_tiles_follow_the_architecture_and_the_shape():
    assert planned("sm_90").local_bytes(4) > KNOWN["generic"].max_local_bytes
    assert planned("sm_90", queries=1).block_queries < planned("sm_90").block_queries
    assert planned("avx512").block_queries > 2 * planned("avx2").block_queries


def simulate(device):
    """Ragged everywhere, and small, as the simulator is slow."""
    known_answer.check = lambda *args: None
    bias = normal(2, 1, 70)
    for tiles in planned("sm_90", queries=9, depth=32), PLAINEST, planned("avx2"):
        context = cl.Context([device])
        queue = cl.CommandQueue(context)
        run = partial(run_with, tiles, queue)
        check(run, *operands(9, 70, 19, 35, (2,), np.float16), score=lambda s: s + bias)
        check(run, *operands(21, 35, 5), causal=True, block_mask=random_mask(21, 35, 3), mask_block=3)


@pytest.mark.analysis
def test_oclgrind_finds_no_race_and_no_stray_access(tmp_path):
    if not shutil.which("oclgrind"):
        missing = pytest.fail if os.environ.get("DSELECT_REQUIRE_OPENCL") else pytest.skip
        missing("oclgrind is not installed")
    log = tmp_path / "oclgrind.log"
    command = ["oclgrind", "--data-races", "--uniform-writes", "--local-mem-size", "49152", "--log", log]
    subprocess.run([*command, sys.executable, __file__], check=True)
    assert log.read_text() == ""


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])  # benchmarks/attention.py has more.
def test_it_compiles_for_real_gpus_without_spills(monkeypatch, arch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import gpu_resources

    if not gpu_resources.can_compile(arch):
        pytest.skip("needs clang-19 and libclc-19, and ptxas for NVIDIA")
    tiles = planned(arch)
    usage = gpu_resources.compile_for(arch, source(tiles, (np.dtype(np.float32),) * 4, NO_SCORE))
    assert usage.spilled_bytes == 0
    assert usage.local_bytes == pytest.approx(tiles.local_bytes(4), abs=16)


if __name__ == "__main__":
    (simulator,) = [platform for platform in cl.get_platforms() if platform.name == "Oclgrind"]
    simulate(simulator.get_devices()[0])
