"""Teach the GEMM heuristic an architecture of your own: six plain functions in one module.

This one is for an imaginary GPU with no fast local memory, on which the least memory traffic wins.
"""

import sys
from dataclasses import replace

import numpy as np

import dselect as ds
from dselect.gemm import (
    GemmDesc,
    LaunchConfig,
    Layout,
    LayoutInfo,
    PipelineConfig,
    StorageConfig,
    calculate_occupancy,
    get_best_config,
    hardware,
    matmul,
)

TILE = 4  # Each thread computes 4 x 4 outputs.
BLOCKS = (16, 32, 64)


def get_layout_candidates(desc):
    return [
        Layout("direct", block_m, block_n, block_k=8, tile_m=TILE, tile_n=TILE)
        for block_m in BLOCKS
        for block_n in BLOCKS
        if (block_m // TILE) * (block_n // TILE) <= desc.hardware.max_threads
    ]


def get_layout_info(desc, layout):
    blocks = -(-desc.m // layout.block_m) * -(-desc.n // layout.block_n)
    waves = -(-blocks // desc.hardware.compute_units)
    loads_per_block = (layout.block_m + layout.block_n) * desc.k
    return LayoutInfo(layout, cycles=waves * loads_per_block, waves=waves)


def compare(a, b):
    return a.cycles < b.cycles


def get_storage_config(desc, layout):
    return StorageConfig(vector_width=TILE, registers=48)


def get_pipeline_config(desc, layout, storage):
    return PipelineConfig(stages=0, local_bytes=0)


def get_launch_config(desc, layout, storage, pipeline):
    threads_m, threads_n = layout.block_m // TILE, layout.block_n // TILE
    fit = calculate_occupancy(desc.hardware, threads_m * threads_n, pipeline.local_bytes, storage.registers)
    return LaunchConfig(threads_m, threads_n, fit.ratio)


def main():
    this_module = sys.modules[__name__]
    my_gpu = replace(hardware("generic"), name="my-gpu", compute_units=4)

    for m, n, k in ((1024, 1024, 1024), (16, 1024, 1024), (50, 60, 70)):
        config = get_best_config(GemmDesc(m, n, k, np.float32, my_gpu), arch=this_module)
        print(f"{m} x {n} x {k}: blocks of {config.block_m} x {config.block_n}")

    a, b = np.random.default_rng(0).random((2, 70, 70), np.float32)
    try:
        product = matmul(a[:50], b[:, :60], config=config)
    except ds.NoResourceError as error:
        print(f"A plan needs an OpenCL device to run on: {error}")
    else:
        np.testing.assert_allclose(product, a[:50] @ b[:, :60], rtol=1e-5)
        print("The last plan gives NumPy's result.")


if __name__ == "__main__":
    main()
