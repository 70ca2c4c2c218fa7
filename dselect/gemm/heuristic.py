"""The orchestrator: every architecture's configuration is chosen by these steps, and nowhere else."""

import functools
from collections.abc import Hashable, Iterator
from dataclasses import replace

from dselect.gemm.arch import arch_for
from dselect.gemm.config import ArchSpec, GemmConfig, GemmDesc, Layout, LayoutInfo


def get_best_config(desc: GemmDesc, arch: ArchSpec | None = None) -> GemmConfig:
    """The configuration that `arch` expects to be fastest, found with no trial runs.

    `arch` defaults to the one for `desc.hardware`. Pass the result to `gemm` or `matmul` as `config=`.
    """
    if arch is None or isinstance(arch, Hashable):
        return _best_config(desc, arch)
    return next(ranked_configs(desc, arch))


@functools.lru_cache(maxsize=4096)
def _best_config(desc: GemmDesc, arch: ArchSpec | None) -> GemmConfig:
    return next(ranked_configs(desc, arch))


def ranked_configs(desc: GemmDesc, arch: ArchSpec | None = None) -> Iterator[GemmConfig]:
    """Every candidate, best first, to fall back on or to measure. Each is worked out when asked for."""
    if not isinstance(desc, GemmDesc):
        raise TypeError(f"desc must be a GemmDesc(m, n, k, dtype, hardware), not {desc!r}")
    if isinstance(arch, str):
        raise TypeError(f"arch must be an ArchSpec, not a name: pass GemmDesc(..., hardware={arch!r})")
    arch = arch or arch_for(desc.hardware)
    return (configure(desc, arch, info.layout) for info in ranked_layouts(desc, arch))


def ranked_layouts(desc: GemmDesc, arch: ArchSpec) -> Iterator[LayoutInfo]:
    infos = [arch.get_layout_info(desc, layout) for layout in arch.get_layout_candidates(desc)]
    if not infos:
        raise ValueError(f"no layout of a {desc.m} x {desc.n} x {desc.k} product fits {desc.hardware.name}")
    if (fewest := min(info.cycles for info in infos)) > 0:
        infos = [replace(info, excess=info.cycles / fewest - 1) for info in infos]
    while infos:  # Usually only the first is wanted, so this beats a sort.
        best = functools.reduce(lambda best, info: info if arch.compare(info, best) else best, infos)
        yield best
        infos = [info for info in infos if info is not best]


def configure(desc: GemmDesc, arch: ArchSpec, layout: Layout) -> GemmConfig:
    storage = arch.get_storage_config(desc, layout)
    pipeline = arch.get_pipeline_config(desc, layout, storage)
    launch = arch.get_launch_config(desc, layout, storage, pipeline)
    return GemmConfig(**vars(layout), **vars(storage), **vars(pipeline), **vars(launch))
