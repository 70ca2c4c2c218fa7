"""Launches the CPU kernel. kernels/cpu_gemm.cl says how it works."""

import functools
import struct

import numpy as np
import pyopencl as cl

from dselect.gemm import kernels
from dselect.gemm.config import GemmConfig, GemmDesc, Hardware
from dselect.gemm.device import programs
from dselect.gemm.device.cpu_memory import give_back_scratch, take_scratch, zeroed_buffer
from dselect.gemm.device.cpu_plan import Problem, ceil_div, make_plan, round_up
from dselect.gemm.device.memory import Array, DeviceArray, Session, geometry
from dselect.gemm.fused import IDENTITY, Fused
from dselect.gemm.product import Mask, Product
from dselect.gemm.residency import Resident

FORMS = ("cpu", "cpu_stream", "cpu_dot")
VECTOR_WIDTHS = (2, 4, 8, 16)
MOST_TILE_VECTORS = 64  # Twice the registers of any processor. More only makes the build slow.
MOST_SCRATCH_BYTES = 2**31
PACK_ITEM_ROWS = 256

_FILES = (
    "cpu_vectors.cl",
    "cpu_plan.cl",
    "cpu_pack.cl",
    "cpu_operands.cl",
    "cpu_tile.cl",
    "cpu_store.cl",
    "cpu_gemm.cl",
)
_STRIDES = struct.Struct("4q")
_ALL_STRIDES = struct.Struct("16q")
_ONE = (1,)


