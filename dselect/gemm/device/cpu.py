"""Prepares launches of the CPU kernel. kernels/cpu_gemm.cl says how it works."""

from dataclasses import replace

import numpy as np
import pyopencl as cl

from dselect.fusion import IDENTITY, Fused
from dselect.gemm.config import GemmConfig, GemmDesc
from dselect.gemm.device import cpu_resident, cpu_source
from dselect.gemm.device.cpu_launch import InPlaceLaunch, Launch
from dselect.gemm.device.cpu_plan import PlanInputs, make_plan
from dselect.gemm.device.cpu_source import Functions, Types
from dselect.gemm.product import Product
from dselect.opencl.arrays import Array
from dselect.opencl.limits import Hardware
from dselect.opencl.workspace import Workspace, workspace
from dselect.operations.dtypes import is_bfloat16

__all__ = ["FORMS", "Launch", "check", "prepare", "source", "workers"]

FORMS = cpu_source.FORMS
SIMPLE_FORMS = ("cpu_axpy", "cpu_small")  # They pack nothing, and know no masks.
VECTOR_WIDTHS = (2, 4, 8, 16)
MOST_TILE_VECTORS = 64  # Twice the registers of any processor. More would only make the build slow.
MOST_SCRATCH_BYTES = 2**31


def prepare(queue: cl.CommandQueue, product: Product, config: GemmConfig) -> Launch:
    """Work out all that depends only on the kind of `product`.

    A prologue or a reducing epilogue needs a configuration from cpu_rows.py.
    """
    epilogue, prologue = product.epilogue or IDENTITY, product.prologue
    gated = epilogue.gated and not epilogue.reduces  # One that reduces finds the halves in whole rows.
    config = _fitted(config, product.masked, gated)
    a, b, out = product.a, product.b, product.out
    a_is_resident, b_is_resident = product.a_resident is not None, product.b_resident is not None
    turns_result = False
    if config.transposed:
        a, a_is_resident, b, b_is_resident = b.mT, b_is_resident, a.mT, a_is_resident
        turns_result = not epilogue.arrays and (product.m == 1 or out.strides[1] == out.itemsize)

    types = Types(product.dtype.itemsize, is_bfloat16(a.dtype), is_bfloat16(b.dtype), out.itemsize == 2)
    both_bfloat = types.b_bfloat and is_bfloat16(prologue.dtype if prologue else a.dtype)
    if both_bfloat and types.a_bfloat and config.kernel == "cpu" and config.vector_width >= 4:
        types = types._replace(bfloat_dot=cpu_source.has_bfloat_dot(queue))
    program = cpu_source.program(config, types, cpu_source.functions(product, types))

    pack_a = prologue is not None or _packs_a(config, types, a)
    a_packing = b_packing = None
    if a_is_resident and pack_a and prologue is None:
        a_packing, pack_a = cpu_resident.in_rows(program, config, types, a), False
    if b_is_resident and config.kernel == "cpu":
        b_packing = cpu_resident.in_tiles(program, config, types, b, 1 + gated)

    space = workspace(queue)
    inputs = PlanInputs(
        batch=a.shape[0],
        m=a.shape[1],
        n=b.shape[2] // (1 + gated),
        k=a.shape[2],
        real_bytes=types.real_bytes,
        workers=workers(space, product),
        gated=gated,
        transposed=config.transposed and not turns_result,
        pack_a=pack_a,
        b_tile=b_packing.tile_step if b_packing else 0,
        mask_block=product.mask_block if product.masked else 0,
        sums_are_result=_sums_are_result(product),
        has_prologue=prologue is not None,
        reduces=epilogue.reduces,
    )
    real = np.float64 if types.real_bytes == 8 else np.float32
    launch = Launch(config, program, make_plan(inputs, config), real, turns_result, a_packing, b_packing)
    return InPlaceLaunch(launch, product) if InPlaceLaunch.suits(launch, space, product) else launch


def workers(space: Workspace, product: Product) -> int:
    """The host's limit on threads binds only its own processor."""
    cores = space.hardware.compute_units
    return min(cores, product.threads) if product.threads and space.works_in_host_memory else cores


def check(hardware: Hardware, desc: GemmDesc, config: GemmConfig) -> None:
    """Raise ValueError, naming the limit, if `config` cannot run this product."""
    if (config.threads_m, config.threads_n) != (1, 1):
        raise ValueError(
            f"{config.threads_m} x {config.threads_n} threads exceed the limit of the {config.kernel!r} "
            "form, one thread a group; set threads_m and threads_n to 1"
        )
    if config.local_bytes > hardware.max_local_bytes:
        raise ValueError(
            f"{config.local_bytes} bytes of local memory exceed the limit, {hardware.max_local_bytes} bytes"
        )
    if config.vector_width not in VECTOR_WIDTHS:
        raise ValueError(f"vector_width must be one of {VECTOR_WIDTHS}, not {config.vector_width}")
    lanes = 1 if config.kernel == "cpu_dot" else config.vector_width
    if config.tile_n % lanes:
        raise ValueError(f"tile_n must be a multiple of vector_width, {lanes}, not {config.tile_n}")
    if config.tile_m * config.tile_n // lanes > MOST_TILE_VECTORS:
        raise ValueError(
            f"a {config.tile_m} x {config.tile_n} tile exceeds the limit of {MOST_TILE_VECTORS} vector "
            "registers; make tile_m or tile_n smaller"
        )
    config = _fitted(config, bool(desc.mask_block), desc.gated)
    m, n = (desc.n, desc.m) if config.transposed else (desc.m, max(1, desc.n // (1 + desc.gated)))
    cores = hardware.compute_units
    inputs = PlanInputs(
        desc.batch, m, n, desc.k, desc.accumulator_bytes, cores, desc.gated, config.transposed
    )
    scratch_bytes = make_plan(inputs, config).scratch_bytes
    if scratch_bytes > MOST_SCRATCH_BYTES:
        raise ValueError(
            f"these blocks need {scratch_bytes} bytes of scratch memory, and the limit is "
            f"{MOST_SCRATCH_BYTES}; make block_m, block_n, block_k or split_k smaller"
        )


def source(desc: GemmDesc, config: GemmConfig, fused: Fused = IDENTITY) -> str:
    """OpenCL C that is ready to compile."""
    types = Types(desc.dtype.itemsize, desc.a_bfloat16, desc.b_bfloat16, desc.dtype.itemsize == 2)
    return cpu_source.program(
        _fitted(config, bool(desc.mask_block), fused.gated), types, Functions(fused.source)
    )


def _fitted(config: GemmConfig, masked: bool, gated: bool) -> GemmConfig:
    """Any configuration runs any product, so one that was planned for another kind gives up what it must."""
    if masked and config.kernel in SIMPLE_FORMS:
        config = replace(config, kernel="cpu")
    # Masks and gates are laid out for the product as the user wrote it.
    if config.transposed and (masked or gated or config.kernel == "cpu_small"):
        config = replace(config, transposed=False)
    return config


def _packs_a(config: GemmConfig, types: Types, a: Array) -> bool:
    if config.kernel in SIMPLE_FORMS:
        return False
    scattered = a.shape[2] > 1 and a.strides[2] != a.itemsize
    return scattered or (a.itemsize == 2 and config.kernel != "cpu_dot" and not types.bfloat_dot)


def _sums_are_result(product: Product) -> bool:
    plain = product.epilogue is None and product.alpha == 1 and product.c is None
    return plain and product.out_mask is None and product.out.itemsize > 2
