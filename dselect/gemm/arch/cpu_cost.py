"""Models the cycles that a layout of the CPU kernel takes.

The costs were fitted on AMD's Zen 3 to Zen 5, and are scaled for other processors by their vector width,
register count and cache sizes.
"""

import math

from dselect.gemm.arch import cpu_forms as forms
from dselect.gemm.arch.cpu_forms import Shape, Tile
from dselect.gemm.config import GemmDesc, Layout, LayoutInfo
from dselect.opencl.integers import ceil_div

# What a core does. Two multiply-adds and two loads a cycle is true of most since 2013.
ISSUE_WIDTH = 2
MULTIPLY_ADD_LATENCY = 4
L3_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE = 10, 5
PACKING_BYTES_PER_CYCLE = 8
FULL_SPEED_CORES = 16  # More than about this many share the bandwidth. By reasoning: not measured.
OVERLAP_LOSS = 0.2  # When two things go on at once, the share of the shorter that still shows.
UNEVEN_CORES = 0.025  # The share of time lost waiting for the slowest core, when each has just one unit.
UNEVEN_MASKS = 0.2  # The same where a mask leaves some units far more to do than others.
LIVE_SHARE = 0.3  # Of a mask, which changes from call to call. A denser one is seldom worth passing.
# The C library maps a result this large afresh. Cores that share its rows then each zero the same huge pages.
FRESH_RESULT_BYTES = 32 * 2**20

# What the kernel costs.
TILE_CYCLES = 80  # To start a tile, besides loading and storing its sums.
SMALL_TILE_CYCLES = 50
AXPY_CYCLES = 0.75  # For each vector of b and row of a.
UNIT_CYCLES = 300
GATED_ROW_CYCLES = 100  # To get an activation under way, on each row of a panel.
TRANSPOSE_CYCLES_PER_VECTOR = 4
TRANSPOSED_STORE_CYCLES = 1.5  # For each element.
LAUNCH_CYCLES = 60_000  # Of a second kernel.
STREAM_FACTOR, DOT_FACTOR = 1.08, 1.6  # Vectors that are read in place straddle cache lines.
# A tile other than the general one is another build, which takes seconds. It must be clearly better.
SPECIAL_TILE_FACTOR, SPECIAL_TILE_CYCLES = 1.02, 10_000

# What it costs to read b, which depends on how well the core's own prefetcher can follow.
ROW_START_BYTES = 1024  # Where only a part of each row is read, it costs as if it were this much longer.
PREPACKED_READING_FACTOR = 0.75  # One run of addresses.
LONE_ROW_READING_FACTOR = 1.25  # The same under one row of narrow vectors, which keeps few reads in flight.
ONE_LINE_READING_FACTOR = 1.5  # Where a tile prefetches just one cache line of each row.
STREAM_READING_FACTOR, DEEP_STREAM_READING_FACTOR = 2, 1.5  # Dozens of rows side by side.


