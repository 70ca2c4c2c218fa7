"""Processors (SSE, AVX2, AVX-512, NEON): a register tile, cache blocks, and units of work for the cores.

kernels/cpu_gemm.cl explains the forms and the blocks. Only the form and the tile are compiled in, so there
are few of those; block sizes are free. The costs were fitted on AMD Zen 5, and are scaled for other
processors by their vector width, register count and cache size.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dselect.gemm.config import GemmDesc, LaunchConfig, Layout, LayoutInfo, PipelineConfig, StorageConfig
from dselect.opencl.integers import ceil_div

# (rows, vectors), by the number of vector registers. Sums, one row of b and one element of a must fit.
# The first packed tile is the general one. In the dot form the second number counts columns.
TILES: dict[int, dict[str, tuple[tuple[int, int], ...]]] = {
    32: {"cpu": ((6, 4), (8, 3), (8, 2)), "cpu_stream": ((8, 3),), "cpu_dot": ((4, 4), (8, 1))},
    16: {"cpu": ((6, 2), (4, 3)), "cpu_stream": ((6, 2),), "cpu_dot": ((2, 4), (8, 1))},
}
SMALL_TILE_ROWS = 8  # Of one vector: enough sums to hide the latency of a multiply-add.
SMALL_BLOCK_ROWS = 256
AXPY_ROWS = 8

# Past these sizes the packed form was always the faster, so the others are not considered.
MOST_STREAM_ROWS = 192
MOST_DOT_COLUMNS = 12
MOST_SMALL_SIZE = 48

DEEP_PASS = 1024  # Products summed in a row. Rounding error grows with its root, so passes stop about here.
DEEP_MASKED_PASS = 2048
MOST_SCRATCH_BYTES_PER_CORE = 16 * 2**20  # A larger unit would save about 1%, in packing.
MOST_SCRATCH_BYTES = 192 * 2**20
# The C library maps a result this large afresh. Cores that share its rows then each zero the same huge pages.
FRESH_RESULT_BYTES = 32 * 2**20

# Units of whole rows. With ample rows, packing b costs a few percent; with scant ones, a fifth or more.
AMPLE_ROWS, SCANT_ROWS = 384, 64
WHOLE_ROW_FRACTION = 4  # Together, the cores hold at most one part in so many of a product beyond the cache.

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

# What the kernel costs.
TILE_CYCLES = 80  # To start a tile, besides loading and storing its sums.
SMALL_TILE_CYCLES = 50
UNIT_CYCLES = 300
GATED_ROW_CYCLES = 100  # To get an activation under way, on each row of a panel.
TRANSPOSE_CYCLES_PER_VECTOR = 4
TRANSPOSED_STORE_CYCLES = 1.5  # For each element.
LAUNCH_CYCLES = 60_000  # Of a second kernel.
ROW_START_BYTES = 1024  # Where only a part of each row of b is read, it costs as if it were this much longer.
AXPY_CYCLES = 0.75  # For each vector of b and row of a.
PREPACKED_READING_FACTOR = 0.75  # One run of addresses is the quickest to read.
STREAM_READING_FACTOR = 2  # Its rows are too many for the processor's own prefetcher.
STREAM_FACTOR, DOT_FACTOR = 1.08, 1.6  # Vectors that are read in place straddle cache lines.
# A tile other than the general one is another build, which takes a second. It must be clearly better.
SPECIAL_TILE_FACTOR, SPECIAL_TILE_CYCLES = 1.02, 10_000


class _Tile(NamedTuple):
    form: str
    m: int
    n: int


class _Parts(NamedTuple):
    """How many pieces each axis is cut into."""

    m: int = 1
    n: int = 1
    k: int = 1


class _Shape(NamedTuple):
    """The product as the kernel sees it, which may be transposed."""

    m: int
    n: int
    k: int
    a_transposed: bool
    b_transposed: bool
    transposed: bool
    a_bytes: int  # Of an element.
    b_bytes: int


def _shape(desc: GemmDesc, transposed: bool) -> _Shape:
    a_bytes, b_bytes = (2 if narrow else desc.dtype.itemsize for narrow in (desc.a_bfloat16, desc.b_bfloat16))
    if not transposed:
        return _Shape(desc.m, desc.n, desc.k, desc.a_transposed, desc.b_transposed, False, a_bytes, b_bytes)
    a_transposed = desc.n > 1 and not desc.b_transposed  # One column of b is as good as a row.
    return _Shape(desc.n, desc.m, desc.k, a_transposed, not desc.a_transposed, True, b_bytes, a_bytes)


def _lanes(desc: GemmDesc) -> int:
    return min(16, max(2, desc.hardware.vector_bits // 8 // desc.accumulator_bytes))


def _tiles(desc: GemmDesc) -> dict[str, tuple[tuple[int, int], ...]]:
    return TILES[32 if desc.hardware.max_registers >= 32 else 16]


def _multiplies_pairs(desc: GemmDesc, form: str) -> bool:
    """Whether to plan for `vdpbf16ps`. Where it turns out to be missing, that plan is still a fair one."""
    return form == "cpu" and desc.a_bfloat16 and desc.b_bfloat16 and desc.hardware.vector_bits == 512


def _packs_a(desc: GemmDesc, shape: _Shape, form: str) -> bool:
    widens = shape.a_bytes == 2 and form != "cpu_dot" and not _multiplies_pairs(desc, form)
    return form != "cpu_axpy" and (shape.a_transposed or widens)


def _is_prepacked(desc: GemmDesc, shape: _Shape, form: str) -> bool:
    return form == "cpu" and desc.b_resident and not shape.transposed


def _packed_bytes(desc: GemmDesc, shape: _Shape) -> int:
    """Of an element of b in the packed form, which widens float16 and keeps bfloat16."""
    return min(shape.b_bytes, desc.accumulator_bytes) if desc.dtype.itemsize > 2 else desc.accumulator_bytes


def shares_panels(form: str, is_one_pass: bool, packs_a: bool, transposed: bool) -> bool:
    """Whether a block can be cut into short units at no cost: one after another, they use one panel of b."""
    return form in ("cpu", "cpu_dot") and is_one_pass and not packs_a and not transposed


def _scratch_bytes(desc: GemmDesc) -> int:
    """The most that all cores together should keep in waiting sums and packed copies of a."""
    operand_bytes = desc.batch * (desc.m + desc.n) * desc.k * desc.dtype.itemsize
    cores = desc.hardware.compute_units
    return min(operand_bytes // 2, MOST_SCRATCH_BYTES, cores * MOST_SCRATCH_BYTES_PER_CORE)


def _piece(size: int, pieces: int, multiple: int) -> int:
    """The length that cuts `size` into about `pieces` equal ones."""
    return ceil_div(ceil_div(size, pieces), multiple) * multiple


def _even(size: int, longest: int, multiple: int) -> int:
    """About `longest`, but leaving no short piece at the end of `size`."""
    return _piece(size, ceil_div(size, max(longest // multiple, 1) * multiple), multiple)


def get_layout_candidates(desc: GemmDesc) -> list[Layout]:
    shapes = [_shape(desc, False)]
    # Transposing makes a skinny product's large operand readable in place. Masks and gates rule it out.
    if min(desc.m, desc.n) <= MOST_STREAM_ROWS and not (desc.gated or desc.mask_block):
        large_is_transposed = desc.a_transposed if desc.m > desc.n else desc.b_transposed
        if large_is_transposed or desc.n > desc.m > MOST_DOT_COLUMNS:
            shapes.append(_shape(desc, True))
    layouts = (
        _layout(desc, shape, tile, parts)
        for shape in shapes
        for tile in _suitable_tiles(desc, shape)
        for parts in _partitions(desc, shape, tile)
    )
    axpy_layouts = (layout for shape in shapes for layout in _axpy_layouts(desc, shape))
    return [*dict.fromkeys([*layouts, *axpy_layouts]), *_small_layouts(desc)]


def _axpy_layouts(desc: GemmDesc, shape: _Shape) -> Iterator[Layout]:
    lanes = _lanes(desc)
    if shape.m > AXPY_ROWS or shape.n < lanes or shape.b_transposed or desc.mask_block:
        return
    for parts in _partitions(desc, shape, _Tile("cpu_axpy", AXPY_ROWS, lanes)):
        block_n = _even(_piece(shape.n, parts.n, lanes), _cached_reals(desc) // 2 // shape.m, lanes)
        yield Layout(
            "cpu_axpy", shape.m, block_n, shape.k, AXPY_ROWS, lanes, parts.k, block_n, shape.transposed
        )


def _small_layouts(desc: GemmDesc) -> Iterator[Layout]:
    small = desc.n <= MOST_SMALL_SIZE and min(desc.m, desc.k) <= MOST_SMALL_SIZE and desc.k <= DEEP_PASS
    # It reads `a` an element at a time, which drivers do slowly for halves.
    if small and desc.dtype.itemsize > 2 and not desc.mask_block:
        lanes = min(_lanes(desc), max(4, 1 << (desc.n // (1 + desc.gated) - 1).bit_length()))
        yield Layout("cpu_small", min(desc.m, SMALL_BLOCK_ROWS), desc.n, desc.k, SMALL_TILE_ROWS, lanes)


def _suitable_tiles(desc: GemmDesc, shape: _Shape) -> Iterator[_Tile]:
    tiles, lanes = _tiles(desc), _lanes(desc)
    packed = _packed_tiles(desc)
    # A resident b is packed for one width of tile, so that must not change with the number of rows.
    if desc.b_resident and shape.n >= packed[0].n and not shape.transposed:
        packed = [_best_packed_tile(desc)]
    yield from packed
    for rows, vectors in tiles["cpu_stream"]:
        if shape.m <= MOST_STREAM_ROWS and not shape.b_transposed:
            yield _Tile("cpu_stream", rows, vectors * lanes)
    for rows, columns in tiles["cpu_dot"]:
        if shape.n <= (MOST_DOT_COLUMNS if columns > 1 else 1):
            yield _Tile("cpu_dot", rows, columns)


def _partitions(desc: GemmDesc, shape: _Shape, tile: _Tile) -> Iterator[_Parts]:
    """Ways to give each core one unit, or four: by columns, along k, by rows, or by rows and columns."""
    cores, (m, n, k) = desc.hardware.compute_units, shape[:3]
    tiles = ceil_div(n, tile.n * (1 + desc.gated))
    if _is_prepacked(desc, shape, tile.form) and m * k <= _cached_reals(desc) and tiles >= 8 * cores:
        yield _Parts(n=tiles)  # All of a stays in cache, and b is read in the order in which it lies.
        return
    least = cores // math.gcd(cores, desc.batch) if desc.batch < 8 * cores else 1
    if least == 1:
        yield _Parts()
        return
    if desc.mask_block:  # Units of one panel even out the work, and keep their waiting sums in cache.
        yield _Parts(n=ceil_div(n * min(k, DEEP_MASKED_PASS), _cached_reals(desc)))
    padded_sums_bytes = desc.batch * (m + 16) * (n + 2 * tile.n + 32) * desc.accumulator_bytes
    for count in (least, 4 * least):
        yield _Parts(n=count)
        if (k > max(m, n) or tile.form == "cpu_axpy") and count * padded_sums_bytes <= _scratch_bytes(desc):
            yield _Parts(k=count)
        if tile.form in ("cpu", "cpu_dot"):  # The point of the others is to read b from memory just once.
            yield _Parts(m=count)
            fewer = max(factor for factor in range(1, math.isqrt(count) + 1) if count % factor == 0)
            yield _Parts(count // fewer, fewer) if m > n else _Parts(fewer, count // fewer)


def _cached_reals(desc: GemmDesc) -> int:
    """Half of L2. The other half is for what passes through."""
    return desc.hardware.l2_bytes // 2 // desc.accumulator_bytes


def _panel_elements(desc: GemmDesc, shape: _Shape) -> int:
    """Half of L2, or with few rows a quarter, as the next panel is then on its way for most of the time."""
    return desc.hardware.l2_bytes // (2 if shape.m > MOST_STREAM_ROWS else 4) // _packed_bytes(desc, shape)


def _block_k(desc: GemmDesc, shape: _Shape, tile: _Tile, parts: _Parts) -> int:
    cached = _panel_elements(desc, shape)
    width, depth = _piece(shape.n, parts.n, tile.n), ceil_div(shape.k, parts.k)
    if tile.form == "cpu_stream":
        # Rows that lie a large power of two apart share cache sets, and few of them fit.
        l2_bytes = desc.hardware.l2_bytes
        rows_that_fit = l2_bytes // math.gcd(shape.n * shape.b_bytes, l2_bytes)
        wanted = min(128, max(32, rows_that_fit))
    elif tile.form == "cpu_dot":
        wanted = _cached_reals(desc) // 2 // width
    elif desc.mask_block:  # Dead blocks shorten a pass, and a narrow panel is more often dead altogether.
        wanted = cached // (tile.n if desc.mask_block >= 64 else 4 * tile.n)  # Short runs of a need reuse.
    elif shape.m <= MOST_STREAM_ROWS and not (desc.b_resident or shape.b_transposed):
        wanted = max(2 * shape.m, 64, cached // width)  # Packing dominates, and is quicker with long rows.
    elif desc.b_resident:
        wanted = cached // tile.n if shape.m <= MOST_STREAM_ROWS else cached // 2 // tile.n
    else:  # Deeper passes mean fewer trips for the sums, and wider panels fewer for a.
        wanted = max(math.isqrt(2 * cached), cached // width)
    deepest = DEEP_MASKED_PASS if desc.mask_block else DEEP_PASS
    if tile.form == "cpu":
        wanted = min(wanted, deepest)
    if depth <= min(1.5 * wanted, deepest):  # After a single pass, no sums have to wait.
        return depth
    return _even(depth, wanted, desc.mask_block if 16 < desc.mask_block <= wanted else 16)


def _layout(desc: GemmDesc, shape: _Shape, tile: _Tile, parts: _Parts) -> Layout:
    """Blocks for a product in so many parts, cut further while a part needs too much scratch."""
    cores, streaming = desc.hardware.compute_units, tile.form == "cpu_stream"
    block_k, cached = _block_k(desc, shape, tile, parts), _panel_elements(desc, shape)
    step_m = desc.mask_block if tile.m < desc.mask_block <= shape.m // max(parts.m, 4) else tile.m
    step_n = tile.n * (1 + desc.gated)
    # Cut where a mask's blocks end, a panel is more often dead altogether.
    widest = 0 if streaming else min(cached // block_k, shape.n // parts.n)
    if 0 < desc.mask_block <= widest and desc.mask_block % tile.n == 0:
        step_n = desc.mask_block * (1 + desc.gated)

    room = max(
        _cached_reals(desc), 0 if streaming else _scratch_bytes(desc) // cores // desc.accumulator_bytes
    )
    sums_wait = ceil_div(shape.k, parts.k) > block_k or shape.transposed
    packed_a = block_k if _packs_a(desc, shape, tile.form) else 0

    def more(count: int, other_count: int) -> int:
        """A few more parts along one axis, which still go evenly among the cores."""
        return count + _piece(count, 8, cores // math.gcd(cores, other_count))

    parts_m, parts_n, _ = parts
    while True:
        block_m, block_n = _piece(shape.m, parts_m, step_m), _piece(shape.n, parts_n, step_n)
        if block_m * (packed_a + block_n * sums_wait) <= room or (block_m, block_n) == (step_m, step_n):
            break
        # Narrow units pack a again and again, unless it is read in place. Short ones always repack b.
        can_narrow = sums_wait and block_n >= 2 * max(step_n, cached // block_k)
        must_narrow = block_m == step_m or (streaming and block_n > step_n)
        if must_narrow or (can_narrow and (block_n > block_m or not packed_a)):
            parts_n = more(parts_n, parts_m)
        else:
            parts_m = more(parts_m, parts_n)
    panel_n = step_n if streaming else _even(block_n, cached // block_k, step_n)
    return Layout(tile.form, block_m, block_n, block_k, tile.m, tile.n, parts.k, panel_n, shape.transposed)


def whole_row_layout(desc: GemmDesc, cores: int, has_prologue: bool, reduces: bool) -> Layout | None:
    """Units of whole rows, which a prologue or a reduction needs. None if they would be too short to pay."""
    tile = _best_packed_tile(desc) if desc.b_resident else _packed_tiles(desc)[0]
    roomy = _shape(desc, False)._replace(m=AMPLE_ROWS)
    block_k = _block_k(desc, roomy, tile, _Parts())
    panel_n = _even(desc.n, _panel_elements(desc, roomy) // block_k, tile.n)

    row_reals = desc.k * has_prologue + desc.n * (reduces or block_k < desc.k)
    rows = _cached_reals(desc) // 2 // row_reals
    is_b_small = desc.n * desc.k <= 4 * _cached_reals(desc)
    if panel_n < desc.n or block_k < desc.k:  # Each unit reads b again, and packs it unless it is resident.
        spare_rows = desc.batch * desc.m // WHOLE_ROW_FRACTION // cores
        most_rows = MOST_SCRATCH_BYTES_PER_CORE // desc.accumulator_bytes // row_reals
        rows = max(rows, min(AMPLE_ROWS // (1 + 3 * desc.b_resident), spare_rows, most_rows))
    blocks = ceil_div(desc.m, max(rows, tile.m))
    if desc.batch < cores * 4:
        blocks = _piece(blocks, 1, cores // math.gcd(cores, desc.batch))
    block_m = _piece(desc.m, blocks, tile.m)
    if block_m < min(SCANT_ROWS // (1 + desc.b_resident), desc.m + 1) and not is_b_small:
        return None
    if block_m * row_reals * desc.accumulator_bytes > 2 * MOST_SCRATCH_BYTES_PER_CORE:
        return None
    return Layout("cpu", block_m, desc.n, block_k, tile.m, tile.n, 1, panel_n)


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
    steps = DOT_FACTOR * ceil_div(depth, _lanes(desc)) if dot else depth
    steps /= 1 + _multiplies_pairs(desc, layout.kernel)
    live = 1.0
    if block := desc.mask_block:  # A tile is computed if any of the blocks that it touches is live.
        live = LIVE_SHARE * math.sqrt(1 + (layout.tile_n - math.gcd(layout.tile_n, block)) / block)
    return (step * steps + call * calls) * rows / band * live


def _packed_tiles(desc: GemmDesc) -> list[_Tile]:
    return [_Tile("cpu", rows, vectors * _lanes(desc)) for rows, vectors in _tiles(desc)["cpu"]]


def _best_packed_tile(desc: GemmDesc) -> _Tile:
    """The best for these columns, whatever the number of rows."""

    def cycles(tile: _Tile) -> float:
        layout = Layout(tile.form, 1, 1, DEEP_PASS, tile.m, tile.n)
        return _multiply_cycles(desc, layout, AMPLE_ROWS, desc.n, desc.k) * _tile_factor(desc, layout)

    return min(_packed_tiles(desc), key=cycles)


def _tile_factor(desc: GemmDesc, layout: Layout) -> float:
    is_general = (layout.kernel, layout.tile_m) == ("cpu", _tiles(desc)["cpu"][0][0])
    return 1 if is_general else SPECIAL_TILE_FACTOR


def _small_cycles(desc: GemmDesc, layout: Layout) -> float:
    tiles = ceil_div(layout.block_m, layout.tile_m) * ceil_div(desc.n, layout.tile_n)
    tile = desc.k * _step_cycles(layout.tile_m, 1) + SMALL_TILE_CYCLES
    copying = desc.k * desc.n * 2 if desc.b_transposed else 0  # An element at a time.
    units = desc.batch * ceil_div(desc.m, layout.block_m)
    return (tiles * tile + copying) * ceil_div(units, desc.hardware.compute_units)


def get_layout_info(desc: GemmDesc, layout: Layout) -> LayoutInfo:
    if layout.kernel == "cpu_small":
        return LayoutInfo(layout, _small_cycles(desc, layout) + SPECIAL_TILE_CYCLES, bound="loads")
    shape, form = _shape(desc, layout.transposed), layout.kernel
    rows, columns = min(layout.block_m, shape.m), min(layout.block_n, shape.n)
    depth = ceil_div(shape.k, layout.split_k)
    item_bytes, cores = desc.dtype.itemsize, desc.hardware.compute_units
    crowding = max(1, cores / FULL_SPEED_CORES)
    packs_a = _packs_a(desc, shape, form)

    def packing_cycles(elements: int, element_bytes: int, turned: bool) -> float:
        per_element = (element_bytes + desc.accumulator_bytes / 2) / PACKING_BYTES_PER_CYCLE * crowding
        return elements * (per_element + turned * TRANSPOSE_CYCLES_PER_VECTOR / _lanes(desc))

    packing = packing_cycles(rows * depth, shape.a_bytes, shape.a_transposed) if packs_a else 0.0
    b_width = columns if form != "cpu" else min(columns, layout.panel_n)
    read_bytes = columns * depth * (shape.b_bytes + (b_width < shape.n) * ROW_START_BYTES / b_width)
    if form == "cpu_axpy":
        multiplying = depth * ceil_div(columns, layout.tile_n) * (rows + 1) * AXPY_CYCLES + depth * rows
    else:
        multiplying = _multiply_cycles(desc, layout, rows, columns, depth)
    if form == "cpu_stream":
        multiplying *= STREAM_FACTOR
        read_bytes *= STREAM_READING_FACTOR
    elif form != "cpu_axpy":
        a_bytes = rows * depth * shape.a_bytes * ceil_div(columns, layout.panel_n)
        if _is_prepacked(desc, shape, form):
            read_bytes = columns * depth * _packed_bytes(desc, shape) * PREPACKED_READING_FACTOR
        elif form == "cpu" and not shape.b_transposed:  # It is prefetched, and packed from the cache.
            packing += packing_cycles(columns * depth, shape.b_bytes, turned=False) / 2
        else:
            turned = shape.b_transposed != (form == "cpu_dot")
            packing, read_bytes = packing + packing_cycles(columns * depth, shape.b_bytes, turned), 0
        read_bytes += a_bytes * (LIVE_SHARE if desc.mask_block else 1)
    operand_bytes = desc.batch * shape.k * (shape.m * shape.a_bytes + shape.n * shape.b_bytes)
    reading = read_bytes / (
        L3_BYTES_PER_CYCLE if operand_bytes < desc.hardware.l3_bytes else MEMORY_BYTES_PER_CYCLE
    )
    if desc.gated:
        multiplying += rows * ceil_div(columns, layout.panel_n) * GATED_ROW_CYCLES
    if layout.transposed:
        packing += rows * columns * TRANSPOSED_STORE_CYCLES
    if columns < shape.n and shape.m * shape.n * item_bytes >= FRESH_RESULT_BYTES:
        packing += rows * columns * item_bytes / MEMORY_BYTES_PER_CYCLE
    reading *= crowding
    unit = max(multiplying, reading) + OVERLAP_LOSS * min(multiplying, reading) + packing + UNIT_CYCLES

    blocks = desc.batch * ceil_div(shape.m, rows) * ceil_div(shape.n, columns)
    units = blocks * layout.split_k
    waves = ceil_div(units, cores)
    # Blocks at the edges are smaller, and the cores that draw them get on to the next sooner.
    filled = desc.batch * layout.split_k * shape.m * shape.n / (rows * columns)
    cycles = unit * max(1, waves - (units - filled) / cores)
    is_cut_short = shares_panels(form, shape.k <= layout.block_k, packs_a, layout.transposed)
    if is_cut_short and rows > MOST_STREAM_ROWS and units >= cores:  # The cores end together.
        cycles = unit * filled / cores + packing / ceil_div(columns, layout.panel_n)
    elif cores > 1:
        cycles *= 1 + (UNEVEN_MASKS if desc.mask_block else UNEVEN_CORES) / waves
    if layout.split_k > 1:
        cycles += LAUNCH_CYCLES + layout.split_k * rows * columns / 4
    if (factor := _tile_factor(desc, layout)) > 1:
        cycles = cycles * factor + SPECIAL_TILE_CYCLES
    _, bound = max((multiplying, "multiply-adds"), (reading, "memory traffic"), (packing, "packing"))
    return LayoutInfo(layout, cycles, waves, ((units - 1) % cores + 1) / cores, bound)


def compare(a: LayoutInfo, b: LayoutInfo) -> bool:
    """Fewer modelled cycles; among equals, the smaller unit, which needs less scratch."""
    return (a.cycles, a.layout.block_m * a.layout.block_n) < (b.cycles, b.layout.block_m * b.layout.block_n)


def get_storage_config(desc: GemmDesc, layout: Layout) -> StorageConfig:
    lanes = layout.tile_n if layout.kernel == "cpu_small" else _lanes(desc)
    width = layout.tile_n if layout.kernel == "cpu_dot" else layout.tile_n // lanes
    return StorageConfig(vector_width=lanes, registers=(layout.tile_m + 1) * width + 1)


def get_pipeline_config(desc: GemmDesc, layout: Layout, storage: StorageConfig) -> PipelineConfig:
    """Packed panels lie in ordinary memory: drivers cap local memory, and it is no faster on a processor."""
    return PipelineConfig(stages=0, local_bytes=0)


def get_launch_config(
    desc: GemmDesc, layout: Layout, storage: StorageConfig, pipeline: PipelineConfig
) -> LaunchConfig:
    return LaunchConfig(threads_m=1, threads_n=1, occupancy=1.0)
