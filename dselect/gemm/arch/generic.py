"""Intel, Apple and unknown GPUs: modest layouts, by modelled cycles weighted towards high occupancy."""

from dselect.gemm.arch import gpu_layouts, gpu_model
from dselect.gemm.arch.criteria import Criteria, comparator
from dselect.gemm.config import GemmDesc, Layout, LayoutInfo

# Round figures for a middling GPU.
RATES = gpu_model.Rates(multiply_adds=128, float64_slowdown=16, l1_bytes=64, l2_bytes=32)

# With latencies unknown, spare warps are insurance: an empty unit is charged this much more than a full one.
LOW_OCCUPANCY_CHARGE = 0.2

CRITERIA: Criteria = {
    "more modelled cycles, weighted by occupancy": lambda info: (
        info.cycles * (1 + LOW_OCCUPANCY_CHARGE * (1 - info.occupancy))
    )
}
compare = comparator(CRITERIA)


def get_layout_info(desc: GemmDesc, layout: Layout) -> LayoutInfo:
    return gpu_model.estimate(desc, layout, RATES)


get_layout_candidates = gpu_layouts.cautious_candidates
get_storage_config = gpu_layouts.get_storage_config
get_pipeline_config = gpu_layouts.get_pipeline_config
get_launch_config = gpu_layouts.get_launch_config
