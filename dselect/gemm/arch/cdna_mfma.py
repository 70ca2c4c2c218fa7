"""AMD CDNA with its matrix instructions. Opt-in: this form is compile-checked, and has never run on one."""

from dselect.gemm.arch import cdna, gpu_cost, gpu_layouts
from dselect.gemm.config import GemmDesc, Layout


def get_layout_candidates(desc: GemmDesc) -> list[Layout]:
    if desc.hardware.name not in gpu_cost.MFMA_CHIPS:
        raise ValueError(f"{desc.hardware.name} has no MFMA instructions; try gfx90a or gfx942")
    if desc.dtype.itemsize == 8:
        raise ValueError("the MFMA form multiplies float16 and float32, not float64")
    layouts = gpu_layouts.candidates(desc, ["mfma"], registers=cdna.REGISTERS, least_block=gpu_cost.MFMA_SIZE)
    return [layout for layout in layouts if layout.kernel == "mfma" and gpu_cost.mfma_waves(layout)]


CRITERIA = cdna.CRITERIA
compare = cdna.compare
get_layout_info = cdna.get_layout_info
get_storage_config = gpu_layouts.get_storage_config
get_pipeline_config = gpu_layouts.get_pipeline_config
get_launch_config = gpu_layouts.get_launch_config
