"""Launches the CPU kernel. kernels/cpu_gemm.cl says how it works."""

import functools
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from dselect.fusion import IDENTITY, Fused
from dselect.gemm import kernels
from dselect.gemm.config import GemmConfig, GemmDesc, Hardware
from dselect.gemm.device import cpu_resident
from dselect.gemm.device.cpu_plan import Plan, Problem, make_plan
from dselect.gemm.product import Mask, Product
from dselect.opencl import programs
from dselect.opencl.arrays import Array
from dselect.opencl.scratch import give_back_scratch, take_scratch
from dselect.opencl.session import DeviceArray, Session
from dselect.opencl.source import read

FORMS = ("cpu", "cpu_stream", "cpu_dot", "cpu_small")
VECTOR_WIDTHS = (2, 4, 8, 16)
MOST_TILE_VECTORS = 64  # Twice the registers of any processor. More would only make the build slow.
MOST_SCRATCH_BYTES = 2**31

_FILES = ("plan", "pack", "operands", "tile", "store", "gemm")
_SMALL_FILES = ("plan", "store", "small")
_FOUR_STRIDES = struct.Struct("16q")


class Launch(NamedTuple):
    """All that the kernels need for a product, besides memory."""

    config: GemmConfig
    program: str
    plan: Plan
    strides: tuple[tuple[int, ...], ...]  # Of a, b, c and out, as the kernel sees them.
    scales: tuple[np.floating[Any], np.floating[Any]]  # Alpha and beta.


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
    problem = Problem(desc.batch, m, n, desc.k, desc.accumulator_bytes, cores, desc.gated, config.transposed)
    scratch_bytes = make_plan(problem, config).scratch_bytes
    if scratch_bytes > MOST_SCRATCH_BYTES:
        raise ValueError(
            f"these blocks need {scratch_bytes} bytes of scratch memory, and the limit is "
            f"{MOST_SCRATCH_BYTES}; make block_m, block_n, block_k or split_k smaller"
        )


def source(desc: GemmDesc, config: GemmConfig, fused: Fused = IDENTITY) -> str:
    """OpenCL C that is ready to compile."""
    return _program(desc.dtype.itemsize, _fitted(config, bool(desc.mask_block), fused.gated), fused)


def _fitted(config: GemmConfig, masked: bool, gated: bool) -> GemmConfig:
    """Any configuration runs any product, so one that was planned for another kind gives up what it must."""
    if masked and config.kernel == "cpu_small":
        config = replace(config, kernel="cpu")
    # Masks and gates are laid out for the product as the user wrote it.
    if config.transposed and (masked or gated or config.kernel == "cpu_small"):
        config = replace(config, transposed=False)
    return config


def _program(item_bytes: int, config: GemmConfig, fused: Fused) -> str:
    return _join(item_bytes, config.kernel, config.tile_m, config.tile_n, config.vector_width, fused.source)


@functools.lru_cache(maxsize=256)
def _join(item_bytes: int, form: str, tile_m: int, tile_n: int, width: int, epilogue: str) -> str:
    defines = kernels.defines(
        STORAGE_BITS=8 * item_bytes,
        WIDTH=width,
        EPILOGUE_WIDTH=width,
        TILE_M=tile_m,
        TILE_N=tile_n,
        STREAM=form == "cpu_stream",
        DOT=form == "cpu_dot",
    )
    files = (kernels.read(f"cpu_{name}.cl") for name in (_SMALL_FILES if form == "cpu_small" else _FILES))
    return "\n".join([defines, read("dselect.opencl", "vectors.cl"), epilogue, *files])


