"""Matrix products on whichever device is fastest: fused, block-sparse, in half precision, or split.

Importing this package starts no driver. Every module in it is private.
"""

from dselect.data import resident
from dselect.gemm.config import (
    ArchSpec,
    GemmConfig,
    GemmDesc,
    LaunchConfig,
    Layout,
    LayoutInfo,
    PipelineConfig,
    StorageConfig,
)
from dselect.gemm.dispatch import matmul
from dselect.gemm.heuristic import get_best_config
from dselect.gemm.task import gemm
from dselect.opencl.limits import hardware
from dselect.opencl.occupancy import calculate_occupancy, optimize_workgroup_size

__all__ = [
    "ArchSpec",
    "GemmConfig",
    "GemmDesc",
    "LaunchConfig",
    "Layout",
    "LayoutInfo",
    "PipelineConfig",
    "StorageConfig",
    "calculate_occupancy",
    "gemm",
    "get_best_config",
    "hardware",
    "matmul",
    "optimize_workgroup_size",
    "resident",
]
