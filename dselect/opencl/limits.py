"""The limits of each known architecture, and of live devices."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from dselect.opencl import identify

if TYPE_CHECKING:
    import pyopencl as cl

KIB = 1024
MIB = 1024 * KIB


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What a device can hold. Get one from `hardware()`, and vary it with `dataclasses.replace`."""

    name: str
    family: str  # The architecture that plans for it.
    compute_units: int
    warp_size: int
    has_float64: bool = True
    has_fast_local_memory: bool = True  # Otherwise it is no better than the cache.

    # The most that one work-group may ask for.
    max_threads: int
    max_threads_per_axis: tuple[int, int, int]
    max_local_bytes: int
    max_registers: int  # Per thread.

    # What one compute unit shares among its resident work-groups.
    warps_per_unit: int
    groups_per_unit: int
    groups_limit_spares_single_warps: bool = False  # AMD counts barriers, which one warp does not need.
    local_bytes_per_unit: int
    registers_per_unit: int
    register_partitions: int = 1  # A warp's registers all lie in one partition.

    # How it hands them out.
    register_granule: int = 1  # Per thread.
    local_granule_bytes: int = 1
    local_reserved_bytes: int = 0  # Per work-group.

    # Processors only. L1 and L2 are per core.
    vector_bits: int = 0
    l1_bytes: int = 0
    l2_bytes: int = 0
    l3_bytes: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.compute_units <= 65536:
            raise ValueError(f"compute units must be at least 1 and at most 65536, not {self.compute_units}")

    def __hash__(self) -> int:  # It is in the key of several look-ups for every product.
        return hash((self.name, self.compute_units))


def _nvidia(capability: int, units: int, *, warps: int, groups: int, shared_kib: int) -> Hardware:
    """From the CUDA programming guide's table of compute capabilities, and cuda_occupancy.h."""
    return Hardware(
        name=f"sm_{capability}",
        family="blackwell" if capability >= 100 else "nvidia",
        compute_units=units,
        warp_size=32,
        max_threads=1024,
        max_threads_per_axis=(1024, 1024, 64),
        max_local_bytes=48 * KIB,  # CUDA lets a kernel ask for more; OpenCL does not.
        max_registers=63 if capability < 32 else 255,
        warps_per_unit=warps,
        groups_per_unit=groups,
        local_bytes_per_unit=shared_kib * KIB,
        registers_per_unit=32768 if capability < 30 else 65536,
        register_partitions=2 if capability in (20, 60) else 4,
        register_granule=2 if capability < 30 else 8,
        local_granule_bytes=256 if 30 <= capability < 80 else 128,
        local_reserved_bytes=KIB if capability >= 80 else 0,
    )


def _amd(name: str, family: str, units: int, *, waves: int, registers: int, granule: int) -> Hardware:
    """From LLVM's AMDGPU back end. `waves` is per SIMD and `registers` per lane, with four SIMDs a unit."""
    paired = family == "rdna"  # OpenCL reports a pair of RDNA compute units as one.
    wave_size = 32 if paired else 64
    return Hardware(
        name=name,
        family=family,
        compute_units=units,
        warp_size=wave_size,
        max_threads=256,  # The driver's default.
        max_threads_per_axis=(1024, 1024, 1024),
        max_local_bytes=64 * KIB,
        max_registers=256 if paired else registers,
        warps_per_unit=4 * waves,
        groups_per_unit=32 if paired else 16,
        groups_limit_spares_single_warps=True,
        local_bytes_per_unit=(128 if paired else 64) * KIB,
        registers_per_unit=4 * registers * wave_size,
        register_partitions=4,
        register_granule=granule,
        local_granule_bytes=512,
    )


def _simple_gpu(
    name: str, family: str, units: int, *, threads: int, warp: int, local_kib: int, registers: int, warps: int
) -> Hardware:
    """A GPU without published allocation rules. `registers` is per thread, at full occupancy."""
    return Hardware(
        name=name,
        family=family,
        compute_units=units,
        warp_size=warp,
        has_float64=family == "generic" and name != "apple",
        has_fast_local_memory=name != "qualcomm",  # Most of CLBlast's winners on Adreno use none.
        max_threads=threads,
        max_threads_per_axis=(threads, threads, 64),
        max_local_bytes=local_kib * KIB,
        max_registers=registers * warps,  # No limit is known, other than the register file.
        warps_per_unit=warps,
        groups_per_unit=warps,
        local_bytes_per_unit=local_kib * KIB,
        registers_per_unit=registers * warp * warps,
    )


def _intel(core: identify.IntelCore) -> Hardware:
    """Each hardware thread has 4 KiB of registers. A group gets at most 64 KiB of the core's local memory."""
    warps = core.engines * core.threads_per_engine
    gpu = _simple_gpu("intel", "generic", 6, threads=256, warp=16, local_kib=64, registers=64, warps=warps)
    return replace(gpu, local_bytes_per_unit=core.local_kib * KIB)


def _cpu(name: str, *, vector_bits: int, registers: int, l1_kib: int, l2_kib: int) -> Hardware:
    """A core runs one work-group at a time, and its local memory is ordinary cached memory."""
    return Hardware(
        name=name,
        family="cpu",
        compute_units=8,
        warp_size=1,
        max_threads=4096,  # PoCL's limit.
        max_threads_per_axis=(4096, 4096, 4096),
        max_local_bytes=256 * KIB,  # Intel's runtime gives this; PoCL gives the size of L2.
        max_registers=registers,  # Vector registers.
        warps_per_unit=1,
        groups_per_unit=1,
        local_bytes_per_unit=256 * KIB,
        registers_per_unit=registers,
        vector_bits=vector_bits,
        l1_bytes=l1_kib * KIB,
        l2_bytes=l2_kib * KIB,
        l3_bytes=32 * MIB,
    )


