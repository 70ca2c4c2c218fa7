"""The cycles that a layout takes on a GPU, from its instruction counts and the rates of one compute unit."""

from dataclasses import dataclass

from dselect.gemm.arch import gpu_cost
from dselect.gemm.arch.gpu_layouts import blocks
from dselect.gemm.config import GemmDesc, Layout, LayoutInfo
from dselect.opencl.integers import ceil_div
from dselect.opencl.occupancy import occupancy

# Round figures, not measurements. They only have to rank layouts.
EXPOSED_SHARE = 0.25  # Of barriers and the less busy pipes' work, what does not hide behind the busiest.
LOOP_INSTRUCTIONS = 8  # Addresses, the counter and the branch, per k-tile.
BARRIER_CYCLES = 30
LATENCY_CYCLES = 400  # Of a load that misses L1.
LAUNCH_CYCLES = 5000  # Of the extra kernel that sums the parts of a split k.


@dataclass(frozen=True)
class Rates:
    """What one compute unit does in one cycle."""

    multiply_adds: int  # In float32.
    float64_slowdown: int
    l1_bytes: int  # Local memory, or the L1 cache.
    l2_bytes: float
    schedulers: int = 4  # A warp uses only its own scheduler's share of the lanes.
    matrix_multiply_adds: int = 0


def estimate(desc: GemmDesc, layout: Layout, rates: Rates) -> LayoutInfo:
    hardware = desc.hardware
    threads = gpu_cost.threads(layout)
    resident = occupancy(
        hardware, threads, gpu_cost.local_bytes(desc, layout), gpu_cost.registers(desc, layout)
    )
    at_once = max(1, resident.groups)
    groups = blocks(desc, layout) * layout.split_k
    slots = at_once * hardware.compute_units
    waves = ceil_div(groups, slots)
    in_last_wave = groups - (waves - 1) * slots

    bound, busy, alone = _step_cycles(desc, layout, rates, threads)
    steps = ceil_div(desc.k, layout.block_k * layout.split_k)
    block_bytes = layout.block_m * layout.block_n * desc.accumulator_bytes
    output_bytes = block_bytes * (1 + desc.accumulate + 2 * (layout.split_k > 1))
    group_busy = steps * busy + output_bytes / rates.l2_bytes
    group_alone = steps * alone + 2 * LATENCY_CYCLES  # Nothing hides the first load or the last store.

    in_last_unit = ceil_div(in_last_wave, hardware.compute_units)
    cycles = (waves - 1) * _wave_cycles(at_once * group_busy, group_alone)
    cycles += _wave_cycles(in_last_unit * group_busy, group_alone)
    if layout.split_k > 1:
        cycles += LAUNCH_CYCLES
    if min(at_once, ceil_div(groups, hardware.compute_units)) * group_busy < group_alone / 2:
        bound = "latency"

    panel_bytes = steps * layout.block_k * (layout.block_m + layout.block_n) * desc.accumulator_bytes
    traffic_bytes = groups * (panel_bytes + output_bytes)
    return LayoutInfo(
        layout,
        cycles,
        waves=waves,
        last_wave_fill=in_last_wave / slots,
        bound=bound,
        occupancy=resident.ratio,
        traffic_bytes=traffic_bytes,
    )


def _wave_cycles(work: float, critical_path: float) -> float:
    """Resident groups fill each other's stalls, so the longer counts, and more if the two are close."""
    return float((work**4 + critical_path**4) ** 0.25)


def _step_cycles(desc: GemmDesc, layout: Layout, rates: Rates, threads: int) -> tuple[str, float, float]:
    """For one group and k-tile: the busiest pipe, the unit's busy cycles, and the critical path."""
    loop = gpu_cost.hot_loop(desc, layout)
    warps = ceil_div(threads, desc.hardware.warp_size)
    lanes = warps * desc.hardware.warp_size
    element_bytes = desc.accumulator_bytes
    tile_bytes = layout.block_k * (layout.block_m + layout.block_n) * element_bytes

    others = loop.global_loads + loop.local_writes + loop.local_reads + LOOP_INSTRUCTIONS
    issue = lanes * others / rates.multiply_adds
    if layout.kernel == "mfma":
        issue += layout.block_m * layout.block_n * layout.block_k / rates.matrix_multiply_adds
        read_bytes = lanes * loop.local_reads * element_bytes
    else:
        slowdown = rates.float64_slowdown if element_bytes == 8 else 1
        issue += lanes * loop.multiply_adds * slowdown / rates.multiply_adds
        read_bytes = lanes * layout.block_k * (layout.tile_m + layout.tile_n) * element_bytes
    l1 = (read_bytes + 2 * tile_bytes) / rates.l1_bytes  # A tile comes in once, and is written once.
    l2 = tile_bytes / rates.l2_bytes

    most, bound = max((issue, "arithmetic"), (l1, "L1 traffic"), (l2, "L2 traffic"))
    barriers = loop.barriers * BARRIER_CYCLES
    busy = most + EXPOSED_SHARE * (issue + l1 + l2 + barriers - most)
    own = issue * max(1, rates.schedulers / warps) + barriers
    is_prefetched = gpu_cost.STAGES[layout.kernel] == 2
    return bound, busy, max(own, LATENCY_CYCLES) if is_prefetched else own + LATENCY_CYCLES
