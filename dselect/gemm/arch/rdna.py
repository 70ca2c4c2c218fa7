"""AMD RDNA: the fewest modelled cycles, among layouts that give each SIMD four waves."""

from dselect.gemm.arch import cdna, gpu_layouts, gpu_model
from dselect.gemm.arch.criteria import Criteria, comparator
from dselect.gemm.config import GemmDesc, Layout, LayoutInfo

# A pair of compute units: four SIMDs of 32 lanes, and 64 banks of local memory.
RATES = gpu_model.Rates(multiply_adds=128, float64_slowdown=16, l1_bytes=256, l2_bytes=48)

# A wave issues in one cycle where CDNA's takes four, so it takes more of them to cover the same latency.
LEAST_OCCUPANCY = 0.2  # Four of 16 or 20 waves.

CRITERIA: Criteria = {
    "room for fewer than four waves a SIMD": lambda info: info.occupancy < LEAST_OCCUPANCY,
    "more modelled cycles": lambda info: info.cycles,
}
compare = comparator(CRITERIA)


def get_layout_info(desc: GemmDesc, layout: Layout) -> LayoutInfo:
    return gpu_model.estimate(desc, layout, RATES)


get_layout_candidates = cdna.get_layout_candidates  # The same forms, and 256 registers here too.
get_storage_config = gpu_layouts.get_storage_config
get_pipeline_config = gpu_layouts.get_pipeline_config
get_launch_config = gpu_layouts.get_launch_config
