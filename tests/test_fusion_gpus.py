"""Fused functions for GPUs that are not here: under Oclgrind, and through AMD's and NVIDIA's compilers.

Run as a script, this file is the program that Oclgrind watches.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from fusion_support import layer_norm, log_sum_exp, sample

from dselect.fusion import trace
from dselect.gemm.device import row_kernel


def norm(z):
    return layer_norm(np.sin(z * 999) + sample(z.shape[-1], z.dtype))


def run_row_kernels(queue):
    for dtype, function in ("f4", norm), ("f2", log_sum_exp):
        z = 20 * sample((2, 3, 37), dtype)
        fused = trace(function, z.shape, z.dtype)
        for form in row_kernel.Form(lanes=1, threads=8), row_kernel.Form(lanes=4, threads=1):
            result = np.zeros_like(fused(z))
            row_kernel.launch(queue, fused, z, result, form)
            assert not fused.mismatches(z, result).any()


@pytest.mark.analysis
def test_oclgrind_finds_no_race_and_no_stray_access_in_the_row_kernel(tmp_path):
    if not shutil.which("oclgrind"):
        missing = pytest.fail if os.environ.get("DSELECT_REQUIRE_OPENCL") else pytest.skip
        missing("oclgrind is not installed")
    log = tmp_path / "oclgrind.log"
    subprocess.run(["oclgrind", "--data-races", "--log", log, sys.executable, __file__], check=True)
    assert log.read_text() == ""


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "sm_80", "sm_90", "sm_100"])
def test_the_row_kernel_compiles_for_real_gpus_without_spills(monkeypatch, arch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import gpu_resources

    if not gpu_resources.can_compile(arch):
        pytest.skip("needs clang-19 and libclc-19, and ptxas for NVIDIA")
    fused = trace(norm, (8, 64), np.dtype("f4"))
    form = row_kernel.Form(lanes=1, threads=row_kernel.GPU_THREADS)
    source = row_kernel.program(fused.structure, fused.dtype, fused.dtype, form)
    assert gpu_resources.compile_for(arch, source).spilled_bytes == 0


if __name__ == "__main__":
    (simulator,) = [platform for platform in cl.get_platforms() if platform.name == "Oclgrind"]
    run_row_kernels(cl.CommandQueue(cl.Context(simulator.get_devices())))
