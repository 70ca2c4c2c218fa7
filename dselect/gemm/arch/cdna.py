"""AMD CDNA, and GCN before it: the fewest modelled cycles, among layouts that give each SIMD two waves."""

from dselect.gemm.arch import gpu_layouts, gpu_model
from dselect.gemm.arch.criteria import Criteria, comparator
from dselect.gemm.config import GemmDesc, Layout, LayoutInfo

KERNELS = ("pipelined", "single")
REGISTERS = 256  # Plain multiply-adds cannot reach the other half of CDNA's register file.

# Four SIMDs of 16 lanes, and 32 banks of local memory. v_mfma_f32_32x32x2f32 does 2,048 multiply-adds in
# 64 cycles on each SIMD.
RATES = gpu_model.Rates(
    multiply_adds=64, float64_slowdown=2, l1_bytes=128, l2_bytes=32, matrix_multiply_adds=128
)

# A SIMD issues one instruction of a wave at a time, so a lone wave idles it on every local read.
LEAST_OCCUPANCY = 0.2  # Two of 8 or 10 waves.

CRITERIA: Criteria = {
    "room for fewer than two waves a SIMD": lambda info: info.occupancy < LEAST_OCCUPANCY,
    "more modelled cycles": lambda info: info.cycles,
}
compare = comparator(CRITERIA)


def get_layout_candidates(desc: GemmDesc) -> list[Layout]:
    return gpu_layouts.candidates(desc, KERNELS, registers=REGISTERS)


def get_layout_info(desc: GemmDesc, layout: Layout) -> LayoutInfo:
    return gpu_model.estimate(desc, layout, RATES)


get_storage_config = gpu_layouts.get_storage_config
get_pipeline_config = gpu_layouts.get_pipeline_config
get_launch_config = gpu_layouts.get_launch_config
