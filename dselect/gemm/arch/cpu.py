"""Processors (SSE, AVX2, AVX-512, NEON): a register tile, cache blocks, and units of work for the cores.

kernels/cpu_gemm.cl explains the forms and the blocks. Only the form and the tile are compiled in, so there
are few of those; block sizes are free. The costs were fitted on AMD Zen 5, and are scaled for other
processors by their vector width, register count and cache size.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dselect.gemm.config import GemmDesc, LaunchConfig, Layout, LayoutInfo, PipelineConfig, StorageConfig

# (rows, vectors), by the number of vector registers. Sums, one row of b and one element of a must fit.
# The first packed tile is the general one. In the dot form the second number counts columns.
TILES = {
    32: {"cpu": ((6, 4), (8, 3), (8, 2)), "cpu_stream": ((8, 3), (1, 16)), "cpu_dot": ((4, 4), (8, 1))},
    16: {"cpu": ((6, 2), (4, 3)), "cpu_stream": ((6, 2), (1, 8)), "cpu_dot": ((2, 4), (8, 1))},
}
MOST_STREAM_ROWS = 192  # Beyond this, packing b has always repaid itself.
MOST_DOT_COLUMNS = 12
MOST_SMALL_SIZE = 48
SMALL_TILE_ROWS = 8
SMALL_BLOCK_ROWS = 256
MOST_DEPTH = 1024  # Products summed in a row. Rounding error grows with its root; BLAS uses about 400.
# The C library maps a result this large afresh. Cores that share its rows then each zero the same huge pages.
FRESH_RESULT_BYTES = 32 * 2**20
MOST_SCRATCH_BYTES_PER_CORE = 8 * 2**20
MOST_SCRATCH_BYTES = 192 * 2**20

# What a core does in a cycle. Two multiply-adds and two loads is true of most since 2013.
ISSUE_WIDTH = 2
MULTIPLY_ADD_LATENCY = 4
OVERLAP_LOSS = 0.2  # When two things go on at once, the share of the shorter that still shows.
MEMORY_BYTES_PER_CYCLE = 10
STRIDED_BYTES_PER_CYCLE = 9  # Short pieces of many rows, which only software prefetches.

# Costs in cycles.
TILE_CYCLES = 80  # To start a tile, besides loading and storing its sums.
SMALL_TILE_CYCLES = 50
UNIT_CYCLES = 300
STREAM_START_BYTES = 256  # What each short row of b costs, beyond its own length.
STREAM_FACTOR = 1.08  # Tiles of b that are read in place straddle cache lines.
TRANSPOSE_CYCLES_PER_VECTOR = 4
TRANSPOSED_STORE_CYCLES = 1.5  # For each element.
LAUNCH_CYCLES = 60_000  # Of a second kernel.
# A tile other than the general one is another build, which takes a second. It must be clearly better.
SPECIAL_TILE_CYCLES = 10_000
SPECIAL_TILE_FACTOR = 1.02
UNEVEN_CORES = 0.025  # The share of time lost waiting for the slowest core, when each has just one unit.


class _Shape(NamedTuple):
    """The product as the kernel sees it, which may be transposed."""

    m: int
    n: int
    k: int
    a_transposed: bool
    b_transposed: bool
    transposed: bool


def _shape(desc: GemmDesc, transposed: bool) -> _Shape:
    if transposed:
        return _Shape(
            desc.n, desc.m, desc.k, desc.n > 1 and not desc.b_transposed, not desc.a_transposed, True
        )
    return _Shape(desc.m, desc.n, desc.k, desc.a_transposed, desc.b_transposed, False)


def _lanes(desc: GemmDesc) -> int:
    return min(16, max(2, desc.hardware.vector_bits // 8 // desc.accumulator_bytes))


def _tiles(desc: GemmDesc) -> dict[str, tuple[tuple[int, int], ...]]:
    return TILES[32 if desc.hardware.max_registers >= 32 else 16]


def _packs_a(desc: GemmDesc, shape: _Shape, form: str) -> bool:
    return shape.a_transposed or (desc.dtype.itemsize == 2 and form != "cpu_dot")


def _scratch_bytes(desc: GemmDesc) -> int:
    """The most that all cores together should keep in waiting sums and packed copies of a."""
    operand_bytes = desc.batch * (desc.m + desc.n) * desc.k * desc.dtype.itemsize
    return min(
        operand_bytes // 2, MOST_SCRATCH_BYTES, MOST_SCRATCH_BYTES_PER_CORE * desc.hardware.compute_units
    )


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _piece(size: int, pieces: int, multiple: int) -> int:
    """The length that cuts `size` into about `pieces` equal ones."""
    return _ceil_div(_ceil_div(size, pieces), multiple) * multiple


def _even(size: int, longest: int, multiple: int) -> int:
    """About `longest`, but leaving no short piece at the end of `size`."""
    return _piece(size, _ceil_div(size, max(longest // multiple, 1) * multiple), multiple)


def get_layout_candidates(desc: GemmDesc) -> list[Layout]:
    shapes = [_shape(desc, False)]
    # Transposing makes a skinny product's large operand readable in place. Masks and gates rule it out.
    if min(desc.m, desc.n) <= MOST_STREAM_ROWS and not (desc.gated or desc.mask_block):
        large_is_transposed = desc.a_transposed if desc.m > desc.n else desc.b_transposed
        if large_is_transposed or desc.n > desc.m > MOST_DOT_COLUMNS:
            shapes.append(_shape(desc, True))
    layouts = (
        layout
        for shape in shapes
        for form, tiles in _tiles(desc).items()
        for rows, columns in tiles
        if _suits(desc, shape, form, rows, columns)
        for layout in _blockings(
            desc, shape, form, rows, columns * (1 if form == "cpu_dot" else _lanes(desc))
        )
    )
    return [*dict.fromkeys(layouts), *_small_layouts(desc)]


def _small_layouts(desc: GemmDesc) -> Iterator[Layout]:
    small = desc.n <= MOST_SMALL_SIZE and desc.k <= (
        MOST_DEPTH if desc.m <= MOST_SMALL_SIZE else MOST_SMALL_SIZE
    )
    # It reads `a` an element at a time, which drivers do slowly for halves.
    if small and desc.dtype.itemsize > 2 and not desc.mask_block:
        lanes = min(_lanes(desc), max(4, 1 << (desc.n // (1 + desc.gated) - 1).bit_length()))
        yield Layout("cpu_small", min(desc.m, SMALL_BLOCK_ROWS), desc.n, desc.k, SMALL_TILE_ROWS, lanes)


def _suits(desc: GemmDesc, shape: _Shape, form: str, rows: int, columns: int) -> bool:
    if form == "cpu_stream":
        return not shape.b_transposed and shape.m <= (MOST_STREAM_ROWS if rows > 1 else 1)
    if form == "cpu_dot":
        return shape.n <= (MOST_DOT_COLUMNS if columns > 1 else 1)
    # A resident b is packed for one width of tile, so that must not change with the number of rows.
    general = _tiles(desc)["cpu"][0]
    return (rows, columns) == general or not desc.b_resident or shape.n < general[1] * _lanes(desc)


def _blockings(desc: GemmDesc, shape: _Shape, form: str, tile_m: int, tile_n: int) -> Iterator[Layout]:
    """Ways to share the product among the cores: by rows, by columns, by both, or along k."""
    cores = desc.hardware.compute_units
    m, n, k = shape[:3]
    least = cores // math.gcd(cores, desc.batch) if desc.batch < 8 * cores else 1
    cuts = [(1, 1, 1)]
    for parts in (least, 4 * least) if least > 1 else ():
        across = min((p for p in range(1, math.isqrt(parts) + 1) if parts % p == 0), key=lambda p: parts // p)
        cuts += [(parts, 1, 1), (1, parts, 1)]
        if across > 1:
            cuts.append((parts // across, across, 1) if m > n else (across, parts // across, 1))
        part_bytes = desc.batch * (m + 16) * (n + 2 * tile_n + 32) * desc.accumulator_bytes  # With padding.
        if k > max(m, n) and parts * part_bytes <= _scratch_bytes(desc):
            cuts.append((1, 1, parts))
    for parts_m, parts_n, split_k in cuts[len(cuts) > 1 :]:
        if form != "cpu_stream" or parts_m == 1:  # Its point is to read b from memory just once.
            yield _blocking(desc, shape, form, tile_m, tile_n, parts_m, parts_n, split_k)


def _blocking(
    desc: GemmDesc,
    shape: _Shape,
    form: str,
    tile_m: int,
    tile_n: int,
    parts_m: int,
    parts_n: int,
    split_k: int,
) -> Layout:
    """Cache blocks for a product in so many parts, cut further if a part needs too much scratch."""
    m, n, k = shape[:3]
    hardware, real_bytes = desc.hardware, desc.accumulator_bytes
    cached = hardware.l2_bytes // 2 // real_bytes  # The other half is for what passes through.
    step_n = tile_n * (1 + desc.gated)
    step_m = desc.mask_block if tile_m < desc.mask_block <= m // max(parts_m, 4) else tile_m
    depth = _ceil_div(k, split_k)
    width = _piece(n, parts_n, step_n)

    if form == "cpu_stream":
        # Rows that lie a large power of two apart share cache sets, and few of them fit.
        rows_that_fit = hardware.l2_bytes // math.gcd(n * desc.dtype.itemsize, hardware.l2_bytes)
        block_k = 64 if tile_m == 1 else min(128, max(32, rows_that_fit))
    elif form == "cpu_dot":
        block_k = cached // 2 // width
    elif desc.mask_block:  # Dead blocks shorten a pass, and a narrow panel is more often dead altogether.
        block_k = MOST_DEPTH
    else:  # Deeper passes mean fewer trips for the sums, and wider panels fewer for a.
        block_k = min(max(math.isqrt(2 * cached), cached // width), MOST_DEPTH)
    if 2 * depth <= 3 * block_k:
        block_k = depth
    block_k = _even(depth, block_k, desc.mask_block if 16 < desc.mask_block <= block_k else 16)

    room = max(cached, _scratch_bytes(desc) // hardware.compute_units // real_bytes)
    if form == "cpu_stream":
        room = cached
    sums_wait = depth > block_k or shape.transposed
    packed_a = block_k if _packs_a(desc, shape, form) else 0
    # An a that is read in place costs nothing to read again, so then it is the columns that give way.
    narrowest = max(step_n, cached // block_k)
    while True:
        block_m, block_n = _piece(m, parts_m, step_m), _piece(n, parts_n, step_n)
        if block_m * (packed_a + block_n * sums_wait) <= room:
            break
        if sums_wait and block_n >= 2 * narrowest and (block_n > block_m or not packed_a):
            parts_n += _ceil_div(parts_n, 8) if parts_m % hardware.compute_units == 0 else parts_n
        elif block_m > step_m and (form != "cpu_stream" or block_n == step_n):
            parts_m += _ceil_div(parts_m, 8) if parts_n % hardware.compute_units == 0 else parts_m
        elif block_n > step_n:
            parts_n *= 2
        else:
            break
    panel_n = step_n if form == "cpu_stream" else _even(block_n, cached // block_k, step_n)
    return Layout(form, block_m, block_n, block_k, tile_m, tile_n, split_k, panel_n, shape.transposed)


def _step_cycles(rows: float, registers: float) -> float:
    """One k of a tile. It is held up by its multiply-adds, its loads, or the latency of a sum."""
    multiply_adds, loads = rows * registers / ISSUE_WIDTH, (rows + registers) / ISSUE_WIDTH
    return max(multiply_adds, loads, MULTIPLY_ADD_LATENCY) + OVERLAP_LOSS * min(multiply_adds, loads)


def _tile_count(size: int, tile: int, half: int) -> tuple[int, int]:
    """Whole tiles and half tiles that cover `size`."""
    whole, rest = divmod(size, tile)
    return whole + (rest > half), 0 < rest <= half


def _multiply_cycles(desc: GemmDesc, layout: Layout, rows: int, columns: int, depth: int) -> float:
    """The time that one unit's tiles would take if their operands were always in cache."""
    dot = layout.kernel == "cpu_dot"
    per_register = 1 if dot else _lanes(desc)
    height, width = layout.tile_m, layout.tile_n // per_register
    band = min(rows, desc.mask_block or rows)  # A strip stops at the edge of a mask's block.
    tall, short = _tile_count(band, height, 0 if dot else height // 2)
    wide, narrow = _tile_count(columns, layout.tile_n, width // 2 * per_register)
    step = (
        tall * wide * _step_cycles(height, width)
        + short * wide * _step_cycles(height // 2, width)
        + (tall + short) * narrow * _step_cycles(height, width // 2)
    )
    # A dot tile ends by adding up the lanes of each sum.
    call = TILE_CYCLES + height * width * (4 if dot else 1.5)
    calls = (tall + short) * (wide + narrow) * _ceil_div(depth, layout.block_k)
    steps = 1.6 * _ceil_div(depth, _lanes(desc)) if dot else depth  # Its loads straddle cache lines.
    # A tile that is wider than a mask's blocks must be computed if any of them is live.
    straddling = math.sqrt(max(1, layout.tile_n / desc.mask_block)) if desc.mask_block else 1
    return (step * steps + call * calls) * rows / band * straddling


def _small_cycles(desc: GemmDesc, layout: Layout) -> float:
    tiles = _ceil_div(layout.block_m, layout.tile_m) * _ceil_div(desc.n, layout.tile_n)
    tile = desc.k * _step_cycles(layout.tile_m, 1) + SMALL_TILE_CYCLES
    copying = desc.k * desc.n * 2 if desc.b_transposed else 0  # An element at a time.
    units = desc.batch * _ceil_div(desc.m, layout.block_m)
    return (tiles * tile + copying) * _ceil_div(units, desc.hardware.compute_units)


def get_layout_info(desc: GemmDesc, layout: Layout) -> LayoutInfo:
    if layout.kernel == "cpu_small":
        return LayoutInfo(layout, _small_cycles(desc, layout) + SPECIAL_TILE_CYCLES, bound="loads")
    shape, form = _shape(desc, layout.transposed), layout.kernel
    rows, columns = min(layout.block_m, shape.m), min(layout.block_n, shape.n)
    depth = _ceil_div(shape.k, layout.split_k)
    item_bytes = desc.dtype.itemsize

    def packing_cycles(elements: int, turned: bool) -> float:
        per_element = (item_bytes + desc.accumulator_bytes / 2) / MEMORY_BYTES_PER_CYCLE
        return elements * (per_element + turned * TRANSPOSE_CYCLES_PER_VECTOR / _lanes(desc))

    multiplying = _multiply_cycles(desc, layout, rows, columns, depth)
    packing = packing_cycles(rows * depth, shape.a_transposed) if _packs_a(desc, shape, form) else 0.0
    if form == "cpu_stream":
        speed = STRIDED_BYTES_PER_CYCLE if layout.tile_m > 1 else MEMORY_BYTES_PER_CYCLE
        reading = (columns * item_bytes + STREAM_START_BYTES) * depth / speed
        multiplying *= STREAM_FACTOR
    else:
        reading = rows * depth * item_bytes * _ceil_div(columns, layout.panel_n) / MEMORY_BYTES_PER_CYCLE
        if form == "cpu" and desc.b_resident and not layout.transposed:
            packing += packing_cycles(columns * depth, turned=False) / 2
        else:
            packing += packing_cycles(columns * depth, shape.b_transposed != (form == "cpu_dot"))
    if layout.transposed:
        packing += rows * columns * TRANSPOSED_STORE_CYCLES
    if columns < shape.n and shape.m * shape.n * item_bytes >= FRESH_RESULT_BYTES:
        packing += rows * columns * item_bytes / MEMORY_BYTES_PER_CYCLE
    unit = max(multiplying, reading) + OVERLAP_LOSS * min(multiplying, reading) + packing + UNIT_CYCLES

    cores = desc.hardware.compute_units
    blocks = desc.batch * _ceil_div(shape.m, rows) * _ceil_div(shape.n, columns)
    units = blocks * layout.split_k
    waves = _ceil_div(units, cores)
    # Blocks at the edges are smaller, and the cores that draw them get on to the next sooner.
    filled = desc.batch * layout.split_k * shape.m * shape.n / (rows * columns)
    cycles = unit * max(1, waves - (units - filled) / cores) * (1 + UNEVEN_CORES / waves * (cores > 1))
    if layout.split_k > 1:
        cycles += LAUNCH_CYCLES + layout.split_k * rows * columns / 4
    if (form, layout.tile_m) != ("cpu", _tiles(desc)["cpu"][0][0]):
        cycles = cycles * SPECIAL_TILE_FACTOR + SPECIAL_TILE_CYCLES
    _, bound = max((multiplying, "multiply-adds"), (reading, "memory traffic"), (packing, "packing"))
    return LayoutInfo(layout, cycles, waves, (units - 1) % cores / cores + 1 / cores, bound)


def compare(a: LayoutInfo, b: LayoutInfo) -> bool:
    """Fewer modelled cycles; among equals, the smaller unit, which needs less scratch."""
    return (a.cycles, a.layout.block_m * a.layout.block_n) < (b.cycles, b.layout.block_m * b.layout.block_n)


def get_storage_config(desc: GemmDesc, layout: Layout) -> StorageConfig:
    lanes = layout.tile_n if layout.kernel == "cpu_small" else _lanes(desc)
    width = layout.tile_n if layout.kernel == "cpu_dot" else layout.tile_n // lanes
    row_of_b = width if layout.tile_m > 1 else 1  # A single row uses each vector of b just once.
    return StorageConfig(vector_width=lanes, registers=layout.tile_m * width + row_of_b + 1)


def get_pipeline_config(desc: GemmDesc, layout: Layout, storage: StorageConfig) -> PipelineConfig:
    """Packed panels lie in ordinary memory: drivers cap local memory, and it is no faster on a processor."""
    return PipelineConfig(stages=0, local_bytes=0)


def get_launch_config(
    desc: GemmDesc, layout: Layout, storage: StorageConfig, pipeline: PipelineConfig
) -> LaunchConfig:
    return LaunchConfig(threads_m=1, threads_n=1, occupancy=1.0)
