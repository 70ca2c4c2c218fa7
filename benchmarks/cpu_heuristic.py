"""The CPU heuristic's choice against the fastest of all its candidates, each of them measured."""

from __future__ import annotations

import argparse
import statistics
from functools import partial

import pyopencl as cl
from cpu_common import matrix, processor_queue
from cpu_kernel import Shape
from harness import Figure, interleaved, print_figures, print_table

from dselect.gemm import GemmConfig, GemmDesc, gemm
from dselect.gemm.heuristic import ranked_configs

SHAPES = [
    Shape(1024, 1024, 1024),
    Shape(1000, 900, 1100, a_transposed=True),
    Shape(3072, 1500, 128),
    Shape(176, 1500, 1408, b_transposed=True),
    Shape(35, 8457, 1760),
    Shape(2560, 64, 2560),
    Shape(4096, 16, 4096, a_transposed=True),
    Shape(7680, 1, 2560),
    Shape(1, 4096, 4096),
    Shape(512, 8, 50000),
]
FINALISTS = 3


def describe(config: GemmConfig) -> str:
    return (
        f"{config.kernel}{' transposed' * config.transposed}, {config.tile_m}x{config.tile_n} in "
        f"{config.block_m}x{config.block_n}x{config.block_k}, k in {config.split_k}"
    )


def search(queue: cl.CommandQueue, shape: Shape) -> tuple[list[GemmConfig], GemmConfig, float]:
    """The candidates, the fastest of them, and the share of its speed that the heuristic's choice has."""
    m, n, k, a_transposed, b_transposed = shape
    a, b = matrix(m, k, transposed=a_transposed), matrix(k, n, transposed=b_transposed)
    desc = GemmDesc(m, n, k, a.dtype, queue.device, a_transposed=a_transposed, b_transposed=b_transposed)
    configs = list(ranked_configs(desc))

    def race(entrants: list[GemmConfig], rounds: int) -> dict[GemmConfig, float]:
        calls = {repr(config): partial(gemm.run, queue, a, b, config=config) for config in entrants}
        seconds = interleaved(calls, rounds=rounds, turn_seconds=0.01, pause_seconds=0)
        return {config: seconds[repr(config)] for config in entrants}

    # The fastest of many noisy timings owes something to luck, so the leaders are timed afresh.
    heat = race(configs, rounds=2)
    final = race([configs[0], *sorted(heat, key=heat.__getitem__)[:FINALISTS]], rounds=8)
    best = min(final, key=final.__getitem__)
    return configs, best, final[best] / final[configs[0]]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    queue = processor_queue()
    results = {shape: search(queue, shape) for shape in SHAPES}
    rows = [
        (shape, len(configs), describe(configs[0]), describe(best), f"{share:.0%}")
        for shape, (configs, best, share) in results.items()
    ]
    print_table(("m x n x k", "Candidates", "Chosen", "Fastest", "Share of its speed"), rows)
    mean = 100 * statistics.mean(share for _, _, share in results.values())
    print_figures([Figure("The choice's share of the fastest candidate's speed", mean, 90, unit="%")])


if __name__ == "__main__":
    main()
