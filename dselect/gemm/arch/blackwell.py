"""NVIDIA Blackwell: waves first, then tiles, in DeepGEMM's order less its clusters, which OpenCL lacks."""

from dselect.gemm.arch import gpu_layouts, nvidia
from dselect.gemm.arch.criteria import Criteria, comparator

# DeepGEMM's tensor cores are equally efficient on any tile. Plain multiply-adds are not, so waves decide
# only among layouts that the model of the earlier generations finds nearly as good as its best.
NEAR_BEST = 0.10

CRITERIA: Criteria = {
    f"over {NEAR_BEST:.0%} more cycles than the fewest": lambda info: max(info.excess, NEAR_BEST),
    "more than a single wave": lambda info: info.waves > 1,
    "more waves": lambda info: info.waves,
    "an emptier last wave": lambda info: -info.last_wave_fill,
    "a larger block_m + block_n": lambda info: info.layout.block_m + info.layout.block_n,
    "a larger block": lambda info: info.layout.block_m * info.layout.block_n,
    "more modelled cycles": lambda info: info.cycles,
}
compare = comparator(CRITERIA)

get_layout_candidates = nvidia.get_layout_candidates
get_layout_info = nvidia.get_layout_info
get_storage_config = gpu_layouts.get_storage_config
get_pipeline_config = gpu_layouts.get_pipeline_config
get_launch_config = gpu_layouts.get_launch_config
