"""Launches an attention kernel. kernels/problem.cl says what it is given."""

from __future__ import annotations

import math
import struct
from functools import partial

import numpy as np
import pyopencl as cl

from dselect.attention.device.source import OWN_ARRAYS, runs_along_keys
from dselect.attention.heuristic import CpuTiles, GpuTiles, Tiles
from dselect.attention.problem import Problem
from dselect.fusion import Fused
from dselect.fusion.views import Array
from dselect.opencl import programs, watchdog
from dselect.opencl.integers import ceil_div, round_up
from dselect.opencl.limits import Hardware
from dselect.opencl.scratch import give_back_scratch, take_scratch
from dselect.opencl.session import DeviceArray, Session
from dselect.opencl.workspace import Workspace
from dselect.operations import threads

MOST_GROUPS_A_LAUNCH = 1 << 22  # Keeps it under 2^32 threads, which is all that AMD's hardware counts.

HEADER_ROWS = 4  # Of the scratch: a cache line or more for the counter, as cpu_attention.cl has it.

_PROBLEM = struct.Struct("15q10i")
_BIAS = struct.Struct("3q2i")
_NO_BIAS = None, bytes(_BIAS.size)
_NO_MASK = DeviceArray(None, 0, (0, 0))  # type: ignore[arg-type]


class Launch:
    """All that is the same for problems of equal shapes, strides, dtypes and structure of score function.

    It keeps no array and no queue. Any queue of its device and context may run it, from any thread.
    """

    def __init__(self, space: Workspace, problem: Problem, tiles: Tiles, source: str) -> None:
        self.tiles, self._source, self._space = tiles, source, space
        self._real = problem.sum_dtype.type
        self._heads: cl.Buffer | None = None
        *batch, queries, value_depth = problem.out.shape
        heads, tiling = math.prod(batch), _tiling(problem, tiles)
        self._sizes = heads, queries, *problem.k.shape[-2:], value_depth, problem.mask_block, *tiling
        self._items = heads * tiling[-1]
        if isinstance(tiles, GpuTiles):
            self._slices = ceil_div(value_depth, tiles.block_values)
            self._items_a_launch = _items_a_launch(space.hardware, problem, tiles, self._slices)
        else:
            self._workers = min(self._items, space.hardware.compute_units)
            self._worker_rows = np.int64(rows := _worker_rows(problem, tiles))
            row_bytes = tiles.block_queries * problem.sum_dtype.itemsize
            self._scratch_bytes = (HEADER_ROWS + self._workers * rows) * row_bytes

    def __call__(self, queue: cl.CommandQueue, problem: Problem, score: Fused) -> None:
        """Fill `problem.out`, and return when it is done."""
        kernel, tiles = programs.kernel(queue, self._source, "attention"), self.tiles
        with Session(queue) as session:
            q, k, v = session.read(problem.q), session.read(problem.k), session.read(problem.v)
            out = session.write(problem.out)
            mask = _NO_MASK if problem.mask is None else session.read(problem.mask)
            placed = [q, k, v, out, mask]
            captured = score.arguments(partial(_read_captured, session, placed)) if score.values else ()
            if self._heads is None:
                self._heads = _table_of_heads(self._space, problem, score, placed)
            fields = _PROBLEM.pack(
                q.offset, *q.strides[-2:], k.offset, *k.strides[-2:], v.offset, *v.strides[-2:],
                out.offset, *out.strides[-2:], mask.offset, *mask.strides[-2:], *self._sizes, problem.causal,
            )  # fmt: skip
            scale = self._real(problem.scale)
            common = fields, self._heads, q.buffer, k.buffer, v.buffer, out.buffer, mask.buffer, scale

            if isinstance(tiles, GpuTiles):
                for first in range(0, self._items, self._items_a_launch):
                    grid = min(self._items_a_launch, self._items - first) * tiles.threads, self._slices
                    session.launch(kernel, grid, (tiles.threads, 1), *common, np.uint32(first), *captured)
                    queue.flush()  # A watchdog times all that is sent together.
                return
            bias = _bias(score, placed) if captured else _NO_BIAS
            workers = min(self._workers, threads.limit() or self._workers)
            scratch = take_scratch(self._space, self._scratch_bytes)
            session.launch(kernel, (workers,), (1,), *common, scratch, self._worker_rows, *bias, *captured)
        give_back_scratch(self._space, scratch)


def _read_captured(session: Session, placed: list[DeviceArray], array: Array) -> DeviceArray:
    """Its column in the table of heads stands in the place of a batch stride."""
    placed.append(own := session.read(array))
    return DeviceArray(own.buffer, own.offset, (len(placed) - 1, *own.strides[-2:]))


def _bias(score: Fused, placed: list[DeviceArray]) -> tuple[cl.Buffer | None, bytes]:
    """The captured array that the CPU kernel prefetches."""
    for column, array in enumerate(score.arrays, OWN_ARRAYS):
        if runs_along_keys(array):
            buffer, offset, strides = placed[column]
            return buffer, _BIAS.pack(offset, *strides[-2:], array.itemsize, column)
    return _NO_BIAS


def _table_of_heads(space: Workspace, problem: Problem, score: Fused, placed: list[DeviceArray]) -> cl.Buffer:
    """A row for each head, with its offset in each array."""
    batch = problem.out.shape[:-2]
    arrays = problem.q, problem.k, problem.v, problem.out, problem.mask, *score.arrays
    steps = np.zeros((len(batch), len(arrays)), np.int64)
    for column, (array, (_, _, strides)) in enumerate(zip(arrays, placed, strict=True)):
        for axis in range(-len(strides), -2):
            if array is not None and array.shape[axis] > 1:
                steps[axis + 2, column] = strides[axis]
    table = np.indices(batch, np.int64).reshape(len(batch), math.prod(batch)).T @ steps
    return cl.Buffer(space.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=table)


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
    depth, value_depth = (round_up(array.shape[-1], tiles.width) for array in (problem.k, problem.v))
    copies = tiles.block_keys * (max(depth, value_depth) + tiles.width)
    return tiles.block_keys + depth + value_depth + ceil_div(copies, tiles.block_queries)