def get_layout_info(desc: GemmDesc, layout: Layout) -> LayoutInfo:
    if layout.kernel == "cpu_small":
        return LayoutInfo(layout, _small_cycles(desc, layout) + SPECIAL_TILE_CYCLES, bound="loads")
    shape, cores = forms.shape_of(desc, layout.transposed), desc.hardware.compute_units
    rows, columns = min(layout.block_m, shape.m), min(layout.block_n, shape.n)
    unit = shape._replace(m=rows, n=columns, k=ceil_div(shape.k, layout.split_k))

    crowding = max(1, cores / FULL_SPEED_CORES)
    operand_bytes = desc.batch * shape.k * (shape.m * shape.a_bytes + shape.n * shape.b_bytes)
    bandwidth = L3_BYTES_PER_CYCLE if operand_bytes < desc.hardware.l3_bytes else MEMORY_BYTES_PER_CYCLE
    multiplying = _multiplying_cycles(desc, layout, unit)
    reading = _read_bytes(desc, layout, unit, shape.n) / bandwidth * crowding
    packing = _packing_cycles(desc, layout, unit, crowding)
    if columns < shape.n and _sharing_rows_is_slow(desc, rows):
        packing += rows * columns * desc.dtype.itemsize / MEMORY_BYTES_PER_CYCLE
    unit_cycles = max(multiplying, reading) + OVERLAP_LOSS * min(multiplying, reading) + packing + UNIT_CYCLES

    units = desc.batch * ceil_div(shape.m, rows) * ceil_div(shape.n, columns) * layout.split_k
    waves = ceil_div(units, cores)
    # Blocks at the edges are smaller, and the cores that draw them get on to the next sooner.
    filled = desc.batch * layout.split_k * shape.m * shape.n / (rows * columns)
    cycles = unit_cycles * max(1, waves - (units - filled) / cores)
    packs_a = forms.packs_a(desc, shape, layout.kernel)
    is_cut_short = forms.shares_panels(layout.kernel, shape.k <= layout.block_k, packs_a, layout.transposed)
    if is_cut_short and rows > forms.FEW_ROWS and units >= cores:  # The cores end together, on one panel.
        cycles = unit_cycles * filled / cores + packing / ceil_div(columns, layout.panel_n)
    elif cores > 1:
        cycles *= 1 + (UNEVEN_MASKS if desc.mask_block else UNEVEN_CORES) / waves
    if layout.split_k > 1:
        cycles += LAUNCH_CYCLES + layout.split_k * rows * columns / 4
    if (layout.kernel, layout.tile_m) != forms.tiles(desc, "cpu")[0][:2]:
        cycles = cycles * SPECIAL_TILE_FACTOR + SPECIAL_TILE_CYCLES
    _, bound = max((multiplying, "multiply-adds"), (reading, "memory traffic"), (packing, "packing"))
    return LayoutInfo(layout, cycles, waves, ((units - 1) % cores + 1) / cores, bound)


def best_packed_tile(desc: GemmDesc) -> Tile:
    """The best for these columns, whatever the number of rows."""
    general, *_ = tiles = forms.tiles(desc, "cpu")

    def cycles(tile: Tile) -> float:
        layout = Layout(tile.form, 1, 1, desc.k, tile.m, tile.n)
        factor = 1 if tile == general else SPECIAL_TILE_FACTOR
        return _tile_cycles(desc, layout, 2 * forms.FEW_ROWS, desc.n, desc.k) * factor

    return min(tiles, key=cycles)


def _sharing_rows_is_slow(desc: GemmDesc, rows: int) -> bool:
    """Whether cores lose by writing to the same rows of the result. On Zen 3 they did at any size."""
    if forms.has_narrow_vectors(desc) and desc.hardware.compute_units > 1 and rows > forms.FEW_ROWS:
        return True
    return desc.m * desc.n * desc.dtype.itemsize >= FRESH_RESULT_BYTES


def _multiplying_cycles(desc: GemmDesc, layout: Layout, unit: Shape) -> float:
    """The time that one unit would take if its operands were always in cache."""
    if layout.kernel == "cpu_axpy":
        cycles = unit.k * (ceil_div(unit.n, layout.tile_n) * (unit.m + 1) * AXPY_CYCLES + unit.m)
    else:
        cycles = _tile_cycles(desc, layout, unit.m, unit.n, unit.k)
        cycles *= STREAM_FACTOR if layout.kernel == "cpu_stream" else 1
    return cycles + desc.gated * unit.m * ceil_div(unit.n, layout.panel_n) * GATED_ROW_CYCLES


def _read_bytes(desc: GemmDesc, layout: Layout, unit: Shape, all_columns: int) -> float:
    """What one unit reads while it multiplies, weighted by how slowly that comes."""
    width = min(unit.n, layout.panel_n) if layout.kernel == "cpu" else unit.n
    b_bytes = unit.n * unit.k * (unit.b_bytes + (width < all_columns) * ROW_START_BYTES / width)
    if layout.kernel == "cpu_axpy":
        return b_bytes
    if layout.kernel == "cpu_stream":
        is_deep = forms.has_narrow_vectors(desc) and layout.block_k > 64  # so its rows share few cache sets
        return b_bytes * (DEEP_STREAM_READING_FACTOR if is_deep else STREAM_READING_FACTOR)
    if forms.is_prepacked(desc, unit, layout.kernel):
        is_narrow = forms.has_narrow_vectors(desc)
        factor = LONE_ROW_READING_FACTOR if is_narrow and unit.m == 1 else PREPACKED_READING_FACTOR
        b_bytes = unit.n * unit.k * forms.packed_bytes(desc, unit) * factor
        if is_narrow and desc.m * desc.k * unit.a_bytes <= desc.hardware.l2_bytes // 2:  # a stays in L2.
            return b_bytes
    elif not _prefetches_b(layout, unit):
        b_bytes = 0  # Its packing waits for it.
    elif layout.tile_n * unit.b_bytes <= forms.LINE_BYTES and unit.m <= forms.FEW_ROWS:
        b_bytes *= ONE_LINE_READING_FACTOR
    a_bytes = unit.m * unit.k * unit.a_bytes * ceil_div(unit.n, layout.panel_n)
    return b_bytes + a_bytes * (LIVE_SHARE if desc.mask_block else 1)


