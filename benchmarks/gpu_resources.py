"""Compiles planned GPU kernels for real architectures, and sets their registers beside the prediction.

Needs no GPU: only Debian's clang-19 and libclc-19, and CUDA's ptxas for the NVIDIA rows.

    python benchmarks/gpu_resources.py [--all] [--arch NAME ...]
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import scipy.special
from harness import Figure, print_figures, print_table

from dselect.fusion import trace
from dselect.gemm.arch import cdna_mfma
from dselect.gemm.arch.gpu_cost import MFMA_CHIPS
from dselect.gemm.config import GemmConfig, GemmDesc
from dselect.gemm.device import gpu_source
from dselect.gemm.device.runner import kernel_source
from dselect.gemm.heuristic import get_best_config

ARCHITECTURES = ("gfx942", "gfx1100", "sm_80", "sm_90", "sm_100")
PROBLEMS = (
    (4096, 4096, 4096, "float32"),
    (4096, 4096, 4096, "float64"),
    (4096, 4096, 4096, "float16"),
    (512, 512, 512, "float32"),
    (16, 4096, 4096, "float32"),
)
MORE_PROBLEMS = (
    (1024, 1024, 1024, "float32"),
    (2048, 2048, 2048, "float32"),
    (1024, 1024, 1024, "float64"),
    (128, 128, 128, "float32"),
    (64, 64, 65536, "float32"),
    (35, 8457, 1760, "float32"),
    (4096, 64, 1024, "float64"),
    (7680, 1, 2560, "float32"),
    (1, 4096, 4096, "float16"),
    (8192, 8192, 16, "float32"),
    (8, 8, 4096, "float64"),
    (1, 1, 4096, "float32"),
    (3, 5, 7, "float32"),
    (512, 4, 512, "float32"),
    (512, 2, 512, "float64"),
    (4096, 4096, 1, "float64"),
    (256, 256, 256, "float64"),
)
CLANG = shutil.which("clang-19")
PTXAS = shutil.which("ptxas") or shutil.which("/usr/local/cuda/bin/ptxas")
LIBCLC = Path("/usr/lib/clc")


@dataclass(frozen=True)
class Usage:
    registers: int
    spilled_bytes: int  # Spills, scratch and stack together.
    local_bytes: int


def can_compile(arch: str) -> bool:
    return bool(CLANG and LIBCLC.is_dir() and (PTXAS or arch.startswith("gfx")))


def compile_for(arch: str, source: str) -> Usage:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cl").write_text(source)
        return _amd(arch, folder) if arch.startswith("gfx") else _nvidia(arch, folder)


def _amd(arch: str, folder: str) -> Usage:
    target = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={arch}", "-nogpulib"]
    log = _clang(folder, "amdgcn--amdhsa.bc", "k.s", *target, "-Rpass-analysis=kernel-resource-usage")
    return Usage(
        _total(log, r" [VA]GPRs: (\d+)"),
        _total(log, r"ScratchSize \[bytes/lane\]: (\d+)") + 4 * _total(log, r"[SV]GPRs Spill: (\d+)"),
        _total(log, r"LDS Size \[bytes/block\]: (\d+)"),
    )


def _nvidia(arch: str, folder: str) -> Usage:
    _clang(folder, "nvptx64--nvidiacl.bc", "k.ptx", "-target", "nvptx64--nvidiacl")
    log = _run(folder, str(PTXAS), "-v", f"-arch={arch}", "k.ptx")
    return Usage(
        _total(log, r"Used (\d+) registers"),
        _total(log, r"(\d+) bytes (?:stack frame|spill stores)"),
        sum(map(int, re.findall(r"(\d+) bytes smem", log))),  # Left out when there is none.
    )


def _clang(folder: str, library: str, output: str, *target: str) -> str:
    link = ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(LIBCLC / library)]
    return _run(
        folder, str(CLANG), "-x", "cl", "-cl-std=CL1.2", "-O3", *target, *link, "-S", "k.cl", "-o", output
    )


def _run(folder: str, *command: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout + done.stderr


def _total(log: str, pattern: str) -> int:
    found = re.findall(pattern, log)
    if not found:
        raise RuntimeError(f"the compiler did not report {pattern!r}:\n{log}")
    return sum(map(int, found))


def plans(arch: str, problems: tuple[tuple[int, int, int, str], ...]) -> list[tuple[GemmDesc, GemmConfig]]:
    descs = [GemmDesc(m, n, k, dtype, arch) for m, n, k, dtype in problems]
    planned = [(desc, get_best_config(desc)) for desc in descs]
    if arch in MFMA_CHIPS:
        planned.append((descs[0], get_best_config(descs[0], cdna_mfma)))
    return planned


def other_kernels(arch: str) -> dict[str, str]:
    """The largest tiles under real epilogues, and the kernels that run before and after them."""
    single, half, bfloat = map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16))
    desc, bias = GemmDesc(4096, 4096, 4096, single, arch), np.ones(8, single)
    epilogues = {
        "GELU": lambda z: (z + bias) * (1 + scipy.special.erf((z + bias) * 0.7071)) / 2,
        "SwiGLU": lambda z: z[..., :4] * scipy.special.expit(z[..., :4]) * z[..., 4:],
        "cast": lambda z: np.tanh(z).astype(half),
    }
    fused = {name: trace(function, (1, 8, 8), single, ()) for name, function in epilogues.items()}
    threads = gpu_source.HELPER_THREADS
    return {
        **{name: gpu_source.source(desc, get_best_config(desc), f, f.dtype) for name, f in fused.items()},
        "pack bfloat16": gpu_source.pack_source(bfloat, threads),
        "reduce": gpu_source.reduce_source(single, single, threads, fused["GELU"]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arch", nargs="+", default=ARCHITECTURES)
    parser.add_argument("--all", action="store_true", help="also skinny, tiny and deep problems")
    args = parser.parse_args()
    if missing := [arch for arch in args.arch if not can_compile(arch)]:
        sys.exit(f"no compiler for {', '.join(missing)}: install clang-19, libclc-19 and, for NVIDIA, ptxas")

    cases = [case for arch in args.arch for case in plans(arch, PROBLEMS + MORE_PROBLEMS * args.all)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        usages = list(pool.map(lambda case: compile_for(case[0].hardware.name, kernel_source(*case)), cases))
        others = {(arch, name): text for arch in args.arch for name, text in other_kernels(arch).items()}
        other_usages = list(pool.map(compile_for, [arch for arch, _ in others], others.values()))

    errors = np.array(
        [c.registers / usage.registers - 1 for (_, c), usage in zip(cases, usages, strict=True)]
    )
    print_table(
        (
            "Target",
            "Product",
            "Kernel",
            "Block",
            "Tile",
            "Predicted",
            "Registers",
            "Error",
            "Spills",
            "Local",
        ),
        [
            (
                desc.hardware.name,
                f"{desc.m}x{desc.n}x{desc.k} {desc.dtype}",
                config.kernel,
                f"{config.block_m}x{config.block_n}x{config.block_k}",
                f"{config.tile_m}x{config.tile_n}",
                config.registers,
                usage.registers,
                f"{error:+.0%}",
                usage.spilled_bytes,
                usage.local_bytes,
            )
            for (desc, config), usage, error in zip(cases, usages, errors, strict=True)
        ],
    )
    print_table(
        ("Target", "Kernel", "Registers", "Spills"),
        [
            (*key, usage.registers, usage.spilled_bytes)
            for key, usage in zip(others, other_usages, strict=True)
        ],
    )
    spilling = sum(usage.spilled_bytes > 0 for usage in usages + other_usages)
    misjudged = sum(c.local_bytes != usage.local_bytes for (_, c), usage in zip(cases, usages, strict=True))
    met = print_figures(
        [
            Figure(
                f"Kernels with spills or scratch, of {len(cases) + len(others)}", spilling, at_most=0, unit=""
            ),
            Figure("Kernels whose local memory is not as predicted", misjudged, at_most=0, unit=""),
            Figure("Worst error in predicted registers", 100 * abs(errors).max(), at_most=25, unit="%"),
            Figure("Mean error in predicted registers", 100 * abs(errors).mean(), unit="%"),
        ]
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
