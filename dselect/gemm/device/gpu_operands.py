"""Puts operands and masks in the forms that the GPU kernel reads."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyopencl as cl

from dselect.data import Resident
from dselect.gemm.config import GemmConfig
from dselect.gemm.device import gpu_source
from dselect.gemm.product import Product
from dselect.opencl import programs
from dselect.opencl.arrays import Array, geometry
from dselect.opencl.integers import MAX_SIZE, ceil_div, round_up
from dselect.opencl.session import DeviceArray, Session
from dselect.opencl.space import space_of
from dselect.operations.masks import Mask


@dataclass(frozen=True)
class Packed:
    """An operand as kernels/gpu_pack.cl leaves it. Offsets and strides count elements."""

    buffer: cl.Buffer
    batch_stride: int
    padded_depth: int
    offset: int = 0

    def starting_at(self, batch: int, line: int = 0) -> "Packed":
        """The rest of it, from a line that begins a block."""
        return replace(self, offset=self.offset + batch * self.batch_stride + line * self.padded_depth)

    @property
    def arguments(self) -> list[Any]:
        return [self.buffer, np.int64(self.offset), np.int64(self.batch_stride)]


@dataclass(frozen=True, eq=False)
class GpuOperand:
    """`a`, or `b` transposed, so that both are (batch, lines, k)."""

    array: Array
    block: int
    block_k: int
    resident: Resident | None
    mask: Mask | None = None
    mask_block: int = 1
    gated: bool = False

    @classmethod
    def a(cls, product: Product, config: GemmConfig) -> "GpuOperand":
        # An `a` that lies on the device is mostly the last layer's result, and is used once.
        resident = product.a_resident if isinstance(product.a, np.ndarray) else None
        return cls(product.a, config.block_m, config.block_k, resident, product.a_mask, product.mask_block)

    @classmethod
    def b(cls, product: Product, config: GemmConfig) -> "GpuOperand":
        return cls(product.b.mT, config.block_n, config.block_k, product.b_resident, gated=product.gated)

    @property
    def padded_shape(self) -> tuple[int, int, int]:
        """Its shape once packed. A matrix that the whole batch shares is packed once."""
        batch, lines, depth = self.array.shape
        return (
            batch if self.array.strides[0] else 1,
            round_up(lines, self.block),
            round_up(depth, self.block_k),
        )

    @property
    def packed_bytes(self) -> int:
        batch, lines, depth = self.padded_shape
        return batch * lines * depth * max(4, self.array.itemsize)

    def pack(self, session: Session) -> Packed:
        """Enqueue whatever it takes to have this operand packed on the session's device."""
        if self.resident is None:
            return self._pack(session, session.read(self.array), session.scratch(self.packed_bytes))
        layout = geometry(self.array if self.array.strides[0] else self.array[:1])
        if self.mask is not None:  # Masks change from call to call, so only the upload can be kept.
            uploaded = self.resident.form(
                space_of(session.queue), layout, lambda: self._upload_to_keep(session.queue)
            )
            return self._pack(session, uploaded, session.scratch(self.packed_bytes))
        key = layout, self.block, self.padded_shape, self.gated
        return self.resident.form(space_of(session.queue), key, lambda: self._pack_to_keep(session.queue))

    def _upload_to_keep(self, queue: cl.CommandQueue) -> tuple[DeviceArray, int]:
        with Session(queue, staged=True) as session:
            uploaded = session.read(self.array)
            session.keep(uploaded.buffer)
        return uploaded, uploaded.buffer.size

    def _pack_to_keep(self, queue: cl.CommandQueue) -> tuple[Packed, int]:
        buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, self.packed_bytes)
        with Session(queue, staged=True) as session:
            return self._pack(session, session.read(self.array), buffer), self.packed_bytes

    def _pack(self, session: Session, uploaded: DeviceArray, buffer: cl.Buffer) -> Packed:
        batch, lines, depth = self.padded_shape
        threads = gpu_source.helper_threads(session.workspace.hardware)
        patch = gpu_source.patch(threads)
        groups = batch * ceil_div(lines, patch) * ceil_div(depth, patch)
        source = gpu_source.pack_source(self.array.dtype, threads)
        session.launch(
            programs.kernel(session.queue, source, "pack"),
            (groups * threads,),
            (threads,),
            *uploaded.arguments,
            *map(np.uint32, self.array.shape[1:]),
            *mask_arguments(session, self.mask, self.mask_block),
            np.uint32(self.gated),
            buffer,
            *map(np.uint32, (self.block, lines, depth)),
        )
        return Packed(buffer, lines * depth if batch > 1 else 0, depth)


def mask_arguments(session: Session, mask: Mask | None, mask_block: int) -> list[Any]:
    if mask is None:
        return [None, np.uint32(1), np.uint32(0)]
    buffer = session.read(mask.copy(order="C")).buffer
    return [buffer, np.uint32(min(mask_block, MAX_SIZE)), np.uint32(mask.shape[1])]


def schedule(product: Product, config: GemmConfig) -> Array:
    """The k-tiles that each block of a masked product needs, as kernels/gpu_gemm.cl describes them."""
    rows = _first_and_last(product.m, config.block_m)
    columns = _first_and_last(product.n, config.block_n) // (2 if product.gated else 1)
    k_tiles = _first_and_last(product.k, config.block_k)
    if product.a_mask is None:
        needed = np.ones((1, k_tiles.shape[1]), bool)  # One list serves all rows of blocks.
    else:
        needed = _any_live(product.a_mask, product.mask_block, rows, k_tiles)

    counts = needed.sum(axis=1, keepdims=True)
    pairs = np.empty((rows.shape[1], columns.shape[1], 2), np.int32)
    pairs[..., 0] = pairs.size + counts.cumsum(axis=0) - counts
    pairs[..., 1] = counts
    if product.out_mask is not None:
        pairs[..., 1] *= _any_live(product.out_mask, product.mask_block, rows, columns)
    return np.concatenate([pairs.ravel(), needed.nonzero()[1]], dtype=np.int32)


def dense_schedule(k: int, config: GemmConfig) -> Array:
    """The schedule without masks: one pair, and one list, for all blocks."""
    count = ceil_div(k, config.block_k)
    return np.concatenate([[2, count], np.arange(count)], dtype=np.int32)


def _first_and_last(length: int, tile: int) -> Array:
    """The first index of each tile, above the last."""
    first = np.arange(0, length, tile)
    return np.array([first, np.minimum(first + tile, length) - 1])


def _any_live(mask: Mask, mask_block: int, rows: Array, columns: Array) -> Mask:
    """Whether each tile touches a live block. The two grids need not line up."""
    for tiles in rows, columns:
        first, last = tiles // min(mask_block, MAX_SIZE)
        live_so_far = mask.cumsum(axis=0, dtype=np.int32)
        mask = (mask[first] | (live_so_far[last] > live_so_far[first])).T
    return mask
