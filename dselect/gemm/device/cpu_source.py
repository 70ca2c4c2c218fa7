"""Joins the CPU kernel's OpenCL C for one form, tile, set of dtypes and epilogue."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from dselect.gemm import kernels
from dselect.gemm.config import GemmConfig
from dselect.opencl import programs
from dselect.opencl.session import Session
from dselect.opencl.source import defines, read
from dselect.opencl.workspace import workspace

_COMMON_FILES = ("types", "plan", "store")
_TILED_FILES = ("pack", "operands", "prefetch", "tile", "blocks", "gemm")
_FORM_FILES = {
    "cpu": _TILED_FILES,
    "cpu_stream": _TILED_FILES,
    "cpu_dot": _TILED_FILES,
    "cpu_axpy": ("axpy", "gemm"),
    "cpu_small": ("small",),
}
FORMS = tuple(_FORM_FILES)


class Types(NamedTuple):
    """The element types of a program. kernels/cpu_types.cl says what each means."""

    item_bytes: int  # Of the product.
    a_bfloat: bool
    b_bfloat: bool
    out_half: bool
    bfloat_dot: bool = False

    @property
    def real_bytes(self) -> int:
        return max(self.item_bytes, 4)


def program(config: GemmConfig, types: Types, epilogue: str) -> str:
    """The source, which of `config` depends on the form and the tile alone."""
    return _join(config.kernel, config.tile_m, config.tile_n, config.vector_width, types, epilogue)


@functools.lru_cache(maxsize=256)
def _join(form: str, tile_m: int, tile_n: int, width: int, types: Types, epilogue: str) -> str:
    constants = defines(
        STORAGE_BITS=8 * types.item_bytes,
        WIDTH=width,
        EPILOGUE_WIDTH=width,
        TILE_M=tile_m,
        TILE_N=tile_n,
        STREAM=form == "cpu_stream",
        DOT=form == "cpu_dot",
        A_BFLOAT=types.a_bfloat,
        B_BFLOAT=types.b_bfloat,
        BFLOAT_DOT=types.bfloat_dot,
        OUT_HALF=types.out_half,
    )
    files = (kernels.read(f"cpu_{name}.cl") for name in _COMMON_FILES + _FORM_FILES[form])
    return "\n".join([constants, read("dselect.opencl", "vectors.cl"), epilogue, *files])


def has_bfloat_dot(queue: cl.CommandQueue) -> bool:
    """Whether the device has `vdpbf16ps`, and its compiler takes it. No driver says, so a kernel asks."""
    known = workspace(queue).attached
    if __name__ not in known:
        answer = np.zeros(1, np.uint32)
        with contextlib.suppress(programs.BuildError), Session(queue) as session:
            probe = programs.kernel(queue, kernels.read("cpu_probe.cl"), "has_bfloat_dot")
            session.launch(probe, (1,), (1,), *session.write(answer).arguments[:2])
        known[__name__] = bool(answer[0])
    return bool(known[__name__])
