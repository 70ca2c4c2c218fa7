"""What all GPU architectures share: the layouts that fit a device, and each one's configuration."""

import math
from collections.abc import Iterator, Sequence

from dselect.gemm.arch import gpu_cost
from dselect.gemm.config import GemmDesc, LaunchConfig, Layout, PipelineConfig, StorageConfig
from dselect.opencl.integers import ceil_div
from dselect.opencl.occupancy import occupancy

# At 128 x 128 a block does 64 multiply-adds per element loaded, which hides L2 on every device modelled.
LARGEST_BLOCK = 128
SMALLEST_HALF = 16  # Only a side that covers the whole product is shorter.
SMALLEST_MASKED_BLOCK = 32  # Smaller blocks lose more speed than following a finer mask wins.
GROUP_THREADS = (256, 128, 64)
LEAST_OUTPUTS = 16  # Per thread, where the block allows.
PREFETCH_BYTES = 64  # What a thread may hold in registers on its way from global to local memory.
DEEPEST_STEP, USUAL_STEP, SHALLOWEST_STEP = 32, 8, 4  # Depths of a k-tile.
LEAST_STEPS_PER_SPLIT = 4  # Fewer would not fill the pipeline.
MOST_SPLITS = 256
ALWAYS_SPLIT_K = 1024  # From this depth, a second kernel costs less than leaving half the device idle.
CAUTIOUS_REGISTERS = 128  # Where Intel's and Apple's compilers begin to spill.
GROUPS_TO_FILL_A_UNIT = 2  # One computes while the other waits at a barrier.