def check(hardware: Hardware, desc: GemmDesc, config: GemmConfig) -> None:
    """Raise ValueError, naming the limit, if `config` cannot run this product."""
    if config.kernel not in FORMS:
        raise ValueError(
            f"unknown kernel form {config.kernel!r}; those for processors are {', '.join(FORMS)}"
        )
    if (config.threads_m, config.threads_n) != (1, 1):
        raise ValueError(
            f"{config.threads_m} x {config.threads_n} threads exceed the limit of the {config.kernel!r} form, "
            "one thread a group; set threads_m and threads_n to 1"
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
    transposed = config.transposed and not (desc.gated or desc.mask_block)
    m, n = (desc.n, desc.m) if transposed else (desc.m, desc.n // (1 + desc.gated))
    problem = Problem(
        desc.batch,
        m,
        max(n, 1),
        desc.k,
        desc.accumulator_bytes,
        hardware.compute_units,
        desc.gated,
        transposed,
    )
    scratch_bytes = make_plan(problem, config).scratch_bytes
    if scratch_bytes > MOST_SCRATCH_BYTES:
        raise ValueError(
            f"these blocks need {scratch_bytes} bytes of scratch memory, and the limit is {MOST_SCRATCH_BYTES}; "
            "make block_m, block_n, block_k or split_k smaller"
        )


def source(desc: GemmDesc, config: GemmConfig, fused: Fused = IDENTITY) -> str:
    """OpenCL C that is ready to compile."""
    return _program(desc.dtype.itemsize, config, fused)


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
    return "\n".join([defines, epilogue, *map(kernels.read, _FILES)])


def run(queue: cl.CommandQueue, product: Product, config: GemmConfig) -> None:
    """Fill `product.out`, and return when it is done."""
    fused = product.epilogue or IDENTITY
    item_bytes = product.out.itemsize
    real = np.float64 if item_bytes == 8 else np.float32
    program = _program(item_bytes, config, fused)
    multiply = programs.kernel(queue, program, "multiply")

    # Masks and gates are laid out for the product as the user wrote it.
    masked = product.masked
    transposed = config.transposed and not (masked or fused.gated)
    a, a_resident, b, b_resident = product.a, product.a_resident, product.b, product.b_resident
    out_view, c_view = product.out, product.c
    if transposed:
        a, a_resident, b, b_resident = b.mT, b_resident, a.mT, a_resident
        if not fused.arrays and (product.m == 1 or out_view.strides[1] == item_bytes):
            out_view, c_view, transposed = out_view.mT, None if c_view is None else c_view.mT, False
    batch, m, k = a.shape
    n = b.shape[2] // (1 + fused.gated)

    # Only the dot form multiplies halves where they lie.
    pack_a = (k > 1 and a.strides[2] != item_bytes) or (item_bytes == 2 and config.kernel != "cpu_dot")
    b_in_tiles = b_resident is not None and config.kernel == "cpu"

    with Session(queue) as session:
        if a_resident is not None and pack_a:
            a_array, pack_a = _resident_rows(queue, program, config, a_resident, a), False
        else:
            a_array = session.read(a)
        if b_resident is not None and b_in_tiles:
            b_array = _resident_tiles(queue, program, config, b_resident, b, 1 + fused.gated)
        else:
            b_array = session.read(b)
        out = session.write(out_view)
        c = out if c_view is None else session.read(c_view)

        problem = Problem(
            batch, m, n, k, max(item_bytes, 4), session.workspace.hardware.compute_units, fused.gated,
            transposed, pack_a, a_array.strides[1], b_in_tiles, product.mask_block if masked else 0,
            fused is IDENTITY and product.alpha == 1 and product.c is None and product.out_mask is None and item_bytes > 2,
        )  # fmt: skip
        plan = make_plan(problem, config)
        strides = _ALL_STRIDES.pack(
            a_array.offset, *a_array.strides, b_array.offset, *b_array.strides,
            c.offset, *c.strides, out.offset, *out.strides,
        )  # fmt: skip
        scratch = take_scratch(session.workspace, plan.scratch_bytes)
        common = (strides + plan.fields, scratch)
        operands = (a_array.buffer, b_array.buffer, _mask_buffer(session, product.a_mask))
        result = (
            out.buffer,
            None if product.c is None else c.buffer,
            _mask_buffer(session, product.out_mask),
            real(product.alpha),
            real(product.beta),
            *fused.arguments(session.read),
        )
        session.launch(multiply, (plan.workers,), _ONE, *common, *operands, *result)
        if plan.split_blocks:
            add_parts = programs.kernel(queue, program, "add_parts")
            session.launch(add_parts, (plan.split_blocks,), _ONE, *common, *result)
    give_back_scratch(session.workspace, scratch)


def _mask_buffer(session: Session, mask: Mask | None) -> cl.Buffer | None:
    if mask is None:
        return None
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(session.workspace.context, flags, hostbuf=np.ascontiguousarray(mask))


def _resident_rows(
    queue: cl.CommandQueue, program: str, config: GemmConfig, resident: Resident, a: Array
) -> DeviceArray:
    """`a` in row-major order, as the register tile reads it."""
    dot = config.kernel == "cpu_dot"
    item_bytes = a.itemsize if dot else max(a.itemsize, 4)
    row = round_up(a.shape[2], max(VECTOR_WIDTHS))
    steps = (a.shape[1] * row, row, config.vector_width if dot else config.tile_n)
    return resident.on_device(
        queue,
        ("cpu rows", item_bytes, geometry(a)),
        lambda: _pack(queue, program, [a], steps, item_bytes),
    )


def _resident_tiles(
    queue: cl.CommandQueue, program: str, config: GemmConfig, resident: Resident, b: Array, sides: int
) -> DeviceArray:
    """`b` in tiles of `tile_n` columns and all its rows. Each side of a gate starts a new tile."""
    _, k, n = b.shape
    steps = (sides * k * round_up(n // sides, config.tile_n), config.tile_n, k * config.tile_n)
    return resident.on_device(
        queue,
        ("cpu tiles", config.tile_n, sides, geometry(b)),
        lambda: _pack(queue, program, np.split(b, sides, axis=2), steps, max(b.itemsize, 4)),
    )


def _pack(
    queue: cl.CommandQueue, program: str, sides: list[Array], steps: tuple[int, int, int], item_bytes: int
) -> tuple[DeviceArray, int]:
    """Pack `sides` one after another. `steps` are the distances between matrices, rows and tiles."""
    batch, rows, columns = sides[0].shape
    if sides[0].strides[0] == 0:
        batch = 1
    nbytes = batch * steps[0] * item_bytes
    with Session(queue) as session:
        buffer = zeroed_buffer(session.workspace, nbytes)
        for index, side in enumerate(sides):
            array = session.read(side)
            session.launch(
                programs.kernel(queue, program, "pack_whole"), (ceil_div(rows, PACK_ITEM_ROWS), batch), (1, 1),
                array.buffer, _STRIDES.pack(array.offset, *array.strides),
                np.int64(rows), np.int64(columns), np.int64(PACK_ITEM_ROWS),
                buffer, _STRIDES.pack(index * steps[0] // len(sides), *steps),
            )  # fmt: skip
    return DeviceArray(buffer, 0, (steps[0] if batch > 1 else 0, steps[1], 1)), nbytes