def run(queue: cl.CommandQueue, product: Product, config: GemmConfig) -> Launch:
    """Fill `product.out`, and return when it is done."""
    fused = product.epilogue or IDENTITY
    config = _fitted(config, product.masked, fused.gated)
    a, b, c, out = product.a, product.b, product.c, product.out
    a_resident, b_resident = product.a_resident, product.b_resident
    item_bytes = out.itemsize
    program = _program(item_bytes, config, fused)

    transposed = config.transposed
    if transposed:
        a, a_resident, b, b_resident = b.mT, b_resident, a.mT, a_resident
        if not fused.arrays and (product.m == 1 or out.strides[1] == item_bytes):
            # The result is a vector, which lies the same way in memory whichever way it is seen.
            out, c, transposed = out.mT, None if c is None else c.mT, False
    (batch, m, k), sides = a.shape, 1 + fused.gated

    pack_a = _packs_a(config, a)
    a_is_packed = pack_a and a_resident is not None
    b_is_packed = config.kernel == "cpu" and b_resident is not None

    with Session(queue) as session:
        if a_resident is not None and a_is_packed:
            a_array = cpu_resident.in_rows(queue, program, config, a_resident, a)
        else:
            a_array = cpu_resident.in_place(session, a_resident, a)
        if b_resident is not None and b_is_packed:
            b_array = cpu_resident.in_tiles(queue, program, config, b_resident, b, sides)
        else:
            b_array = cpu_resident.in_place(session, b_resident, b)
        out_array = session.write(out)
        c_array = out_array if c is None else session.read(c)

        problem = Problem(
            batch=batch,
            m=m,
            n=b.shape[2] // sides,
            k=k,
            real_bytes=max(item_bytes, 4),
            workers=session.workspace.hardware.compute_units,
            gated=fused.gated,
            transposed=transposed,
            pack_a=pack_a and not a_is_packed,
            a_row=a_array.strides[1],
            b_is_packed=b_is_packed,
            mask_block=product.mask_block if product.masked else 0,
            sums_are_result=_sums_are_result(product),
        )
        real = np.float64 if item_bytes == 8 else np.float32
        launch = Launch(
            config=config,
            program=program,
            plan=make_plan(problem, config),
            strides=(a_array.strides, b_array.strides, c_array.strides, out_array.strides),
            scales=(real(product.alpha), real(product.beta)),
        )
        masks = _flags(session, product.a_mask), _flags(session, product.out_mask)
        arrays = a_array, b_array, None if c is None else c_array, out_array
        scratch = _enqueue(session, launch, arrays, masks, fused.arguments(session.read))
    give_back_scratch(session.workspace, scratch)
    return launch


def run_again(queue: cl.CommandQueue, launch: Launch, a: Array, b: Array, out: Array) -> None:
    """`out = a @ b`, for contiguous arrays that lie like those of the plain product that gave `launch`."""
    if launch.config.transposed:
        a, b = b, a
    with Session(queue) as session:
        scratch = _enqueue(session, launch, (session.read(a), session.read(b), None, session.write(out)))
    give_back_scratch(session.workspace, scratch)


def _enqueue(
    session: Session,
    launch: Launch,
    arrays: tuple[DeviceArray, DeviceArray, DeviceArray | None, DeviceArray],
    masks: tuple[cl.Buffer | None, cl.Buffer | None] = (None, None),
    captured: Sequence[Any] = (),
) -> cl.Buffer:
    """Start the kernels. Returns their scratch, which may be used again if they succeed."""
    (a, b, c, out), (a_mask, out_mask), plan = arrays, masks, launch.plan
    a_strides, b_strides, c_strides, out_strides = launch.strides
    strides = _FOUR_STRIDES.pack(
        a.offset, *a_strides, b.offset, *b_strides, (c or out).offset, *c_strides, out.offset, *out_strides
    )
    scratch = take_scratch(session.workspace, plan.scratch_bytes)
    common = (strides + plan.fields, scratch)
    result = (out.buffer, c and c.buffer, out_mask, *launch.scales, *captured)
    multiply = programs.kernel(session.queue, launch.program, "multiply")
    session.launch(multiply, (plan.workers,), (1,), *common, a.buffer, b.buffer, a_mask, *result)
    if plan.split_blocks:
        add_parts = programs.kernel(session.queue, launch.program, "add_parts")
        session.launch(add_parts, (plan.split_blocks,), (1,), *common, *result)
    return scratch


def _packs_a(config: GemmConfig, a: Array) -> bool:
    if config.kernel == "cpu_small":
        return False
    scattered = a.shape[2] > 1 and a.strides[2] != a.itemsize
    return scattered or (a.itemsize == 2 and config.kernel != "cpu_dot")  # That one converts as it reads.


def _sums_are_result(product: Product) -> bool:
    plain = product.epilogue is None and product.alpha == 1 and product.c is None
    return plain and product.out_mask is None and product.out.itemsize > 2


def _flags(session: Session, mask: Mask | None) -> cl.Buffer | None:
    if mask is None:
        return None
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(session.workspace.context, flags, hostbuf=np.ascontiguousarray(mask))
