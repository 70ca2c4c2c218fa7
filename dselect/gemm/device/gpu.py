"""Launches the GPU kernel, with transfers that overlap its work.

Arrays are always copied to the device, even to a processor that could read them in place. So the tests
on a CPU driver run the very path that a discrete GPU takes.
"""

from contextlib import ExitStack
from math import lcm
from typing import Any

import numpy as np
import pyopencl as cl

from dselect.fusion import IDENTITY, Fused
from dselect.gemm.config import GemmConfig, GemmDesc, Hardware
from dselect.gemm.device.gpu_operands import Operand, Packed, mask_arguments, schedule
from dselect.gemm.device.gpu_source import check, helper_threads, holds_pairs, reduce_source, source
from dselect.gemm.product import ALL, Product
from dselect.opencl import programs
from dselect.opencl.integers import ceil_div, round_up
from dselect.opencl.staging import StagedSession
from dselect.opencl.workspace import workspace

__all__ = ["PLAINEST", "check", "run", "source"]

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


def run(queue: cl.CommandQueue, product: Product, config: GemmConfig) -> None:
    """Compute `product`, and return when its `out` is filled."""
    space = workspace(queue)
    cuts = slices(product, config, space.hardware)
    copies = queue if len(cuts) == 1 else space.copy_queue
    with ExitStack() as sessions:
        # An operand that is resident, or that every slice needs in full, is packed once.
        first = product.panel(cuts[0][1], ALL, cuts[0][0]) if len(cuts) > 1 else product
        shared = sessions.enter_context(StagedSession(queue, copies))
        a, b = (
            whole.pack(shared) if whole.resident or whole.padded_shape == part.padded_shape else None
            for whole, part in zip(_operands(product, config), _operands(first, config), strict=True)
        )

        previous = None
        for batches, rows in cuts:
            part = product.panel(rows, ALL, batches) if len(cuts) > 1 else product
            session = sessions.enter_context(StagedSession(queue, copies))
            session.follow(shared)
            part_a = a.starting_at(batches.start, rows.start) if a else Operand.a(part, config).pack(session)
            part_b = b.starting_at(batches.start) if b else Operand.b(part, config).pack(session)
            _enqueue(session, part, config, part_a, part_b)
            # The slice before is downloaded only now, so the device has this one to work on meanwhile.
            if previous is not None:
                previous.finish()
            previous = session


def _operands(product: Product, config: GemmConfig) -> tuple[Operand, Operand]:
    return Operand.a(product, config), Operand.b(product, config)


def slices(product: Product, config: GemmConfig, hardware: Hardware) -> list[tuple[slice, slice]]:
    """The batches and rows of each slice: a batch is cut between its matrices, and a matrix between rows."""
    moved_bytes = product.out.nbytes + (0 if product.a_resident else product.a.nbytes)
    if product.b.strides[0] and product.batch > 1 and not product.b_resident:
        moved_bytes += product.b.nbytes
    groups = _groups(product, config)
    wanted = min(moved_bytes // LEAST_SLICE_BYTES, groups // (LEAST_GROUPS_PER_UNIT * hardware.compute_units))
    count = max(1, min(wanted, MOST_SLICES))
    if product.batch > 1:
        step = ceil_div(product.batch, count)
        return [(slice(start, start + step), slice(0, None)) for start in range(0, product.batch, step)]
    unit = lcm(config.block_m, product.mask_block if product.masked else 1)
    step = ceil_div(product.m, count * unit) * unit
    return [(slice(0, None), slice(start, start + step)) for start in range(0, product.m, step)]


def _splits(product: Product, config: GemmConfig) -> int:
    return min(config.split_k, ceil_div(product.k, config.block_k))


def _groups(product: Product, config: GemmConfig) -> int:
    per_matrix = ceil_div(product.m, config.block_m) * ceil_div(product.n, config.block_n)
    return product.batch * _splits(product, config) * per_matrix


def _enqueue(session: StagedSession, product: Product, config: GemmConfig, a: Packed, b: Packed) -> None:
    splits = _splits(product, config)
    fused = product.epilogue or IDENTITY
    real = np.promote_types(product.dtype, np.float32)
    threads = config.threads_m * config.threads_n
    work = [*a.arguments, *b.arguments, np.uint32(a.padded_depth)]
    work += [session.read(schedule(product, config)).buffer, np.uint32(splits)]
    output = _output_arguments(session, product, real) + fused.arguments(session.read)

    def launch_gemm(dtype: np.dtype[Any], epilogue: Fused, arguments: list[Any]) -> None:
        desc = GemmDesc(product.m, product.n, product.k, dtype, session.workspace.hardware)
        kernel = programs.kernel(session.queue, source(desc, config, epilogue), "gemm")
        session.launch(kernel, (_groups(product, config) * threads,), (threads,), *work, *arguments)

    if splits == 1 and (not fused.gated or holds_pairs(config)):
        launch_gemm(product.dtype, fused, output)
    else:  # No thread has all that a result needs, so the plain kernel leaves bare sums for a second one.
        partials = session.scratch(product.batch * splits * product.m * product.n * real.itemsize)
        bare = [partials, np.uint32(product.m), np.uint32(product.n), real.type(1), real.type(0), *_NO_C]
        launch_gemm(real, IDENTITY, bare + mask_arguments(session, None, 1))
        helpers = helper_threads(session.workspace.hardware)
        session.launch(
            programs.kernel(session.queue, reduce_source(product.dtype.itemsize, helpers, fused), "reduce"),
            (round_up(product.out.size, helpers),),
            (helpers,),
            *(partials, np.uint32(product.batch), np.uint32(splits), *output),
        )
    session.queue.flush()  # The host turns to copying now, and the kernels must start without it.


def _output_arguments(session: StagedSession, product: Product, real: np.dtype[Any]) -> list[Any]:
    """The arguments for OUTPUT_PARAMS in kernels/gpu_store.cl."""
    return [
        session.write(product.out).buffer,
        np.uint32(product.m),
        np.uint32(product.n_out),
        real.type(product.alpha),
        real.type(product.beta),
        *(_NO_C if product.c is None else session.read(product.c).arguments),
        *mask_arguments(session, product.out_mask, product.mask_block),
    ]
