"""Resident operands of the CPU kernel: packed once if the form would pack them, else read where they lie."""

import math
import struct
from functools import partial
from typing import cast

import numpy as np
import pyopencl as cl

from dselect.data import Resident
from dselect.gemm.config import GemmConfig
from dselect.gemm.device.cpu_source import Types
from dselect.opencl import programs
from dselect.opencl.arrays import Array, geometry
from dselect.opencl.integers import ceil_div, round_up
from dselect.opencl.scratch import new_buffer
from dselect.opencl.session import DeviceArray, Session
from dselect.opencl.space import OpenCLSpace, space_of
from dselect.opencl.view import DeviceView

ITEM_ROWS = 256  # That one work-item packs.
WIDEST_VECTOR = 16

_STRIDES = struct.Struct("4q")


class Packing:
    """How views like this one are packed. Programs that read the same layout share the copy."""

    def __init__(
        self,
        program: str,
        view: Array,
        is_b: bool,
        item_bytes: int,
        steps: tuple[int, int, int],
        sides: int = 1,
    ) -> None:
        """`steps` are the distances between matrices, rows and tiles."""
        self.strides = steps[0] if view.strides[0] else 0, steps[1], 1
        self.tile_step = steps[2]
        self._program = program
        self._layout = is_b, item_bytes, steps, sides
        self._key = "cpu packed", self._layout, view.shape, view.strides
        self._elements = math.prod(
            size for size, stride in zip(view.shape, view.strides, strict=True) if stride
        )

    def copy(self, queue: cl.CommandQueue, view: Array, resident: Resident) -> cl.Buffer:
        """The packed copy of a view of `resident`, which is made if it is missing."""
        # A view of all of the host's copy can start in only one place, and its address is slow to ask for.
        is_whole = resident.size == self._elements and isinstance(view, np.ndarray)
        key = self._key if is_whole else (self._key, geometry(view))
        return resident.form(space_of(queue), key, partial(self._pack, queue, view))

    def _pack(self, queue: cl.CommandQueue, view: Array) -> tuple[cl.Buffer, int]:
        is_b, item_bytes, steps, sides = self._layout
        batch, rows, columns = len(view) if view.strides[0] else 1, view.shape[1], view.shape[2] // sides
        nbytes, items = batch * steps[0] * item_bytes, (ceil_div(rows, ITEM_ROWS), batch)
        pack_whole = programs.kernel(queue, self._program, "pack_whole")
        with Session(queue) as session:
            copy = new_buffer(session.workspace, nbytes)
            buffer, offset, strides = session.read(view)
            for side in range(sides):
                source = buffer, _STRIDES.pack(offset + side * columns * strides[2], *strides)
                target = copy, _STRIDES.pack(side * steps[0] // sides, *steps)
                sizes = map(np.int64, (is_b, rows, columns, ITEM_ROWS))
                session.launch(pack_whole, items, (1, 1), *source, *target, *sizes)
        return copy, nbytes


def in_rows(program: str, config: GemmConfig, types: Types, a: Array) -> Packing:
    """Row-major order, as the register tile reads it."""
    item_bytes = a.itemsize if config.kernel == "cpu_dot" or types.bfloat_dot else types.real_bytes
    row = round_up(a.shape[2], WIDEST_VECTOR)
    return Packing(program, a, False, item_bytes, (a.shape[1] * row, row, 0))


def in_tiles(program: str, config: GemmConfig, types: Types, b: Array, sides: int) -> Packing:
    """Tiles of `tile_n` columns and all the rows. Each side of a gate starts a new tile."""
    _, k, n = b.shape
    item_bytes, rows = (2, round_up(k, 2)) if types.b_bfloat else (types.real_bytes, k)
    steps = (sides * rows * round_up(n // sides, config.tile_n), config.tile_n, rows * config.tile_n)
    return Packing(program, b, True, item_bytes, steps, sides)


def read_in_place(session: Session, view: Array, resident: Resident | None) -> DeviceArray:
    """An operand that is not packed ahead. If it is a view of a resident, it reaches the device only once."""
    if resident is None or isinstance(view, DeviceView):
        return session.read(view)
    space = space_of(session.queue)
    if not space.shares_host_memory:
        return resident.form(space, ("cpu in place", geometry(view)), partial(_upload, space, view))
    mark_in_place(session.queue, resident)
    return session.read(view)


def mark_in_place(queue: cl.CommandQueue, resident: Resident) -> None:
    """An empty copy tells the scheduler that the operand needs no transfer to this device."""
    resident.form(space_of(queue), "cpu in place", lambda: (None, 0))


def _upload(space: OpenCLSpace, view: Array) -> tuple[DeviceArray, int]:
    """In row-major order, which every form can read."""
    copy = space.upload(view if view.strides[0] else view[:1])
    _, rows, columns = view.shape
    strides = rows * columns if view.strides[0] else 0, columns, 1
    return DeviceArray(cast(cl.Buffer, copy.base_data), 0, strides), copy.nbytes
