"""Joins the CPU kernel's OpenCL C for one form, tile, set of dtypes and fused functions."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from dselect.fusion import IDENTITY
from dselect.gemm import kernels
from dselect.gemm.config import GemmConfig
from dselect.gemm.product import Product
from dselect.opencl import programs
from dselect.opencl.session import Session
from dselect.opencl.source import defines, read
from dselect.opencl.workspace import workspace

_COMMON_FILES = ("types", "plan", "store")
_TILED_FILES = ("pack", "operands", "prefetch", "tile", "blocks", "rows", "gemm")
_FORM_FILES = {
    "cpu": _TILED_FILES,
    "cpu_stream": _TILED_FILES,
    "cpu_dot": _TILED_FILES,
    "cpu_axpy": ("axpy", "rows", "gemm"),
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


class Functions(NamedTuple):
    """The OpenCL C of what is fused."""

    epilogue: str
    prologue: str = ""
    reduction: str = ""


def functions(product: Product, types: Types) -> Functions:
    prologue, epilogue, real = product.prologue, product.epilogue or IDENTITY, f"f{types.real_bytes}"
    packed = product.b.dtype if types.bfloat_dot else real
    before = prologue.row_source("prologue", product.a.dtype, packed) if prologue else ""
    if epilogue.reduces:
        return Functions(IDENTITY.source, before, epilogue.row_source("reduction", real, product.out.dtype))
    return Functions(epilogue.source, before)


def program(config: GemmConfig, types: Types, fused: Functions) -> str:
    """The source, which of `config` depends on the form and the tile alone."""
    return _join(config.kernel, config.tile_m, config.tile_n, config.vector_width, types, fused)


@functools.lru_cache(maxsize=256)
def _join(form: str, tile_m: int, tile_n: int, width: int, types: Types, fused: Functions) -> str:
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
        PROLOGUE=bool(fused.prologue),
        REDUCES=bool(fused.reduction),
    )
    files = (kernels.read(f"cpu_{name}.cl") for name in _COMMON_FILES + _FORM_FILES[form])
    return "\n".join([constants, read("dselect.opencl", "vectors.cl"), *fused, *files])


def has_bfloat_dot(queue: cl.CommandQueue) -> bool:
    """Whether the device has `vdpbf16ps`, and its compiler takes it. No driver says, so a kernel asks."""
    if not workspace(queue).works_in_host_memory:  # Assembly crashes the server of PoCL's remote driver.
        return False
    known = workspace(queue).attached
    if __name__ not in known:
        answer = np.zeros(1, np.uint32)
        with contextlib.suppress(programs.BuildError), Session(queue) as session:
            probe = programs.kernel(queue, kernels.read("cpu_probe.cl"), "has_bfloat_dot")
            session.launch(probe, (1,), (1,), *session.write(answer).arguments[:2])
        known[__name__] = bool(answer[0])
    return bool(known[__name__])
