"""What fused prologues, epilogues and reductions cost beside a bare product, in time and in memory.

python benchmarks/fusion.py
"""

import math
import sys
import timeit
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from cpu_common import matrix, processor_queue, require_close
from harness import Figure, interleaved, print_figures, print_table
from scipy.special import erf

from dselect.fusion import trace
from dselect.gemm import gemm

SHAPES = [(4096, 1024, 1024), (2048, 2048, 512), (8192, 384, 384), (512, 16000, 384)]  # m, n, k


def rms_norm(a: Any) -> Any:
    return a / np.sqrt(np.mean(a * a, axis=-1, keepdims=True) + 1e-6)


def log_sum_exp(z: Any) -> Any:
    largest = z.max(axis=-1, keepdims=True)
    return largest + np.log(np.exp(z - largest).sum(axis=-1, keepdims=True))


def gelu(z: Any) -> Any:
    return 0.5 * z * (1 + erf(z * math.sqrt(0.5)))


def layer_norm(z: Any) -> Any:
    return (z - z.mean(axis=-1, keepdims=True)) / np.sqrt(z.var(axis=-1, keepdims=True) + 1e-6)


def peak_bytes(call: Callable[[], object]) -> int:
    """Of NumPy's arrays. A kernel's own scratch, a few blocks a core, is not counted."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def norm_product_reduction(queue: Any, executor: ThreadPoolExecutor) -> list[Figure]:
    rows, speeds, shares = [], [], []
    for m, n, k in SHAPES:
        a, b = matrix(m, k), matrix(k, n)
        row: list[object] = [f"{m} x {n} x {k}"]
        for reduction in (partial(np.max, axis=-1), log_sum_exp):
            options = {"prologue": rms_norm, "epilogue": reduction}
            calls = {
                "bare": partial(np.matmul, a, b),
                "kernel": partial(gemm.run, queue, a, b, **options),
                "panels": partial(gemm.run, executor, a, b, **options),
            }
            require_close(calls["kernel"](), reduction(rms_norm(a) @ b))
            seconds = interleaved(calls, rounds=2)
            row += [f"{seconds['bare'] / seconds[name]:.2f}x" for name in ("kernel", "panels")]
            speeds.append(seconds["bare"] / seconds["kernel"])
            shares += [peak_bytes(calls[name]) / (4 * m * (n + k)) for name in ("kernel", "panels")]
        rows.append(row)
    print_table(("M x N x K", "Max: kernel", "NumPy form", "Log-sum-exp: kernel", "NumPy form"), rows)
    return [
        Figure(
            "RMS norm, product and reduction over NumPy's bare product, slowest", min(speeds), at_least=0.85
        ),
        Figure("Its peak memory over that of the two intermediates, largest", max(shares), at_most=0.5),
    ]


def epilogues(queue: Any) -> list[Figure]:
    figures = []
    for epilogue, (m, n, k) in ((gelu, (2048, 1536, 384)), (layer_norm, (2048, 384, 384))):
        a, b = matrix(m, k), matrix(k, n)
        calls = {
            "plain": partial(gemm.run, queue, a, b),
            "fused": partial(gemm.run, queue, a, b, epilogue=epilogue),
        }
        require_close(calls["fused"](), epilogue(a @ b))
        seconds = interleaved(calls, rounds=8, pause_seconds=0)
        added = 100 * (seconds["fused"] / seconds["plain"] - 1)
        figures.append(
            Figure(f"What {epilogue.__name__} adds to our kernel at {m} x {n} x {k}", added, unit="%")
        )
    return figures


def tracing() -> Figure:
    bias = matrix(384)
    call = partial(trace, lambda z: np.maximum(z + bias, 0), (256, 384), bias.dtype)
    return Figure("Tracing a bias and ReLU again", min(timeit.repeat(call, number=1000)) * 1e3, unit=" us")


if __name__ == "__main__":
    queue = processor_queue()
    with ThreadPoolExecutor(1) as executor:
        figures = [*norm_product_reduction(queue, executor), *epilogues(queue), tracing()]
    sys.exit(not print_figures(figures))
