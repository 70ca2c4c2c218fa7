"""Launches kernels/rows.cl, which runs a fused function on whole rows."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from dselect.core.context import note
from dselect.fusion import Fused
from dselect.fusion.program import Structure
from dselect.opencl import checks, programs, source
from dselect.opencl.integers import ceil_div
from dselect.opencl.limits import Hardware
from dselect.opencl.session import Session
from dselect.opencl.workspace import workspace

GPU_THREADS = 128  # to a row: a few warps, so that rows of some hundred elements still fill them
MOST_GPU_GROUPS = 2**20  # far from the 2^32 threads that AMD's hardware counts
LEAST_CORE_ELEMENTS = 2**16  # Waking another core takes as long as this many.


class Form(NamedTuple):
    lanes: int
    threads: int


PLAINEST = Form(lanes=1, threads=1)


def run(queue: cl.CommandQueue, fused: Fused, rows: Any, target: Any, cores: int | None = None) -> None:
    """`target[...] = fused(rows)`, for batches of matrices on the host or the device, which may be one."""
    form = best_form(workspace(queue).hardware, fused)
    try:
        _require(queue, fused, rows.dtype, target.dtype, form)
    except programs.BuildError as error:
        note(f"passed over the row kernel's usual form: {str(error).splitlines()[0]}")
        form = PLAINEST
        _require(queue, fused, rows.dtype, target.dtype, form)
    launch(queue, fused, rows, target, form, cores)


def best_form(hardware: Hardware, fused: Fused) -> Form:
    if hardware.vector_bits:
        return Form(lanes=min(hardware.vector_bits // _real_bits(fused.structure), 16), threads=1)
    most_threads = min(GPU_THREADS, hardware.max_threads, hardware.max_threads_per_axis[0])
    return Form(lanes=1, threads=1 << (most_threads.bit_length() - 1))


@functools.lru_cache(maxsize=256)
def program(structure: Structure, rows: np.dtype[Any], target: np.dtype[Any], form: Form) -> str:
    """OpenCL C that is ready to compile."""
    return "\n".join(
        [
            source.defines(
                STORAGE_BITS=_real_bits(structure), EPILOGUE_WIDTH=form.lanes, ROW_THREADS=form.threads
            ),
            f"#define SOURCE {rows.name}\n#define TARGET {target.name}",
            Fused(structure).row_source("fused", rows, target),
            source.read("dselect.gemm.kernels", "rows.cl"),
        ]
    )


def _real_bits(structure: Structure) -> int:
    return 8 * structure.accumulator.itemsize


def launch(
    queue: cl.CommandQueue, fused: Fused, rows: Any, target: Any, form: Form, cores: int | None = None
) -> None:
    space = workspace(queue)
    kernel = programs.kernel(queue, program(fused.structure, rows.dtype, target.dtype, form), "rows")
    batch, m, length = rows.shape
    groups = MOST_GPU_GROUPS
    if space.hardware.vector_bits:
        groups = min(cores or groups, space.hardware.compute_units, ceil_div(rows.size, LEAST_CORE_ELEMENTS))
    rows_per_group = ceil_div(batch * m, groups)
    with Session(queue) as session:
        written = session.write(target)
        read = written if rows is target else session.read(rows)
        session.launch(
            kernel,
            (ceil_div(batch * m, rows_per_group) * form.threads,),
            (form.threads,),
            *read.arguments,
            *written.arguments[:-1],  # a target's rows are contiguous
            *map(np.int64, (batch, m, length, rows_per_group)),
            *fused.arguments(session.read),
        )


def _require(
    queue: cl.CommandQueue, fused: Fused, rows: np.dtype[Any], target: np.dtype[Any], form: Form
) -> None:
    checks.require(queue, program(fused.structure, rows, target, form), _check, fused, rows, target, form)


def _check(
    queue: cl.CommandQueue, fused: Fused, dtype: np.dtype[Any], target: np.dtype[Any], form: Form
) -> None:
    """Rows that take more than one block of a reduction and end in a ragged vector, plain and strided."""
    shape = 2, 2, (17 * form.lanes * form.threads + 3) * (1 + fused.gated)
    sample = fused.sample(shape)
    z = (np.random.default_rng(0).integers(-16, 48, shape) / 16).astype(dtype)
    z[1] = abs(z[1]) + z.dtype.type(1)  # so that a logarithm or a root does not leave only NaN
    result = np.empty((*shape[:2], fused.result_columns(shape[2])), target)
    for rows in (z, np.asfortranarray(z)):
        result[...] = np.finfo(np.float16).max
        launch(queue, sample, rows, result, form)
        checks.expect_no(sample.mismatches(z, result))
