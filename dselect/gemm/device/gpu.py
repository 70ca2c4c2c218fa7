"""Launches the GPU kernel, with transfers that overlap its work.

Host arrays are always copied to the device, even to a processor that could read them in place. So the tests
on a CPU driver run the very path that a discrete GPU takes.
"""

from contextlib import ExitStack
from math import lcm
from typing import Any

import numpy as np
import pyopencl as cl

from dselect.fusion import IDENTITY
from dselect.gemm.config import GemmConfig, GemmDesc
from dselect.gemm.device import gpu_operands, gpu_source
from dselect.gemm.device.gpu_operands import GpuOperand, Packed, mask_arguments
from dselect.gemm.device.gpu_source import check, source
from dselect.gemm.product import ALL, Product
from dselect.opencl import programs, watchdog
from dselect.opencl.integers import ceil_div, round_up
from dselect.opencl.limits import Hardware
from dselect.opencl.session import Session
from dselect.opencl.workspace import workspace

__all__ = ["PLAINEST", "check", "prepare", "source", "splits"]

# The last resort, which asks almost nothing of a device or its compiler.
PLAINEST = GemmConfig(
    kernel="direct",
    block_m=16,
    block_n=16,
    block_k=4,
    tile_m=4,
    tile_n=4,
    threads_m=4,
    threads_n=4,
    vector_width=1,
    stages=0,
)

# A product is cut into slices, so that one is copied while another is computed. These bounds are
# reasoned, not measured: no discrete GPU has run this code.
LEAST_SLICE_BYTES = 4 * 2**20  # A third of a millisecond on PCIe 3, which dwarfs a slice's own overhead.
LEAST_GROUPS_PER_UNIT = 2  # Or a slice would leave the device idle.
MOST_SLICES = 8  # Hides seven eighths of the transfer.

_NO_C = [None, *[np.int64(0)] * 4]  # A null buffer, its offset and its strides.


