"""Processors."""

from dselect.gemm.config import GemmDesc, LaunchConfig, Layout, LayoutInfo, PipelineConfig, StorageConfig


def _lanes(desc: GemmDesc) -> int:
    return desc.hardware.vector_bits // 8 // desc.accumulator_bytes


def get_layout_candidates(desc: GemmDesc) -> list[Layout]:
    tile_n = _lanes(desc) * (4 if desc.hardware.max_registers >= 32 else 2)
    panel_n = desc.hardware.l2_bytes // 2 // 512 // desc.accumulator_bytes
    block_m = min(1024, -(-desc.m // desc.hardware.compute_units))
    return [Layout("cpu", block_m, 1024, 512, 6, tile_n, panel_n=panel_n)]


def get_layout_info(desc: GemmDesc, layout: Layout) -> LayoutInfo:
    return LayoutInfo(layout, desc.m * desc.n * desc.k / _lanes(desc) / 2)


def compare(a: LayoutInfo, b: LayoutInfo) -> bool:
    return a.cycles < b.cycles


def get_storage_config(desc: GemmDesc, layout: Layout) -> StorageConfig:
    return StorageConfig(_lanes(desc), (layout.tile_m + 1) * layout.tile_n // _lanes(desc) + 1)


def get_pipeline_config(desc: GemmDesc, layout: Layout, storage: StorageConfig) -> PipelineConfig:
    return PipelineConfig(stages=0, local_bytes=0)


def get_launch_config(
    desc: GemmDesc, layout: Layout, storage: StorageConfig, pipeline: PipelineConfig
) -> LaunchConfig:
    return LaunchConfig(threads_m=1, threads_n=1, occupancy=1.0)
