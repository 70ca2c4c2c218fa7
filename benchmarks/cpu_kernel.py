"""The CPU kernel alone on plain float32 products, host array to host array, beside NumPy and CLBlast.

By default it takes every sixth of DeepBench's shapes up to 30 GFLOP. `--every 1 --max-gflop 3000` takes
them all, in about an hour.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array
from cpu_common import matrix, processor_queue, require_close
from harness import Figure, interleaved, print_figures, print_table, read_rows
from numpy.typing import NDArray

from dselect.gemm import gemm, hardware
from dselect.opencl import programs
from dselect.opencl.source import defines, read

SQUARES = [(1024, 1024, 1024), (2048, 2048, 2048), (1000, 1000, 1000), (1537, 1531, 1543), (2047, 1025, 1999)]
CLBLAST_MAX_GFLOP = 10  # It is too slow to wait for beyond this.


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    a_transposed: bool = False
    b_transposed: bool = False

    @property
    def gflop(self) -> float:
        return 2e-9 * self.m * self.n * self.k

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k} {'NT'[self.a_transposed]}{'NT'[self.b_transposed]}"


def deepbench(column_major: bool) -> list[Shape]:
    def transposed(flag: str) -> bool:
        return (flag == "1") != column_major

    shapes = (
        Shape(int(row["m"]), int(row["n"]), int(row["k"]), transposed(row["a_t"]), transposed(row["b_t"]))
        for row in read_rows("deepbench_gemm_problems.csv")
    )
    return list(dict.fromkeys(shapes))


def peak_gflops(queue: cl.CommandQueue) -> float:
    limits = hardware(queue.device)
    width, chains, steps = limits.vector_bits // 32, limits.max_registers * 3 // 4, 500_000
    source = (
        defines(STORAGE_BITS=32, WIDTH=width, CHAINS=chains)
        + read("dselect.opencl", "vectors.cl")
        + Path(__file__).with_name("cpu_peak.cl").read_text()
    )
    peak = programs.kernel(queue, source, "peak")
    out = cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, 4 * width * limits.compute_units)
    arguments = (queue, (limits.compute_units,), (1,), out, np.float32(0.999), np.int32(steps))
    seconds = interleaved({"peak": lambda: peak(*arguments).wait()}, rounds=5)["peak"]
    return 2e-9 * limits.compute_units * steps * chains * width / seconds


def clblast(queue: cl.CommandQueue, a: NDArray[Any], b: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """Untuned, and on the same terms as our kernel: it reads and writes the host's arrays in place."""
    import pyclblast

    def wrap(array: NDArray[Any]) -> cl.array.Array:
        buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=array)
        return cl.array.Array(queue, array.shape, array.dtype, data=buffer)

    m, n, k, a_transposed, b_transposed = shape
    a, b, out = a.T if a_transposed else a, b.T if b_transposed else b, np.zeros((m, n), a.dtype)
    arrays = wrap(a), wrap(b), wrap(out)
    pyclblast.gemm(
        queue, m, n, k, *arrays, a.shape[1], b.shape[1], n, a_transp=a_transposed, b_transp=b_transposed
    )
    queue.finish()
    return out


def measure(queue: cl.CommandQueue, shape: Shape, rounds: int, with_clblast: bool) -> dict[str, float]:
    """GFLOP/s of each contestant."""
    a = matrix(shape.m, shape.k, transposed=shape.a_transposed)
    b = matrix(shape.k, shape.n, transposed=shape.b_transposed)
    expected = a[:64] @ b
    require_close(gemm.run(queue, a, b)[:64], expected)
    contestants = {"NumPy": lambda: a @ b, "ours": lambda: gemm.run(queue, a, b)}
    seconds = interleaved(contestants, rounds=rounds, warm_up=False)
    if with_clblast and shape.gflop <= CLBLAST_MAX_GFLOP:
        require_close(clblast(queue, a, b, shape)[:64], expected)
        seconds |= interleaved({"CLBlast": lambda: clblast(queue, a, b, shape)}, rounds=1, warm_up=False)
    return {name: shape.gflop / time for name, time in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=6, help="take every Nth of DeepBench's shapes")
    parser.add_argument("--first", type=int, default=0, help="starting from this one")
    parser.add_argument("--min-gflop", type=float, default=0)
    parser.add_argument("--max-gflop", type=float, default=30)
    parser.add_argument("--column-major", action="store_true", help="store operands as DeepBench itself does")
    parser.add_argument("--squares", action="store_true", help="take 1024^3 to 2048^3, with ragged sizes")
    parser.add_argument("--clblast", action="store_true", help="time CLBlast too (needs pyclblast)")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.clblast and not importlib.util.find_spec("pyclblast"):
        parser.error("--clblast needs CLBlast, and `pip install pyclblast`")

    queue = processor_queue()
    if args.squares:
        shapes = [Shape(*sizes) for sizes in SQUARES]
    else:
        shapes = [s for s in deepbench(args.column_major) if args.min_gflop <= s.gflop <= args.max_gflop]
        shapes = shapes[args.first :: args.every]
    speeds = {shape: measure(queue, shape, args.rounds, args.clblast) for shape in shapes}

    names = ["NumPy", "ours", *["CLBlast"] * args.clblast]
    rows = [
        (shape, *(f"{s[name]:.1f}" if name in s else "" for name in names), f"{s['ours'] / s['NumPy']:.2f}")
        for shape, s in speeds.items()
    ]
    print_table(("m x n x k", *(f"{name} GFLOP/s" for name in names), "ours / NumPy"), rows)

    def ratios(name: str) -> list[float]:
        return [speed["ours"] / speed[name] for speed in speeds.values() if name in speed]

    def mean_over(name: str, at_least: float) -> Figure:
        mean = statistics.geometric_mean(ratios(name))
        return Figure(f"Geometric mean over {name}", mean, at_least, note=f"{len(ratios(name))} shapes")

    # A launch costs more than the whole of the smallest products, which `matmul` leaves to NumPy.
    long = [s["ours"] / s["NumPy"] for shape, s in speeds.items() if shape.gflop / s["NumPy"] > 1e-3]
    long_mean = statistics.geometric_mean(long or [math.nan])
    figures = [
        mean_over("NumPy", 0.95),
        Figure("The same, where NumPy takes over 1 ms", long_mean, note=f"{len(long)} shapes"),
        Figure("Worst shape over NumPy", min(ratios("NumPy")), 0.8 if args.squares else None),
        *([mean_over("CLBlast", 8)] if ratios("CLBlast") else []),
        Figure("Our best", max(speed["ours"] for speed in speeds.values()), unit=" GFLOP/s"),
        Figure("Multiply-add peak", peak_gflops(queue), unit=" GFLOP/s"),
    ]
    print_figures(figures)


if __name__ == "__main__":
    main()
