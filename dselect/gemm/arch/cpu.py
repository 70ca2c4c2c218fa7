"""Processors (SSE, AVX2, AVX-512, NEON): a register tile, cache blocks, and units of work for the cores.

Only the form and the tile are compiled in, so there are few of those; block sizes are free. This file
offers the layouts, and cpu_cost.py ranks them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dselect.gemm.arch import cpu_cost
from dselect.gemm.arch import cpu_forms as forms
from dselect.gemm.arch.cpu_forms import FEW_ROWS, Shape, Tile
from dselect.gemm.config import GemmDesc, LaunchConfig, Layout, LayoutInfo, PipelineConfig, StorageConfig
from dselect.opencl.integers import ceil_div, round_up

SMALL_TILE_ROWS = 8  # Of one vector: enough sums to hide the latency of a multiply-add.
SMALL_BLOCK_ROWS = 256

# Past these sizes the packed form was always the faster, so the others are not considered.
MOST_AXPY_ROWS = 8
MOST_DOT_COLUMNS = 12
MOST_SMALL_SIZE = 48
MOST_NARROW_STREAM_ROWS = 20

AMPLE_PANEL_COLUMNS = 64  # With narrow vectors, multiplying by so many hides the reading of a from L3.
DEEP_PASS = 1024  # Products summed in a row. Rounding error grows with its root, so passes stop about here.
DEEP_MASKED_PASS = 2048  # A second pass costs as much as ever, beside far fewer multiply-adds.
MOST_SCRATCH_BYTES_PER_CORE = 16 * 2**20  # A larger unit would save about 1%, in packing.
MOST_SCRATCH_BYTES = 192 * 2**20

# Units of whole rows. With ample rows, packing b costs a few percent; with scant ones, a fifth or more.
AMPLE_ROWS, SCANT_ROWS = 384, 64
LAUNCH_BYTES = 8 * 2**20  # Of b, that a core reads in the time that a separate pass would take to launch.
WHOLE_ROW_FRACTION = 4  # Beyond their caches, the cores together hold one in so many of a product's rows.

get_layout_info = cpu_cost.get_layout_info


class _Parts(NamedTuple):
    """How many pieces each axis is cut into."""

    m: int = 1
    n: int = 1
    k: int = 1


def get_layout_candidates(desc: GemmDesc) -> list[Layout]:
    shapes = [forms.shape_of(desc, False)]
    # Transposing makes a skinny product's large operand readable in place. Masks and gates rule it out.
    if min(desc.m, desc.n) <= FEW_ROWS and not (desc.gated or desc.mask_block):
        large_is_transposed = desc.a_transposed if desc.m > desc.n else desc.b_transposed
        if large_is_transposed or desc.n > desc.m > MOST_DOT_COLUMNS:
            shapes.append(forms.shape_of(desc, True))
    layouts = (
        _layout(desc, shape, tile, parts)
        for shape in shapes
        for tile in _suitable_tiles(desc, shape)
        for parts in _partitions(desc, shape, tile)
    )
    axpy_layouts = (layout for shape in shapes for layout in _axpy_layouts(desc, shape))
    return [*dict.fromkeys([*layouts, *axpy_layouts]), *_small_layouts(desc)]


def whole_row_layout(desc: GemmDesc, cores: int, has_prologue: bool, reduces: bool) -> Layout | None:
    """Units of whole rows, which a prologue or a reduction needs. None if they would be too short to pay."""
    tile = cpu_cost.best_packed_tile(desc) if desc.b_resident else forms.tiles(desc, "cpu")[0]
    roomy = forms.shape_of(desc, False)._replace(m=AMPLE_ROWS)
    block_k = _block_k(desc, roomy, tile, _Parts())
    panel_n = _even(desc.n, _panel_elements(desc, roomy) // block_k, tile.n)

    row_reals = desc.k * has_prologue + desc.n * (reduces or block_k < desc.k)
    rows = _cached_reals(desc) // 2 // row_reals  # that stay in L2
    reads_b_again = panel_n < desc.n or block_k < desc.k  # in each unit, packing it unless it is resident
    if reads_b_again:
        spare_rows = desc.batch * desc.m // WHOLE_ROW_FRACTION // cores
        most_rows = MOST_SCRATCH_BYTES_PER_CORE // desc.accumulator_bytes // row_reals
        ample_rows = AMPLE_ROWS // 4 if desc.b_resident else AMPLE_ROWS
        rows = max(rows, min(ample_rows, spare_rows, most_rows))
    blocks = ceil_div(desc.m, max(rows, tile.m))
    if desc.batch < 4 * cores:  # as many for each core
        blocks = round_up(blocks, cores // math.gcd(cores, desc.batch))
    block_m = _piece(desc.m, blocks, tile.m)

    read_bytes = desc.n * desc.k * roomy.b_bytes * (ceil_div(blocks, cores) if reads_b_again else 1)
    if block_m < SCANT_ROWS // (1 + desc.b_resident) and read_bytes > LAUNCH_BYTES:
        return None
    if block_m * row_reals * desc.accumulator_bytes > 2 * MOST_SCRATCH_BYTES_PER_CORE:
        return None
    return Layout("cpu", block_m, desc.n, block_k, tile.m, tile.n, 1, panel_n)


def compare(a: LayoutInfo, b: LayoutInfo) -> bool:
    """Fewer modelled cycles; among equals, the smaller unit, which needs less scratch."""
    return (a.cycles, a.layout.block_m * a.layout.block_n) < (b.cycles, b.layout.block_m * b.layout.block_n)


def get_storage_config(desc: GemmDesc, layout: Layout) -> StorageConfig:
    lanes = layout.tile_n if layout.kernel == "cpu_small" else forms.vector_lanes(desc)
    width = layout.tile_n if layout.kernel == "cpu_dot" else layout.tile_n // lanes
    return StorageConfig(vector_width=lanes, registers=(layout.tile_m + 1) * width + 1)


def get_pipeline_config(desc: GemmDesc, layout: Layout, storage: StorageConfig) -> PipelineConfig:
    """Packed panels lie in ordinary memory: drivers cap local memory, and it is no faster on a processor."""
    return PipelineConfig(stages=0, local_bytes=0)


def get_launch_config(
    desc: GemmDesc, layout: Layout, storage: StorageConfig, pipeline: PipelineConfig
) -> LaunchConfig:
    return LaunchConfig(threads_m=1, threads_n=1, occupancy=1.0)


def _axpy_layouts(desc: GemmDesc, shape: Shape) -> Iterator[Layout]:
    lanes = forms.vector_lanes(desc)
    if shape.m > MOST_AXPY_ROWS or shape.n < lanes or shape.b_transposed or desc.mask_block:
        return
    for parts in _partitions(desc, shape, Tile("cpu_axpy", MOST_AXPY_ROWS, lanes)):
        block_n = _even(_piece(shape.n, parts.n, lanes), _cached_reals(desc) // 2 // shape.m, lanes)
        yield Layout(
            "cpu_axpy", shape.m, block_n, shape.k, MOST_AXPY_ROWS, lanes, parts.k, block_n, shape.transposed
        )


def _small_layouts(desc: GemmDesc) -> Iterator[Layout]:
    small = desc.n <= MOST_SMALL_SIZE and min(desc.m, desc.k) <= MOST_SMALL_SIZE and desc.k <= DEEP_PASS
    # It reads `a` an element at a time, which drivers do slowly for halves.
    if small and desc.dtype.itemsize > 2 and not desc.mask_block:
        lanes = min(forms.vector_lanes(desc), max(4, 1 << (desc.n // (1 + desc.gated) - 1).bit_length()))
        yield Layout("cpu_small", min(desc.m, SMALL_BLOCK_ROWS), desc.n, desc.k, SMALL_TILE_ROWS, lanes)


def _suitable_tiles(desc: GemmDesc, shape: Shape) -> Iterator[Tile]:
    packed = forms.tiles(desc, "cpu")
    # A resident b is packed for one width of tile, so that must not change with the number of rows.
    is_fixed = forms.is_prepacked(desc, shape, "cpu") and shape.n >= packed[0].n
    yield from [cpu_cost.best_packed_tile(desc)] if is_fixed else packed
    most_stream_rows = MOST_NARROW_STREAM_ROWS if forms.has_narrow_vectors(desc) else FEW_ROWS
    if shape.m <= most_stream_rows and not shape.b_transposed:
        yield from forms.tiles(desc, "cpu_stream")
    yield from (
        tile for tile in forms.tiles(desc, "cpu_dot") if shape.n <= (MOST_DOT_COLUMNS if tile.n > 1 else 1)
    )


def _partitions(desc: GemmDesc, shape: Shape, tile: Tile) -> Iterator[_Parts]:
    """Ways to give each core one unit, or four: by columns, along k, by rows, or by rows and columns."""
    cores, (m, n, k) = desc.hardware.compute_units, shape[:3]
    tiles = ceil_div(n, tile.n * (1 + desc.gated))
    if forms.is_prepacked(desc, shape, tile.form) and m * k <= _cached_reals(desc) and tiles >= 8 * cores:
        yield _Parts(n=tiles)  # All of a stays in cache, and b is read in the order in which it lies.
        return
    least = cores // math.gcd(cores, desc.batch) if desc.batch < 8 * cores else 1
    if least == 1:
        yield _Parts()
        return
    if desc.mask_block:  # Units of one panel even out the work, and keep their waiting sums in cache.
        panel = max(_cached_reals(desc), _least_panel_elements(desc))
        yield _Parts(n=ceil_div(n * min(k, DEEP_MASKED_PASS), panel))
    padded_sums_bytes = desc.batch * (m + 16) * (n + 2 * tile.n + 32) * desc.accumulator_bytes
    for count in (least, 4 * least):
        yield _Parts(n=count)
        if (k > max(m, n) or tile.form == "cpu_axpy") and count * padded_sums_bytes <= _scratch_bytes(desc):
            yield _Parts(k=count)
        if tile.form in ("cpu", "cpu_dot"):  # The point of the others is to read b from memory just once.
            yield _Parts(m=count)
            fewer = max(factor for factor in range(1, math.isqrt(count) + 1) if count % factor == 0)
            yield _Parts(count // fewer, fewer) if m > n else _Parts(fewer, count // fewer)


def _block_k(desc: GemmDesc, shape: Shape, tile: Tile, parts: _Parts) -> int:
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
    elif shape.m <= FEW_ROWS and not (desc.b_resident or shape.b_transposed):
        wanted = max(2 * shape.m, 64, cached // width)  # Packing dominates, and is quicker with long rows.
    elif desc.b_resident:
        wanted = cached // tile.n if shape.m <= FEW_ROWS else cached // 2 // tile.n
    else:  # Deeper passes mean fewer trips for the sums, and wider panels fewer for a.
        width = min(width, AMPLE_PANEL_COLUMNS) if forms.has_narrow_vectors(desc) else width
        wanted = max(math.isqrt(2 * cached), cached // width)
    deepest = DEEP_MASKED_PASS if desc.mask_block else DEEP_PASS
    if tile.form == "cpu":
        wanted = min(wanted, deepest)
    if depth <= min(1.5 * wanted, deepest):  # After a single pass, no sums have to wait.
        return depth
    return _even(depth, wanted, desc.mask_block if 16 < desc.mask_block <= wanted else 16)


def _layout(desc: GemmDesc, shape: Shape, tile: Tile, parts: _Parts) -> Layout:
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
    packed_a = block_k if forms.packs_a(desc, shape, tile.form) else 0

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


def _cached_reals(desc: GemmDesc) -> int:
    """Half of L2. The other half is for what passes through."""
    return desc.hardware.l2_bytes // 2 // desc.accumulator_bytes


def _panel_elements(desc: GemmDesc, shape: Shape) -> int:
    """Half of L2, or with few rows a quarter, as the next panel is then on its way for most of the time."""
    cached = desc.hardware.l2_bytes // (2 if shape.m > FEW_ROWS else 4) // forms.packed_bytes(desc, shape)
    return max(cached, _least_panel_elements(desc))


def _least_panel_elements(desc: GemmDesc) -> int:
    """A masked panel may overflow L2: a band of rows reads only its live part, and does so many times."""
    if desc.mask_block and forms.has_narrow_vectors(desc):
        return AMPLE_PANEL_COLUMNS * min(desc.k, DEEP_MASKED_PASS)
    return 0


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
