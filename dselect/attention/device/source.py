"""The OpenCL C of an attention program."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from dselect.attention.heuristic import CpuTiles, Tiles
from dselect.attention.problem import Problem
from dselect.fusion import IDENTITY, Fused
from dselect.fusion.views import Array
from dselect.opencl.source import defines, read
from dselect.operations.dtypes import is_bfloat16

OWN_ARRAYS = 5  # q, k, v, out and the mask: the first columns of the table of heads.
_KERNELS = "dselect.attention.kernels"
_CPU_FILES = "cpu_tiles.cl", "cpu_attention.cl"
_GPU_FILES = ("gpu_attention.cl",)


class FusedScore(NamedTuple):
    fused: Fused
    is_transposed: bool  # It is a function of the scores' transpose.


NO_SCORE = FusedScore(IDENTITY, False)


def fuse(problem: Problem, for_cpu_kernel: bool) -> FusedScore:
    """The problem's score function as a kernel runs it, or `NotFusable`."""
    if (score := problem.score) is None:
        return NO_SCORE
    # The CPU kernel's vectors run along the queries. It turns them only for arrays that lie the other way.
    is_transposed = for_cpu_kernel and not any(map(runs_along_keys, score.arrays))
    return FusedScore(score.traced(problem.scores_shape, problem.sum_dtype, is_transposed), is_transposed)


def runs_along_keys(array: Array) -> bool:
    return (
        array.ndim > 1 and min(array.shape[-2:]) > 1 and 0 < abs(array.strides[-1]) <= abs(array.strides[-2])
    )


def source(tiles: Tiles, dtypes: tuple[np.dtype[Any], ...], score: FusedScore) -> str:
    """Ready to compile, for q, k, v and out of these dtypes."""
    form = 0 if score is NO_SCORE else 1 if score.is_transposed else 2
    return _source(tiles, dtypes, score.fused.source, len(score.fused.arrays), form)


@functools.lru_cache(maxsize=256)
def _source(tiles: Tiles, dtypes: tuple[np.dtype[Any], ...], score: str, arrays: int, form: int) -> str:
    q, k, v, out = map(_format, dtypes)
    is_cpu = isinstance(tiles, CpuTiles)
    header = defines(
        **{name.upper(): value for name, value in vars(tiles).items()},
        STORAGE_BITS=max(32, 8 * dtypes[-1].itemsize),
        Q_FORMAT=q,
        K_FORMAT=k,
        V_FORMAT=v,
        OUT_FORMAT=out,
        ARRAYS=OWN_ARRAYS + arrays,
        SCORE=form,
        EPILOGUE_WIDTH=getattr(tiles, "width", 1),
    )
    vectors = read("dselect.opencl", "vectors.cl") if is_cpu else ""
    kernel = [read(_KERNELS, name) for name in (_CPU_FILES if is_cpu else _GPU_FILES)]
    return "\n".join([header, vectors, read(_KERNELS, "problem.cl"), score, *kernel])


def _format(dtype: np.dtype[Any]) -> int:
    """As problem.cl numbers them."""
    return 2 if is_bfloat16(dtype) else 1 if dtype == np.float16 else 0