def candidates(
    desc: GemmDesc, kernels: Sequence[str], *, registers: int, least_block: int = 1
) -> list[Layout]:
    """The layouts that can launch with at most `registers` a thread, largest first.

    `kernels` lists the forms, most ambitious first. A later one is offered only where it could help.
    """
    hardware = desc.hardware
    if desc.dtype.itemsize == 8 and not hardware.has_float64:
        raise ValueError(f"{hardware.name} has no float64 support")
    registers = min(registers, hardware.max_registers)

    layouts = []
    for block_m, block_n, tile_m, tile_n in _tilings(desc, least_block):
        threads = (block_m // tile_m) * (block_n // tile_n)
        budget = min(registers, hardware.registers_per_unit // threads)
        if tile_m * tile_n * desc.accumulator_bytes // 4 >= budget:
            continue
        for kernel in kernels:
            if block_k := _depth(desc, kernel, block_m + block_n, threads):
                layout = Layout(kernel, block_m, block_n, block_k, tile_m, tile_n)
                if gpu_cost.registers(desc, layout) <= budget:
                    layouts += _with_split(desc, layout)
                    if not _is_cramped(desc, layout, threads):
                        break
    if not layouts and "direct" not in kernels:  # The one form that needs no local memory.
        return candidates(desc, ["direct"], registers=registers)
    return layouts or [_last_resort(desc)]


def cautious_candidates(desc: GemmDesc) -> list[Layout]:
    """For a GPU whose compiler cannot be checked: few registers, and local memory only where it is fast."""
    kernels = ("pipelined", "single") if desc.hardware.has_fast_local_memory else ("direct",)
    return candidates(desc, kernels, registers=CAUTIOUS_REGISTERS)


def blocks(desc: GemmDesc, layout: Layout) -> int:
    return desc.batch * ceil_div(desc.m, layout.block_m) * ceil_div(desc.n, layout.block_n)


def get_storage_config(desc: GemmDesc, layout: Layout) -> StorageConfig:
    return StorageConfig(gpu_cost.vector_width(desc, layout), gpu_cost.registers(desc, layout))


def get_pipeline_config(desc: GemmDesc, layout: Layout, storage: StorageConfig) -> PipelineConfig:
    return PipelineConfig(gpu_cost.STAGES[layout.kernel], gpu_cost.local_bytes(desc, layout))


def get_launch_config(
    desc: GemmDesc, layout: Layout, storage: StorageConfig, pipeline: PipelineConfig
) -> LaunchConfig:
    threads_m, threads_n = layout.block_m // layout.tile_m, layout.block_n // layout.tile_n
    resident = occupancy(desc.hardware, threads_m * threads_n, pipeline.local_bytes, storage.registers)
    return LaunchConfig(threads_m, threads_n, resident.ratio)


def _tilings(desc: GemmDesc, least_block: int) -> Iterator[tuple[int, int, int, int]]:
    """Each block, with the squarest thread tile for each size of work-group."""
    for block_m, block_n in _blocks(desc, least_block):
        for threads in _threads_for_block(desc, block_m, block_n):
            # The longer side runs down: threads along a row make wide, contiguous stores.
            outputs = max(1, block_m * block_n // threads)
            tile_n = min(block_n, max(outputs // block_m, 1 << (outputs.bit_length() - 1) // 2))
            yield block_m, block_n, outputs // tile_n, tile_n


def _blocks(desc: GemmDesc, least_block: int) -> Iterator[tuple[int, int]]:
    """The block that just covers the product, and smaller ones. Each has work for every lane of a warp."""
    rows, columns = (_covering_side(desc, max(size, least_block)) for size in (desc.m, desc.n))
    lanes = desc.hardware.warp_size
    while rows * columns < lanes:  # Padding the shorter side adds the least to the operands.
        rows, columns = (2 * rows, columns) if rows < columns else (rows, 2 * columns)
    # Blocks under a quarter of the largest are slow, and only worth having if units would otherwise idle.
    can_fill = desc.batch * desc.m * desc.n >= (LARGEST_BLOCK // 4) ** 2 * desc.hardware.compute_units
    halvings = 2 if can_fill else 3
    is_skinny = min(desc.m, desc.n) <= LARGEST_BLOCK  # Otherwise a squarer block of the same area loads less.
    for block_m in _halves(rows, halvings):
        for block_n in _halves(columns, halvings):
            is_squarish = max(block_m, block_n) <= 2 * min(block_m, block_n)
            if block_m * block_n >= lanes and (is_skinny or is_squarish):
                yield block_m, block_n


def _covering_side(desc: GemmDesc, size: int) -> int:
    side = min(LARGEST_BLOCK, _power_of_two_above(size))
    if desc.mask_block:  # A block is skipped only if all the mask's blocks that it touches are dead.
        side = min(side, max(SMALLEST_MASKED_BLOCK, _power_of_two_below(desc.mask_block)))
    return side


def _halves(side: int, halvings: int) -> list[int]:
    return [side, *(side >> times for times in range(1, halvings + 1) if side >> times >= SMALLEST_HALF)]


def _threads_for_block(desc: GemmDesc, block_m: int, block_n: int) -> list[int]:
    """Enough threads to fetch a deep k-tile, but not so many that each has only a few outputs."""
    legal = _power_of_two_below(gpu_cost.most_threads(desc.hardware))
    fewest = USUAL_STEP * (block_m + block_n) * desc.accumulator_bytes / PREFETCH_BYTES
    most = block_m * block_n // min(block_m, block_n, LEAST_OUTPUTS)
    sizes = [size for size in GROUP_THREADS if fewest <= size <= legal] or [min(legal, GROUP_THREADS[0])]
    return [size for size in sizes if size <= most] or sizes[-1:]


def _depth(desc: GemmDesc, kernel: str, edge: int, threads: int) -> int:
    """The deepest k-tile whose prefetch is modest and which leaves room for other groups; 0 if none fits."""
    hardware = desc.hardware
    bytes_per_k = edge * desc.accumulator_bytes
    depth = max(SHALLOWEST_STEP, min(DEEPEST_STEP, PREFETCH_BYTES * threads // bytes_per_k))
    if stages := gpu_cost.STAGES[kernel]:
        room = min(hardware.max_local_bytes, hardware.local_bytes_per_unit // GROUPS_TO_FILL_A_UNIT)
        depth = min(depth, room // (stages * bytes_per_k))
    if depth < SHALLOWEST_STEP:
        return 0
    return min(_power_of_two_below(depth), max(SHALLOWEST_STEP, _power_of_two_above(desc.k)))


def _last_resort(desc: GemmDesc) -> Layout:
    """For a device with very few threads or registers."""
    side = math.isqrt(min(GROUP_THREADS[-1], gpu_cost.most_threads(desc.hardware)))
    return Layout("direct", 2 * side, 2 * side, SHALLOWEST_STEP, tile_m=2, tile_n=2)


def _is_cramped(desc: GemmDesc, layout: Layout, threads: int) -> bool:
    """Whether k is too short for a pipeline, or its local memory would hold occupancy under a third."""
    hardware = desc.hardware
    groups = hardware.warps_per_unit * hardware.warp_size / (3 * threads)
    return (
        desc.k <= 2 * layout.block_k
        or groups * gpu_cost.local_bytes(desc, layout) > hardware.local_bytes_per_unit
    )


def _with_split(desc: GemmDesc, layout: Layout) -> list[Layout]:
    """The layout, or where its blocks are too few to fill the device, the same with k shared out, or both."""
    units, count = desc.hardware.compute_units, blocks(desc, layout)
    most = min(MOST_SPLITS, desc.k // (LEAST_STEPS_PER_SPLIT * layout.block_k))
    split_k = min(most, GROUPS_TO_FILL_A_UNIT * units // count)
    if split_k < 2:
        return [layout]
    split = Layout(**{**vars(layout), "split_k": split_k})
    return [split] if desc.k >= ALWAYS_SPLIT_K and 2 * count <= units else [layout, split]


def _power_of_two_below(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()
