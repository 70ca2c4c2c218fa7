"""How many work-groups a compute unit holds at once, and the group size that makes the most of it."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from dselect.opencl import limits
from dselect.opencl.integers import ceil_div, round_up, whole_number
from dselect.opencl.limits import Hardware

if TYPE_CHECKING:
    import pyopencl as cl

Limiter = Literal["threads", "groups", "registers", "local memory"]

# Among sizes of equal occupancy: enough warps to share local memory well, and barriers that stall few.
_USUAL_THREADS = 256


@dataclass(frozen=True)
class Occupancy:
    groups: int  # Resident on one compute unit; 0 if the kernel cannot launch.
    ratio: float  # Resident warps over the most that the unit holds.
    limiter: Limiter  # What runs out first.


def calculate_occupancy(
    hardware: "Hardware | str | cl.Device", threads: int, local_bytes: int, registers: int
) -> Occupancy:
    """The occupancy of work-groups of `threads` that use `local_bytes` each and `registers` per thread."""
    return occupancy(
        limits.hardware(hardware),
        whole_number("threads", threads),
        whole_number("local_bytes", local_bytes, 0),
        whole_number("registers", registers, 0),
    )


def occupancy(hardware: Hardware, threads: int, local_bytes: int, registers: int) -> Occupancy:
    """`calculate_occupancy` for arguments that are known to be sound."""
    # A processor runs a group's threads one after another, as a loop.
    warps = 1 if hardware.family == "cpu" else ceil_div(threads, hardware.warp_size)
    groups = hardware.warps_per_unit // warps if threads <= hardware.max_threads else 0
    limiter: Limiter = "threads"
    if hardware.groups_per_unit < groups and (warps > 1 or not hardware.groups_limit_spares_single_warps):
        groups, limiter = hardware.groups_per_unit, "groups"
    if (allowed := _warps_with_registers(hardware, max(1, registers)) // warps) < groups:
        groups, limiter = allowed, "registers"
    if (allowed := _groups_with_local_memory(hardware, local_bytes)) < groups:
        groups, limiter = allowed, "local memory"
    return Occupancy(groups, groups * warps / hardware.warps_per_unit, limiter)


def optimize_workgroup_size(
    hardware: "Hardware | str | cl.Device", local_bytes: int, registers: int, *, dimensions: int = 1
) -> tuple[int, int, int]:
    """A legal work-group of whole warps with the highest occupancy.

    With `dimensions=2` it is as near to square as can be, and no taller than wide. A 1-D group grows a second
    axis only where the limit on its first would cost occupancy.
    """
    hardware = limits.hardware(hardware)
    dimensions = whole_number("dimensions", dimensions, 1, 2)
    max_x, max_y, _ = hardware.max_threads_per_axis
    warp = min(hardware.warp_size, hardware.max_threads)

    ratios = {
        threads: calculate_occupancy(hardware, threads, local_bytes, registers).ratio
        for threads in range(warp, hardware.max_threads + 1, warp)
    }
    highest = max(ratios.values())
    if not highest:
        limiter = calculate_occupancy(hardware, warp, local_bytes, registers).limiter
        raise ValueError(
            f"no work-group with {local_bytes} bytes of local memory and {registers} registers a thread can "
            f"launch on {hardware.name}: it runs out of {limiter} (the limits are "
            f"{hardware.max_local_bytes} bytes and {hardware.max_registers} registers)"
        )

    for threads in sorted(ratios, key=lambda size: (-ratios[size], abs(math.log2(size / _USUAL_THREADS)))):
        shapes = [(threads // y, y, 1) for y in range(1, min(threads, max_y) + 1) if threads % y == 0]
        if legal := [(x, y, z) for x, y, z in shapes if x <= max_x]:
            return legal[0] if dimensions == 1 else min(legal, key=lambda shape: shape[0] + shape[1])
    raise ValueError(f"not one warp of {hardware.name} fits its axis limits, {max_x} x {max_y}")


def _warps_with_registers(hardware: Hardware, registers: int) -> int:
    if registers > hardware.max_registers:
        return 0
    per_warp = round_up(registers, hardware.register_granule) * hardware.warp_size
    per_partition = hardware.registers_per_unit // hardware.register_partitions
    return per_partition // per_warp * hardware.register_partitions


def _groups_with_local_memory(hardware: Hardware, local_bytes: int) -> int:
    if local_bytes > hardware.max_local_bytes:
        return 0
    per_group = round_up(local_bytes + hardware.local_reserved_bytes, hardware.local_granule_bytes)
    return hardware.local_bytes_per_unit // max(1, per_group)
