"""Launches an attention kernel. kernels/problem.cl says what it is given."""

from __future__ import annotations

import functools
import math
import struct
from typing import Any

import numpy as np
import pyopencl as cl

from dselect.attention.device.source import FusedScore
from dselect.attention.heuristic import CpuTiles, GpuTiles, Tiles
from dselect.attention.problem import Problem
from dselect.fusion.views import Array
from dselect.opencl import programs, watchdog
from dselect.opencl.integers import ceil_div, round_up
from dselect.opencl.limits import Hardware
from dselect.opencl.scratch import give_back_scratch, take_scratch
from dselect.opencl.session import DeviceArray, Session
from dselect.opencl.workspace import workspace
from dselect.operations import threads

MOST_GROUPS_A_LAUNCH = 1 << 22  # Keeps it under 2^32 threads, which is all that AMD's hardware counts.

HEADER_ROWS = 4  # Of the scratch: a cache line or more for the counter, as cpu_attention.cl has it.

_PROBLEM = struct.Struct("15q10i")
_NO_MASK = DeviceArray(None, 0, (0, 0))  # type: ignore[arg-type]


def launch(queue: cl.CommandQueue, problem: Problem, tiles: Tiles, score: FusedScore, source: str) -> None:
    """Fill `problem.out` by the program `source`, and return when it is done."""
    kernel, space = programs.kernel(queue, source, "attention"), workspace(queue)
    batch = problem.out.shape[:-2]
    with Session(queue) as session:
        q, k, v = session.read(problem.q), session.read(problem.k), session.read(problem.v)
        out = session.write(problem.out)
        mask = _NO_MASK if problem.mask is None else session.read(problem.mask)
        layouts = [
            (() if array is None else array.shape, placed.strides)
            for array, placed in zip((*problem[:4], problem.mask), (q, k, v, out, mask), strict=True)
        ]

        def read_captured(array: Array) -> tuple[cl.Buffer, int, tuple[int, ...]]:
            """Its column in the table of heads stands in the place of a batch stride."""
            buffer, offset, strides = session.read(array)
            layouts.append((array.shape, strides))
            return buffer, offset, (len(layouts) - 1, *strides[-2:])

        captured = score.fused.arguments(read_captured)
        heads = session.read(_table_of_heads(batch, tuple(layouts))).buffer
        matrices = [field for array in (q, k, v, out, mask) for field in (array.offset, *array.strides[-2:])]
        sizes = math.prod(batch), problem.q.shape[-2], *problem.k.shape[-2:], problem.v.shape[-1]
        tiling = _tiling(problem, tiles)
        fields = _PROBLEM.pack(*matrices, *sizes, problem.causal, problem.mask_block, *tiling)
        scale = problem.sum_dtype.type(problem.scale)
        common = fields, heads, q.buffer, k.buffer, v.buffer, out.buffer, mask.buffer, scale

        items = sizes[0] * tiling[-1]
        if isinstance(tiles, GpuTiles):
            slices = ceil_div(problem.v.shape[-1], tiles.block_values)
            step = _items_a_launch(space.hardware, problem, tiles, slices)
            for first in range(0, items, step):
                grid = min(step, items - first) * tiles.threads, slices
                session.launch(kernel, grid, (tiles.threads, 1), *common, np.uint32(first), *captured)
            return
        workers = min(items, space.hardware.compute_units, threads.limit() or items)
        rows = _worker_rows(problem, tiles)
        scratch = take_scratch(space, (HEADER_ROWS + workers * rows) * tiles.block_queries * scale.itemsize)
        session.launch(kernel, (workers,), (1,), *common, scratch, np.int64(rows), *captured)
    give_back_scratch(space, scratch)


@functools.lru_cache(maxsize=64)
def _table_of_heads(
    batch: tuple[int, ...], layouts: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
) -> Any:
    """A row for each head, with its offset in each array of these shapes and strides."""
    steps = np.zeros((len(batch), len(layouts)), np.int64)
    for column, (shape, strides) in enumerate(layouts):
        for axis in range(3, len(shape) + 1):
            steps[2 - axis, column] = strides[-axis] if shape[-axis] > 1 else 0
    return np.indices(batch, np.int64).reshape(len(batch), math.prod(batch)).T @ steps


def _tiling(problem: Problem, tiles: Tiles) -> tuple[int, int, int]:
    """The rows of a band, the tiles of a band, and the tiles of a head."""
    queries, size = problem.q.shape[-2], tiles.block_queries
    follows_mask = problem.mask is not None and problem.mask_block >= tiles.least_band_rows
    band_rows = problem.mask_block if follows_mask else size
    (bands, rest), per_band = divmod(queries, band_rows), ceil_div(band_rows, size)
    return band_rows, per_band, bands * per_band + ceil_div(rest, size)


def _items_a_launch(hardware: Hardware, problem: Problem, tiles: GpuTiles, slices: int) -> int:
    keys, depth = problem.k.shape[-2:]
    multiply_adds = tiles.block_queries * keys * (depth + tiles.block_values)
    groups = watchdog.most_groups(hardware, multiply_adds, problem.sum_dtype.itemsize)
    return ceil_div(min(groups, MOST_GROUPS_A_LAUNCH), slices)


def _worker_rows(problem: Problem, tiles: CpuTiles) -> int:
    """The scratch of one core, in rows of a tile: its weights, queries and output, and copies of k or v."""
    depth, value_depth = (
        round_up(problem.q.shape[-1], tiles.width),
        round_up(problem.v.shape[-1], tiles.width),
    )
    copies = tiles.block_keys * (max(depth, value_depth) + tiles.width)
    return tiles.block_keys + depth + value_depth + ceil_div(copies, tiles.block_queries)
