"""Resident operands of the CPU kernel: packed once if the form would pack them, else read where they lie."""

import struct

import numpy as np
import pyopencl as cl

from dselect.gemm.config import GemmConfig
from dselect.gemm.residency import Resident
from dselect.opencl import programs
from dselect.opencl.arrays import Array, geometry
from dselect.opencl.integers import ceil_div, round_up
from dselect.opencl.scratch import zeroed_buffer
from dselect.opencl.session import DeviceArray, Session

ITEM_ROWS = 256  # That one work-item packs.
WIDEST_VECTOR = 16

_STRIDES = struct.Struct("4q")


def in_place(session: Session, resident: Resident | None, operand: Array) -> DeviceArray:
    if resident is not None:
        # An empty copy tells the scheduler that the operand needs no transfer to this device.
        resident.on_device(session.queue, "cpu in place", lambda: (None, 0))
    return session.read(operand)


def in_rows(
    queue: cl.CommandQueue, program: str, config: GemmConfig, resident: Resident, a: Array
) -> DeviceArray:
    """`a` in row-major order, as the register tile reads it."""
    dot = config.kernel == "cpu_dot"
    item_bytes = a.itemsize if dot else max(a.itemsize, 4)
    row = round_up(a.shape[2], WIDEST_VECTOR)
    steps = (a.shape[1] * row, row, config.vector_width if dot else config.tile_n)
    layout = ("cpu rows", item_bytes, geometry(a))
    return resident.on_device(queue, layout, lambda: _pack(queue, program, [a], steps, item_bytes))


def in_tiles(
    queue: cl.CommandQueue, program: str, config: GemmConfig, resident: Resident, b: Array, sides: int
) -> DeviceArray:
    """`b` in tiles of `tile_n` columns and all its rows. Each side of a gate starts a new tile."""
    _, k, n = b.shape
    steps = (sides * k * round_up(n // sides, config.tile_n), config.tile_n, k * config.tile_n)
    layout = ("cpu tiles", config.tile_n, sides, geometry(b))
    return resident.on_device(
        queue, layout, lambda: _pack(queue, program, np.split(b, sides, axis=2), steps, max(b.itemsize, 4))
    )


def _pack(
    queue: cl.CommandQueue, program: str, sides: list[Array], steps: tuple[int, int, int], item_bytes: int
) -> tuple[DeviceArray, int]:
    """Pack `sides` one after another. `steps` are the distances between matrices, rows and tiles."""
    batch, rows, columns = sides[0].shape
    if sides[0].strides[0] == 0:
        batch = 1
    nbytes = batch * steps[0] * item_bytes
    pack_whole = programs.kernel(queue, program, "pack_whole")
    with Session(queue) as session:
        buffer = zeroed_buffer(session.workspace, nbytes)
        for index, side in enumerate(sides):
            array = session.read(side)
            source = (array.buffer, _STRIDES.pack(array.offset, *array.strides))
            sizes = map(np.int64, (rows, columns, ITEM_ROWS))
            target = (buffer, _STRIDES.pack(index * steps[0] // len(sides), *steps))
            session.launch(pack_whole, (ceil_div(rows, ITEM_ROWS), batch), (1, 1), *source, *sizes, *target)
    return DeviceArray(buffer, 0, (steps[0] if batch > 1 else 0, steps[1], 1)), nbytes
