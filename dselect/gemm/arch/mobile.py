"""Qualcomm Adreno and Samsung Xclipse: of the fast layouts, the one that moves the fewest bytes.

A phone's GPU shares a narrow memory bus with the processor, and slows down as traffic heats it.
"""

from dselect.gemm.arch import gpu_layouts, gpu_model
from dselect.gemm.arch.criteria import Criteria, comparator
from dselect.gemm.config import GemmDesc, Layout, LayoutInfo

NEAR_BEST = 0.10  # What counts as fast: at most this share of cycles beyond the fewest.

# Round figures: the vendors publish none.
RATES = gpu_model.Rates(multiply_adds=128, float64_slowdown=32, l1_bytes=64, l2_bytes=16, schedulers=2)

CRITERIA: Criteria = {
    f"over {NEAR_BEST:.0%} more cycles than the fewest": lambda info: max(info.excess, NEAR_BEST),
    "more memory traffic": lambda info: info.traffic_bytes,
    "more modelled cycles": lambda info: info.cycles,
}
compare = comparator(CRITERIA)


def get_layout_info(desc: GemmDesc, layout: Layout) -> LayoutInfo:
    return gpu_model.estimate(desc, layout, RATES)


get_layout_candidates = gpu_layouts.cautious_candidates
get_storage_config = gpu_layouts.get_storage_config
get_pipeline_config = gpu_layouts.get_pipeline_config
get_launch_config = gpu_layouts.get_launch_config