def _packing_cycles(desc: GemmDesc, layout: Layout, unit: Shape, crowding: float) -> float:
    def per_element(stored_bytes: int, is_turned: bool) -> float:
        copying = (stored_bytes + desc.accumulator_bytes / 2) / PACKING_BYTES_PER_CYCLE * crowding
        return copying + is_turned * TRANSPOSE_CYCLES_PER_VECTOR / forms.vector_lanes(desc)

    form, cycles = layout.kernel, layout.transposed * unit.m * unit.n * TRANSPOSED_STORE_CYCLES
    if forms.packs_a(desc, unit, form):
        cycles += unit.m * unit.k * per_element(unit.a_bytes, unit.a_transposed)
    if form in ("cpu", "cpu_dot") and not forms.is_prepacked(desc, unit, form):
        element = per_element(unit.b_bytes, unit.b_transposed != (form == "cpu_dot"))
        cycles += unit.n * unit.k * element / (1 + _prefetches_b(layout, unit))
    return cycles


def _prefetches_b(layout: Layout, unit: Shape) -> bool:
    return layout.kernel == "cpu" and not unit.b_transposed


def _step_cycles(rows: float, registers: float) -> float:
    """One k of a tile. It is held up by its multiply-adds, its loads, or the latency of a sum."""
    multiply_adds, loads = rows * registers / ISSUE_WIDTH, (rows + registers) / ISSUE_WIDTH
    return max(multiply_adds, loads, MULTIPLY_ADD_LATENCY) + OVERLAP_LOSS * min(multiply_adds, loads)


def _tile_count(size: int, tile: int, smaller: int) -> tuple[int, int]:
    """Whole tiles and smaller ones that cover `size`."""
    whole, rest = divmod(size, tile)
    return whole + (rest > smaller), 0 < rest <= smaller


def _tile_cycles(desc: GemmDesc, layout: Layout, rows: int, columns: int, depth: int) -> float:
    dot = layout.kernel == "cpu_dot"
    per_register = 1 if dot else forms.vector_lanes(desc)
    height, width = layout.tile_m, layout.tile_n // per_register
    band = min(rows, desc.mask_block or rows)  # A strip stops at the edge of a mask's block.
    tall, short = _tile_count(band, height, 0 if dot else 2 * height // 3)
    wide, narrow = _tile_count(columns, layout.tile_n, width // 2 * per_register)
    step = (
        tall * wide * _step_cycles(height, width)
        + short * wide * _step_cycles(2 * height // 3, width)
        + (tall + short) * narrow * _step_cycles(height, width // 2)
    )
    # A dot tile ends by adding up the lanes of each sum.
    call = TILE_CYCLES + height * width * (4 if dot else 1.5)
    calls = (tall + short) * (wide + narrow) * ceil_div(depth, layout.block_k)
    steps = DOT_FACTOR * ceil_div(depth, forms.vector_lanes(desc)) if dot else depth
    steps /= 1 + forms.multiplies_pairs(desc, layout.kernel)
    live = 1.0
    if block := desc.mask_block:  # A tile is computed if any of the blocks that it touches is live.
        live = LIVE_SHARE * math.sqrt(1 + (layout.tile_n - math.gcd(layout.tile_n, block)) / block)
    return (step * steps + call * calls) * rows / band * live


def _small_cycles(desc: GemmDesc, layout: Layout) -> float:
    tiles = ceil_div(layout.block_m, layout.tile_m) * ceil_div(desc.n, layout.tile_n)
    tile = desc.k * _step_cycles(layout.tile_m, 1) + SMALL_TILE_CYCLES
    copying = desc.k * desc.n * 2 if desc.b_transposed else 0  # An element at a time.
    units = desc.batch * ceil_div(desc.m, layout.block_m)
    return (tiles * tile + copying) * ceil_div(units, desc.hardware.compute_units)