class Launch:
    """Runs products of one kind. It holds none of their arrays and no queue, so threads may share it."""

    def __init__(self, queue: cl.CommandQueue, product: Product, config: GemmConfig) -> None:
        space, fused = workspace(queue), product.epilogue or IDENTITY
        self.config = config
        self._cuts = slices(product, config, space.hardware)
        self._splits = splits(product.k, config)
        self._real = np.promote_types(product.dtype, np.float32)
        self._helpers = gpu_source.helper_threads(space.hardware)

        depth = round_up(ceil_div(product.k, self._splits), config.block_k)
        group_work = config.block_m * config.block_n * depth
        self._most_groups = watchdog.most_groups(space.hardware, group_work, self._real.itemsize)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        schedule = gpu_operands.dense_schedule(product.k, config)
        self._dense_schedule = cl.Buffer(space.context, flags, hostbuf=schedule)

        if self._splits == 1 and (not fused.gated or gpu_source.holds_pairs(config)):
            desc = GemmDesc(product.m, product.n, product.k, product.dtype, space.hardware)
            self._gemm, self._reduce = source(desc, config, fused, product.out.dtype), ""
        else:  # No thread has all that a result needs, so the plain kernel leaves bare sums for a second one.
            desc = GemmDesc(product.m, product.n, product.k, self._real, space.hardware)
            self._gemm = source(desc, config, IDENTITY)
            self._reduce = gpu_source.reduce_source(product.dtype, product.out.dtype, self._helpers, fused)
        self.source = self._gemm + self._reduce

    def __call__(self, queue: cl.CommandQueue, product: Product) -> None:
        """Fill `product.out`, and return when it is done."""
        if len(self._cuts) > 1:
            self._run_in_slices(queue, product)
            return
        with Session(queue, staged=True) as session:
            a, b = _operands(product, self.config)
            self._enqueue(session, product, a.pack(session), b.pack(session))

    def _run_in_slices(self, queue: cl.CommandQueue, product: Product) -> None:
        config = self.config
        parts = [product.panel(rows, ALL, batches) for batches, rows in self._cuts]
        with ExitStack() as sessions:
            # An operand that is resident, or that every slice needs in full, is packed once.
            shared = sessions.enter_context(Session(queue, staged=True))
            a, b = (
                whole.pack(shared) if whole.resident or whole.padded_shape == part.padded_shape else None
                for whole, part in zip(_operands(product, config), _operands(parts[0], config), strict=True)
            )
            previous = None
            for (batches, rows), part in zip(self._cuts, parts, strict=True):
                session = sessions.enter_context(Session(queue, staged=True))
                session.follow(previous or shared)
                part_a, part_b = _operands(part, config)
                self._enqueue(
                    session,
                    part,
                    a.starting_at(batches.start, rows.start) if a else part_a.pack(session),
                    b.starting_at(batches.start) if b else part_b.pack(session),
                )
                # The slice before is downloaded only now, so the device has this one to work on meanwhile.
                if previous is not None:
                    previous.finish()
                previous = session

    def _enqueue(self, session: Session, product: Product, a: Packed, b: Packed) -> None:
        work = [*a.arguments, *b.arguments, np.uint32(a.padded_depth), np.uint32(self._splits)]
        if product.masked:
            work += [session.read(gpu_operands.schedule(product, self.config)).buffer, np.uint32(2)]
        else:
            work += [self._dense_schedule, np.uint32(0)]
        output = self._output_arguments(session, product)
        if not self._reduce:
            self._multiply(session, product, work + output)
            return
        batch, m, n = product.batch, product.m, product.n
        partials = session.scratch(batch * self._splits * m * n * self._real.itemsize)
        bare = [partials, *map(np.int64, (0, m * n, n)), *map(np.uint32, (m, n))]
        bare += [*map(self._real.type, (1, 0)), *_NO_C, *mask_arguments(session, None, 1)]
        self._multiply(session, product, work + bare)
        reduce = programs.kernel(session.queue, self._reduce, "reduce")
        grid = (round_up(product.out.size, self._helpers),), (self._helpers,)
        session.launch(reduce, *grid, partials, np.uint32(batch), np.uint32(self._splits), *output)
        session.queue.flush()

    def _multiply(self, session: Session, product: Product, arguments: list[Any]) -> None:
        gemm = programs.kernel(session.queue, self._gemm, "gemm")
        groups, threads = _groups(product, self.config), self.config.threads_m * self.config.threads_n
        for first in range(0, groups, self._most_groups):
            count = min(self._most_groups, groups - first)
            session.launch(gemm, (count * threads,), (threads,), np.uint32(first), *arguments)
            # It must start while the host turns to copying, and a watchdog times all that is sent together.
            session.queue.flush()

    def _output_arguments(self, session: Session, product: Product) -> list[Any]:
        """For OUTPUT_PARAMS in kernels/gpu_store.cl, and for the epilogue."""
        return [
            *session.write(product.out).arguments[:-1],  # Its last stride is 1.
            *map(np.uint32, (product.m, product.n_out)),
            *map(self._real.type, (product.alpha, product.beta)),
            *(_NO_C if product.c is None else session.read(product.c).arguments),
            *mask_arguments(session, product.out_mask, product.mask_block),
            *(product.epilogue.arguments(session.read) if product.epilogue else ()),
        ]


prepare = Launch


def _operands(product: Product, config: GemmConfig) -> tuple[GpuOperand, GpuOperand]:
    return GpuOperand.a(product, config), GpuOperand.b(product, config)


def slices(product: Product, config: GemmConfig, hardware: Hardware) -> list[tuple[slice, slice]]:
    """The batches and rows of each slice: a batch is cut between its matrices, and a matrix between rows."""
    moved = [product.out, None if product.a_resident else product.a]
    if product.b.strides[0] and product.batch > 1 and not product.b_resident:
        moved.append(product.b)
    moved_bytes = sum(array.nbytes for array in moved if isinstance(array, np.ndarray))
    groups = _groups(product, config)
    wanted = min(moved_bytes // LEAST_SLICE_BYTES, groups // (LEAST_GROUPS_PER_UNIT * hardware.compute_units))
    count = max(1, min(wanted, MOST_SLICES))
    if product.batch > 1:
        step = ceil_div(product.batch, count)
        return [(slice(start, start + step), slice(0, None)) for start in range(0, product.batch, step)]
    unit = lcm(config.block_m, product.mask_block if product.masked else 1)
    step = ceil_div(product.m, count * unit) * unit
    return [(slice(0, None), slice(start, start + step)) for start in range(0, product.m, step)]


def splits(k: int, config: GemmConfig) -> int:
    """The work-groups that share the depth of one block."""
    return min(max(config.split_k, ceil_div(k, watchdog.MOST_STEPS)), ceil_div(k, config.block_k))


def _groups(product: Product, config: GemmConfig) -> int:
    per_matrix = ceil_div(product.m, config.block_m) * ceil_div(product.n, config.block_n)
    return product.batch * splits(product.k, config) * per_matrix
