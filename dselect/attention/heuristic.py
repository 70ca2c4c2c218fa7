"""Chooses attention's tiles from an architecture's limits, with no trial runs."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

from dselect.opencl.integers import ceil_div, round_up
from dselect.opencl.limits import Hardware
from dselect.opencl.occupancy import occupancy


@dataclass(frozen=True)
class Sizes:
    """All that the choice depends on. What a mask holds is no part of it, so a new one rebuilds nothing."""

    heads: int
    queries: int
    depth: int
    value_depth: int
    real_bytes: int  # Of a sum.
    mask_block: int  # 0 without a mask.


@dataclass(frozen=True)
class CpuTiles:
    """Each field is a define of kernels/cpu_attention.cl."""

    width: int
    registers: int
    tile_vectors: int
    block_keys: int

    @property
    def block_queries(self) -> int:
        return self.tile_vectors * self.width

    @property
    def least_band_rows(self) -> int:
        """Tiles can be as narrow as one vector, and follow a mask's rows down to that."""
        return self.width

    def __str__(self) -> str:
        return f"the CPU attention kernel with {self.block_queries} x {self.block_keys} blocks"


@dataclass(frozen=True)
class GpuTiles:
    """Each field is a define of kernels/gpu_attention.cl."""

    block_queries: int
    block_keys: int
    block_values: int
    step: int
    tile_queries: int
    lanes: int
    query_depth: int

    @property
    def threads(self) -> int:
        return self.block_queries // self.tile_queries * self.lanes

    @property
    def least_band_rows(self) -> int:
        return self.block_queries

    def __str__(self) -> str:
        return f"the GPU attention kernel with {self.block_queries} x {self.block_keys} blocks"

    def local_bytes(self, real_bytes: int) -> int:
        by_query = self.query_depth + _RUN + self.block_keys + _RUN + self.lanes
        stage = self.step * (max(self.block_keys, self.block_values) + _RUN)
        return (self.block_queries * by_query + stage) * real_bytes + _OPERANDS_BYTES

    def registers(self, real_bytes: int) -> int:
        """A thread's sums, and a run of steps of each side of a product."""
        columns = self.block_keys // self.lanes, self.block_values // self.lanes
        reals = self.tile_queries * (sum(columns) + 2) + _RUN * (self.tile_queries + max(columns))
        return reals * real_bytes // 4 + _INDEX_REGISTERS


Tiles = CpuTiles | GpuTiles

# Asks so little that any device runs it.
PLAINEST = GpuTiles(
    block_queries=8, block_keys=16, block_values=32, step=8, tile_queries=1, lanes=4, query_depth=8
)

_MOST_TILE_VECTORS = 4  # Of the CPU kernel, whose build takes longer with each width.
_RUN = 4  # As in the kernel.
_OPERANDS_BYTES = 160  # Likewise.
_INDEX_REGISTERS = 72  # What compilers add for addresses and counters.
_MOST_REGISTERS = 208  # Of the 256 that multiply-adds can reach. The rest are for a score function.
_LOCAL_READ_COST = 1  # In multiply-adds, for an element that is read as part of a run.
_COPY_COST = 16  # Likewise, for an element that goes from global to local memory.
_WARPS_TO_HIDE_LATENCY = 12  # On one compute unit.


@functools.lru_cache(maxsize=1024)
def ranked_tiles(hardware: Hardware, sizes: Sizes) -> tuple[Tiles, ...]:
    """The best tiles, then those to fall back on."""
    if hardware.family == "cpu":
        return _cpu_tiles(hardware, sizes.real_bytes), PLAINEST
    fitting = [tiles for tiles in _gpu_candidates(sizes) if _resident_groups(hardware, sizes, tiles)]
    return *sorted(fitting, key=lambda tiles: _gpu_cost(hardware, sizes, tiles))[:2], PLAINEST


def _cpu_tiles(hardware: Hardware, real_bytes: int) -> CpuTiles:
    """One program serves every shape, as the kernel narrows its tiles by itself."""
    # A wider tile reads k and v less often. Beside at least four rows of sums, a step holds one row of
    # vectors and a broadcast element.
    vectors = min((hardware.max_registers - 1) // 5, _MOST_TILE_VECTORS)
    vector_bytes = hardware.vector_bits // 8
    # A block's weights are written, read twice and read again for each tile of the output, all in L1.
    block_keys = min(128, hardware.l1_bytes // 2 // (vectors * vector_bytes) // 16 * 16)
    return CpuTiles(vector_bytes // real_bytes, hardware.max_registers, vectors, max(block_keys, 16))


def _gpu_candidates(sizes: Sizes) -> list[GpuTiles]:
    step, lanes = 16, 16
    whole_depth = max(round_up(sizes.depth, step), step)
    return [
        GpuTiles(rows * tile_queries, block_keys, block_values, step, tile_queries, lanes, query_depth)
        for rows, tile_queries, block_keys, block_values, query_depth in itertools.product(
            (16, 8, 4), (4, 2, 1), (64, 32), (32, 64, 128), {whole_depth: None, step: None}
        )
    ]


def _resident_groups(hardware: Hardware, sizes: Sizes, tiles: GpuTiles) -> int:
    needs = tiles.threads, tiles.local_bytes(sizes.real_bytes), tiles.registers(sizes.real_bytes)
    return occupancy(hardware, *needs).groups if needs[-1] <= _MOST_REGISTERS else 0


def _gpu_cost(hardware: Hardware, sizes: Sizes, tiles: GpuTiles) -> float:
    """The multiply-adds, or their worth in other work, that the busiest compute unit spends on a key."""
    band = sizes.mask_block if tiles.least_band_rows <= sizes.mask_block < sizes.queries else sizes.queries
    groups = sizes.heads * ceil_div(sizes.queries, band) * ceil_div(band, tiles.block_queries)
    groups_per_unit = ceil_div(
        groups * ceil_div(sizes.value_depth, tiles.block_values), hardware.compute_units
    )

    depth = round_up(sizes.depth, tiles.step)
    cost = 0.0
    for steps, columns in (depth, tiles.block_keys), (tiles.block_values, tiles.block_values):
        reads = 1 / tiles.tile_queries + tiles.lanes / columns
        cost += steps * (tiles.block_queries * (1 + _LOCAL_READ_COST * reads) + _COPY_COST)
    if tiles.query_depth < depth:
        cost += _COPY_COST * depth * tiles.block_queries / tiles.block_keys

    resident = min(groups_per_unit, _resident_groups(hardware, sizes, tiles))
    warps = resident * ceil_div(tiles.threads, hardware.warp_size)
    return groups_per_unit * cost * math.sqrt(max(1, _WARPS_TO_HIDE_LATENCY / warps))