# Compute units are those of the product named beside each row.
KNOWN = {
    known.name: known
    for known in (
        _cpu("sse", vector_bits=128, registers=16, l1_kib=32, l2_kib=256),
        _cpu("avx2", vector_bits=256, registers=16, l1_kib=32, l2_kib=512),
        _cpu("avx512", vector_bits=512, registers=32, l1_kib=32, l2_kib=1024),
        _cpu("neon", vector_bits=128, registers=32, l1_kib=64, l2_kib=1024),
        _nvidia(20, 16, warps=48, groups=8, shared_kib=48),  # GTX 580
        _nvidia(30, 8, warps=64, groups=16, shared_kib=48),  # GTX 680
        _nvidia(35, 15, warps=64, groups=16, shared_kib=48),  # K40
        _nvidia(50, 5, warps=64, groups=32, shared_kib=64),  # GTX 750 Ti
        _nvidia(52, 24, warps=64, groups=32, shared_kib=96),  # M40
        _nvidia(60, 56, warps=64, groups=32, shared_kib=64),  # P100
        _nvidia(61, 28, warps=64, groups=32, shared_kib=96),  # GTX 1080 Ti
        _nvidia(70, 80, warps=64, groups=32, shared_kib=96),  # V100
        _nvidia(75, 68, warps=32, groups=16, shared_kib=64),  # RTX 2080 Ti
        _nvidia(80, 108, warps=64, groups=32, shared_kib=164),  # A100
        _nvidia(86, 82, warps=48, groups=16, shared_kib=100),  # RTX 3090
        _nvidia(89, 128, warps=48, groups=24, shared_kib=100),  # RTX 4090
        _nvidia(90, 132, warps=64, groups=32, shared_kib=228),  # H100 SXM
        _nvidia(100, 148, warps=64, groups=32, shared_kib=228),  # B200
        _nvidia(120, 170, warps=48, groups=24, shared_kib=100),  # RTX 5090
        _amd("gfx906", "cdna", 60, waves=10, registers=256, granule=4),  # MI50; stands for all of GCN
        _amd("gfx90a", "cdna", 104, waves=8, registers=512, granule=8),  # MI210
        _amd("gfx942", "cdna", 304, waves=8, registers=512, granule=8),  # MI300X
        _amd("gfx1010", "rdna", 20, waves=20, registers=1024, granule=8),  # RX 5700 XT
        _amd("gfx1030", "rdna", 40, waves=16, registers=1024, granule=16),  # RX 6900 XT
        _amd("gfx1100", "rdna", 48, waves=16, registers=1536, granule=24),  # RX 7900 XTX
        # As the nxpu compiler states them; not checked against the vendors. The compute units are guesses.
        _simple_gpu("qualcomm", "mobile", 4, threads=1024, warp=64, local_kib=32, registers=128, warps=32),
        _simple_gpu("samsung", "mobile", 6, threads=512, warp=32, local_kib=64, registers=64, warps=48),
        _simple_gpu("generic", "generic", 8, threads=256, warp=32, local_kib=16, registers=64, warps=32),
        # The M1's threads and local memory; the rest as for "generic".
        _simple_gpu("apple", "generic", 8, threads=256, warp=32, local_kib=32, registers=64, warps=32),
        _intel(identify.XE_LP),  # Iris Xe
    )
}


def hardware(name: "str | cl.Device | Hardware") -> Hardware:
    """The limits of a named architecture, such as "sm_90", "gfx942" or "qualcomm", or of a live device."""
    if isinstance(name, Hardware):
        return name
    if isinstance(name, str):
        try:
            return KNOWN[name.lower().partition(":")[0]]  # AMD writes "gfx906:sramecc+:xnack-".
        except KeyError:
            raise ValueError(f"unknown architecture {name!r}; choose from {', '.join(KNOWN)}") from None
    if not hasattr(name, "max_compute_units"):
        raise TypeError(f"expected an architecture's name or a pyopencl.Device, not {name!r}")
    return _ask_once(name) if isinstance(name, Hashable) else _ask(name)


def _ask(device: "cl.Device") -> Hardware:
    """The nearest known architecture, with all that the device says of itself written over it."""
    name, nearest = identify.architecture(device, KNOWN)
    known = _intel(identify.intel_core(device)) if nearest == "intel" else KNOWN[nearest]
    x, y, z = (*device.max_work_item_sizes, 1, 1)[:3]
    live = replace(
        known,
        name=name,
        compute_units=identify.compute_units(device, nearest, known.family),
        has_float64="cl_khr_fp64" in device.extensions.split(),
        has_fast_local_memory=known.has_fast_local_memory and identify.has_own_local_memory(device),
        max_threads=device.max_work_group_size,
        max_threads_per_axis=(x, y, z),
        max_local_bytes=device.local_mem_size,
        local_bytes_per_unit=max(
            known.local_bytes_per_unit, device.local_mem_size + known.local_reserved_bytes
        ),
    )
    if known.family != "cpu" or not identify.is_host_processor(device):
        return live
    l1_bytes, l2_bytes = identify.host_cache_bytes(1), identify.host_cache_bytes(2)
    return replace(
        live,
        l1_bytes=l1_bytes or known.l1_bytes,
        l2_bytes=l2_bytes or known.l2_bytes,
        l3_bytes=identify.host_cache_bytes(3) or known.l3_bytes,
    )


_ask_once = functools.lru_cache(maxsize=256)(_ask)
