"""What a layout of the GPU kernel costs: instructions in its hot loop, registers and local memory.

These are plain functions of a product and a layout, shared by the architectures' models, `dselect plan`
and the kernel's own defines. Operands are packed in the accumulator's type before the kernel runs, so
neither transposes nor float16 change any count.
"""

from math import gcd
from typing import NamedTuple

from dselect.gemm.config import GemmConfig, GemmDesc, Layout
from dselect.opencl.integers import ceil_div
from dselect.opencl.limits import Hardware

STAGES = {"pipelined": 2, "mfma": 2, "single": 1, "direct": 0}  # Copies of the tiles in local memory.
LOAD_BYTES = 16  # The widest load of any GPU.

# v_mfma_f32_32x32x2f32: the 64 lanes of a wave multiply 32 x 2 by 2 x 32.
MFMA_LANES = 64
MFMA_SIZE = 32
MFMA_K = 2
MFMA_CHIPS = ("gfx908", "gfx90a", "gfx940", "gfx941", "gfx942", "gfx950")


class HotLoop(NamedTuple):
    """The instructions that one thread issues for one k-tile."""

    global_loads: int
    local_writes: int
    local_reads: int
    multiply_adds: int  # Matrix instructions, in the "mfma" form.
    barriers: int


def threads(layout: Layout | GemmConfig) -> int:
    return (layout.block_m // layout.tile_m) * (layout.block_n // layout.tile_n)


def most_threads(hardware: Hardware) -> int:
    """The largest group that the device takes. The GPU kernels' groups lie along the first axis."""
    return min(hardware.max_threads, hardware.max_threads_per_axis[0])


def vector_width(desc: GemmDesc, layout: Layout | GemmConfig) -> int:
    """Elements in the widest load. A narrow thread tile reads its operand in narrower ones."""
    wanted = layout.vector_width if isinstance(layout, GemmConfig) else LOAD_BYTES // desc.accumulator_bytes
    return aligned_width(layout, wanted)


def aligned_width(layout: Layout | GemmConfig, wanted: int) -> int:
    """K-tiles lie end to end, and a GPU faults on a vector that does not start at a multiple of its size."""
    return gcd(wanted, layout.block_k * gcd(layout.block_m, layout.block_n))


def local_bytes(desc: GemmDesc, layout: Layout | GemmConfig) -> int:
    elements = layout.block_k * (layout.block_m + layout.block_n)
    return STAGES[layout.kernel] * elements * desc.accumulator_bytes


def mfma_waves(layout: Layout | GemmConfig) -> tuple[int, int] | None:
    """The grid of waves whose tiles are squarest and made of whole matrix instructions, if there is one."""
    waves, spare = divmod(threads(layout), MFMA_LANES)
    grids = [
        (rows, waves // rows)
        for rows in range(1, waves + 1)
        if not (spare or waves % rows)
        and layout.block_m % (rows * MFMA_SIZE) == 0
        and layout.block_n % (waves // rows * MFMA_SIZE) == 0
    ]
    return min(grids, key=lambda grid: layout.block_m // grid[0] + layout.block_n // grid[1], default=None)


def hot_loop(desc: GemmDesc, layout: Layout | GemmConfig) -> HotLoop:
    width = vector_width(desc, layout)
    reads_per_k = layout.tile_m // gcd(width, layout.tile_m) + layout.tile_n // gcd(width, layout.tile_n)
    reads = layout.block_k * reads_per_k
    multiply_adds = layout.block_k * layout.tile_m * layout.tile_n
    if layout.kernel == "direct":
        return HotLoop(reads, 0, 0, multiply_adds, 0)

    at_once = threads(layout) * width
    copies = sum(ceil_div(block * layout.block_k, at_once) for block in (layout.block_m, layout.block_n))
    if layout.kernel == "mfma" and (waves := mfma_waves(layout)):
        down, across = layout.block_m // waves[0] // MFMA_SIZE, layout.block_n // waves[1] // MFMA_SIZE
        steps = layout.block_k // MFMA_K
        reads, multiply_adds = steps * (down + across), steps * down * across
    return HotLoop(copies, copies, reads, multiply_adds, 2 if layout.kernel == "single" else 1)


def registers(desc: GemmDesc, layout: Layout | GemmConfig) -> int:
    """The 32-bit registers that a thread needs: its data, and what each compiler adds to that.

    The additions are fitted to clang 19 and ptxas 13, and `benchmarks/gpu_resources.py` checks them.
    Architectures with no compiler to check against are taken to be like NVIDIA's.
    """
    words = desc.accumulator_bytes // 4
    family, kernel = desc.hardware.family, layout.kernel
    sums = words * layout.tile_m * layout.tile_n
    counts = hot_loop(desc, layout)
    fragments = counts.local_reads if kernel == "mfma" else words * (layout.tile_m + layout.tile_n)
    prefetched = words * counts.local_writes * vector_width(desc, layout)
    data = sums + (2 if STAGES[kernel] == 2 else 1) * fragments + prefetched

    if family not in ("cdna", "rdna"):
        if STAGES[kernel] < 2:  # Without barriers in its way, ptxas reads a step ahead by itself.
            return data + (8 + data // 10 if kernel == "single" else fragments + 16)
        # It reads further ahead for the largest tiles, and for single sums in a tall block.
        is_thin = sums == words and layout.block_m >= 16 * layout.block_n
        return data + 21 + max(0, sums - 64) * 5 // 8 + 16 * is_thin
    if STAGES[kernel] < 2:
        return data + 10
    # Paired local reads reach only so far from their base, and the smallest float32 tiles need few bases.
    addresses = 12 + layout.block_k * (1 if words == 1 and sums <= 2 else 3) // 8
    if kernel == "pipelined" and family == "cdna" and words == 1:
        return data + addresses + sums // 2  # Packed multiply-adds need their operands in aligned pairs.
    return data + addresses + data // (5 if family == "rdna" and words == 2 else 16)
