"""The kernels under Oclgrind, a simulator that reports data races and stray accesses.

Run as a script, this file is the program that Oclgrind watches.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pyopencl as cl
import pytest
from gpu_support import SMALL, assert_right, check, config, normal, random_product, swiglu, with_masks
from ml_dtypes import bfloat16

from dselect.gemm import GemmDesc, gemm, get_best_config, resident
from dselect.gemm.device import gpu, gpu_source

ARCHITECTURES = ["sm_80", "sm_90", "sm_100", "gfx942", "gfx1100", "qualcomm", "samsung", "generic"]


def depths(queue, chosen, tiles=range(1, 8)):
    """One ragged block and no known-answer check, as the simulator's time goes by blocks."""
    for count in tiles:
        product = random_product(chosen.block_m - 3, chosen.block_n - 1, count * chosen.block_k - 1)
        gpu.prepare(queue, product, chosen)(queue, product)
        assert_right(product)


def architectures(queue):
    planned = [get_best_config(GemmDesc(4096, 4096, 4096, "float32", arch)) for arch in ARCHITECTURES]
    for chosen in {replace(c, registers=0, occupancy=0) for c in planned}:
        depths(queue, chosen, [5])  # The main loop and the longer tail. `forms` has the other depths.


def forms(queue):
    for chosen in SMALL, config("single"), config("direct"), config("mfma", (64, 32, 2), (4, 4)):
        depths(queue, chosen)
    # Tiles of odd length could put vectors off their alignment, which only GPUs and this simulator mind.
    depths(queue, config(block=(15, 18, 3), tile=(3, 6)), [3])


def features(queue):
    gpu.LEAST_SLICE_BYTES = 1
    for dtype, split_k in ("float32", 1), ("float16", 3):
        epilogue = swiglu(normal((9,), dtype))
        c = normal((2, 37, 18), dtype)
        product = random_product(37, 18, 30, dtype, batch=2, epilogue=epilogue, beta=2, c=c)
        check(queue, with_masks(product, 7, share=0.7), replace(SMALL, split_k=split_k), epilogue)
    check(queue, random_product(33, 17, 21, "float64"), SMALL)
    a, b = normal((33, 21)).round().astype(bfloat16), resident(normal((21, 17)).round().astype(bfloat16))
    halves = gemm.run(queue, a, b, epilogue=lambda z: z.astype("float16"), config=SMALL, keep=True)
    assert (halves.get() == a @ b.get()).all()


def without_barriers(queue):
    source = gpu_source.source
    gpu.source = lambda *args: source(*args).replace("barrier(CLK_LOCAL_MEM_FENCE);", "")
    depths(queue, SMALL, [4])


def report_of(case, tmp_path):
    if not shutil.which("oclgrind"):
        missing = pytest.fail if os.environ.get("DSELECT_REQUIRE_OPENCL") else pytest.skip
        missing("oclgrind is not installed")
    log = tmp_path / "oclgrind.log"
    command = ["oclgrind", "--data-races", "--uniform-writes", "--max-errors", "3"]
    command += ["--log", log, sys.executable, __file__, case.__name__]
    done = subprocess.run(command, capture_output=True, text=True)
    assert log.exists(), done.stderr
    return log.read_text() + (done.stderr or "crashed" if done.returncode else "")


@pytest.mark.parametrize("case", [architectures, forms, features])
@pytest.mark.analysis
def test_oclgrind_has_nothing_to_report(case, tmp_path):
    assert report_of(case, tmp_path) == ""


@pytest.mark.analysis
def test_oclgrind_would_notice_a_missing_barrier(tmp_path):
    assert "data race" in report_of(without_barriers, tmp_path)


if __name__ == "__main__":
    (simulator,) = [platform for platform in cl.get_platforms() if platform.name == "Oclgrind"]
    globals()[sys.argv[1]](cl.CommandQueue(cl.Context(simulator.get_devices())))
