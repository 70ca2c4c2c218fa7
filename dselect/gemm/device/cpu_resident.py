"""Resident operands of the CPU kernel: packed once if the form would pack them, else read where they lie."""

import struct
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import pyopencl as cl

from dselect.data import Resident
from dselect.gemm.config import GemmConfig
from dselect.gemm.device.cpu_source import Types
from dselect.opencl import programs
from dselect.opencl.arrays import Array, geometry
from dselect.opencl.integers import ceil_div, round_up
from dselect.opencl.scratch import zeroed_buffer
from dselect.opencl.session import DeviceArray, Session
from dselect.opencl.space import OpenCLSpace, space_of
from dselect.opencl.view import DeviceView

ITEM_ROWS = 256  # That one work-item packs.
WIDEST_VECTOR = 16

_STRIDES = struct.Struct("4q")


@dataclass(frozen=True)
class Packing:
    """The layout of a packed copy. Programs that read the same layout share the copy."""

    is_b: bool
    item_bytes: int
    steps: tuple[int, int, int]  # The distances between matrices, rows and tiles.
    sides: int
    program: str = field(compare=False)


def in_rows(program: str, config: GemmConfig, types: Types, shape: tuple[int, ...]) -> Packing:
    """For `a`: row-major order, as the register tile reads it."""
    stored_bytes = 2 if types.a_bfloat else types.item_bytes
    item_bytes = stored_bytes if config.kernel == "cpu_dot" or types.bfloat_dot else types.real_bytes
    row = round_up(shape[2], WIDEST_VECTOR)
    return Packing(False, item_bytes, (shape[1] * row, row, 0), 1, program)


def in_tiles(program: str, config: GemmConfig, types: Types, shape: tuple[int, ...], sides: int) -> Packing:
    """For `b`: tiles of `tile_n` columns and all its rows. Each side of a gate starts a new tile."""
    _, k, n = shape
    item_bytes, rows = (2, round_up(k, 2)) if types.b_bfloat else (types.real_bytes, k)
    steps = (sides * rows * round_up(n // sides, config.tile_n), config.tile_n, rows * config.tile_n)
    return Packing(True, item_bytes, steps, sides, program)


def read(session: Session, operand: Array, resident: Resident | None, packing: Packing | None) -> DeviceArray:
    """`operand` for the kernel to read. If it is a view of a resident, it reaches the device only once."""
    if resident is None or (packing is None and isinstance(operand, DeviceView)):
        return session.read(operand)
    queue = session.queue
    space, view = space_of(queue), _identity(operand)
    if packing is not None:
        return resident.form(space, (packing, view), lambda: _pack(queue, operand, packing))
    if not space.shares_host_memory:
        return resident.form(space, ("cpu in place", view), lambda: _upload(space, operand))
    # An empty copy tells the scheduler that the operand needs no transfer to this device.
    resident.form(space, "cpu in place", lambda: (None, 0))
    return session.read(operand)


def _identity(view: Array | DeviceView) -> Hashable:
    """What tells one view of a resident from another."""
    return (view.offset, view.shape, view.strides) if isinstance(view, DeviceView) else geometry(view)


def _upload(space: OpenCLSpace, operand: Array) -> tuple[DeviceArray, int]:
    """In row-major order, which every form can read."""
    copy = space.upload(operand if operand.strides[0] else operand[:1])
    _, rows, columns = operand.shape
    strides = rows * columns if operand.strides[0] else 0, columns, 1
    return DeviceArray(cast(cl.Buffer, copy.base_data), 0, strides), copy.nbytes


def _pack(queue: cl.CommandQueue, operand: Array, packing: Packing) -> tuple[DeviceArray, int]:
    batch, rows, columns = operand.shape
    batch, columns = batch if operand.strides[0] else 1, columns // packing.sides
    matrix_step, row_step, _ = packing.steps
    nbytes = batch * matrix_step * packing.item_bytes
    pack_whole = programs.kernel(queue, packing.program, "pack_whole")
    with Session(queue) as session:
        copy = zeroed_buffer(session.workspace, nbytes)
        buffer, offset, strides = session.read(operand)
        for side in range(packing.sides):
            source = buffer, _STRIDES.pack(offset + side * columns * strides[2], *strides)
            target = copy, _STRIDES.pack(side * matrix_step // packing.sides, *packing.steps)
            sizes = map(np.int64, (packing.is_b, rows, columns, ITEM_ROWS))
            session.launch(pack_whole, (ceil_div(rows, ITEM_ROWS), batch), (1, 1), *source, *target, *sizes)
    return DeviceArray(copy, 0, (matrix_step if batch > 1 else 0, row_step, 1)), nbytes
