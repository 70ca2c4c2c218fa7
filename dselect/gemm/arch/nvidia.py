"""NVIDIA up to Hopper: the fewest modelled cycles of arithmetic, L1 traffic and L2 traffic."""

import functools

from dselect.gemm.arch import gpu_layouts, gpu_model
from dselect.gemm.config import GemmDesc, Layout, LayoutInfo
from dselect.opencl.limits import Hardware

KERNELS = ("pipelined", "single")
REGISTERS = 255

# DeepGEMM's figures for Hopper, in bytes per cycle.
L1_BYTES_PER_UNIT = 128
L2_BYTES_PER_UNIT = 64
L2_BYTES_IN_ALL = 6153

# Only the data-centre chips since the A100 have so wide an L2. The others have about one 32-byte slice
# for every two units.
WITH_WIDE_L2 = ("sm_80", "sm_90", "sm_100", "sm_103")
NARROW_L2_BYTES_PER_UNIT = 16

# From the CUDA programming guide's table of arithmetic throughput.
WITH_64_LANES = ("sm_60", "sm_70", "sm_72", "sm_75", "sm_80")
WITH_FAST_FLOAT64 = ("sm_35", "sm_37", "sm_60", "sm_70", "sm_80", "sm_90", "sm_100")


@functools.lru_cache(maxsize=64)
def rates(hardware: Hardware) -> gpu_model.Rates:
    l2_bytes = L2_BYTES_PER_UNIT if hardware.name in WITH_WIDE_L2 else NARROW_L2_BYTES_PER_UNIT
    return gpu_model.Rates(
        multiply_adds=64 if hardware.name in WITH_64_LANES else 128,
        float64_slowdown=2 if hardware.name in WITH_FAST_FLOAT64 else 32,
        l1_bytes=L1_BYTES_PER_UNIT,
        l2_bytes=min(l2_bytes, L2_BYTES_IN_ALL / hardware.compute_units),
    )


def get_layout_candidates(desc: GemmDesc) -> list[Layout]:
    return gpu_layouts.candidates(desc, KERNELS, registers=REGISTERS)


def get_layout_info(desc: GemmDesc, layout: Layout) -> LayoutInfo:
    return gpu_model.estimate(desc, layout, rates(desc.hardware))


def compare(a: LayoutInfo, b: LayoutInfo) -> bool:
    return a.cycles < b.cycles


get_storage_config = gpu_layouts.get_storage_config
get_pipeline_config = gpu_layouts.get_pipeline_config
get_launch_config = gpu_layouts.get_launch_config
