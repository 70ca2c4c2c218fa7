"""Runs attention on a queue: chooses the tiles, and recovers from what can be recovered from."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from typing import Any

import pyopencl as cl

from dselect.attention.device import known_answer
from dselect.attention.device.launch import Launch
from dselect.attention.device.source import FusedScore, fuse, source
from dselect.attention.heuristic import CpuTiles, Sizes, Tiles, ranked_tiles
from dselect.attention.problem import Problem
from dselect.core.context import note
from dselect.core.errors import DeviceError
from dselect.fusion import Fused
from dselect.fusion.views import compact
from dselect.opencl import checks, queues
from dselect.opencl.programs import BuildError
from dselect.opencl.scratch import free_scratch
from dselect.opencl.session import CommandError, is_out_of_memory
from dselect.opencl.space import space_of
from dselect.opencl.view import DeviceView
from dselect.opencl.workspace import usable, workspace

MOST_LAUNCHES = 256  # Kept per device. A growing context makes a new kind with each call.

_log = logging.getLogger("dselect.attention")


def attend(queue: cl.CommandQueue, problem: Problem) -> None:
    """Fill `problem.out`, and return when it is done.

    Raises `NotFusable`, before any work, for a score function that kernels cannot run. Faults raise
    `DeviceError`.
    """
    if (stand_in := usable(queue)) is not queue:
        queue.finish()  # The call keeps its place behind what the caller has enqueued.
        queue = stand_in
    space = workspace(queue)
    launches: dict[object, Launch] = space.attached.setdefault(__name__, {})
    score = fuse(problem, space.hardware.family == "cpu")
    kind = _kind(problem, score)
    try:
        try:
            if launch := launches.get(kind):
                launch(queue, problem, score.fused)
                note(f"ran {launch.tiles}")
            elif launch := _run_afresh(queue, problem, math.inf):
                if len(launches) >= MOST_LAUNCHES:
                    launches.clear()
                launches[kind] = launch
        except (cl.Error, CommandError) as error:
            launches.clear()
            if not is_out_of_memory(error) or (queue := queues.repair(queue)).context != space.context:
                raise
            note("the device ran out of memory, so its cached buffers and resident operands were freed")
            free_scratch(space)
            space_of(queue).free_memory()
            _run_afresh(queue, problem, _host_bytes(problem, score.fused) / 4)
    except cl.Error as error:
        raise DeviceError(f"attention does not launch on {space.device.name!r}: {error}") from error


def _kind(problem: Problem, score: FusedScore) -> tuple[object, ...]:
    arrays = problem.q, problem.k, problem.v, problem.out, problem.mask, *score.fused.arrays
    layouts = [
        None if each is None else (type(each), each.shape, each.strides, each.dtype) for each in arrays
    ]
    return *layouts, problem.mask_block, score.fused.structure, score.is_transposed


def _run_afresh(queue: cl.CommandQueue, problem: Problem, limit_bytes: float) -> Launch | None:
    """Returns the launch, if problems of this kind need nothing else."""
    space = workspace(queue)
    ranked = ranked_tiles(space.hardware, _sizes(problem))
    queue, tiles, score, program = _first_that_works(queue, problem, ranked)
    limit_bytes = min(limit_bytes, space.largest_buffer_bytes - space.alignment_bytes, space.memory_bytes / 2)
    parts = list(_parts(problem, score.fused, limit_bytes))
    for part, fused in parts:
        launch = Launch(space, part, tiles, program)
        launch(queue, part, fused)
    if len(parts) > 1:
        note(f"ran {tiles}, on {len(parts)} groups of heads in turn to fit the device's memory")
        return None
    note(f"ran {tiles}")
    return launch if tiles is ranked[0] else None


def _first_that_works(
    queue: cl.CommandQueue, problem: Problem, ranked: tuple[Tiles, ...]
) -> tuple[cl.CommandQueue, Tiles, FusedScore, str]:
    """Tiles whose program fails to build, to launch or to pass its check give way to the next."""
    space = workspace(queue)
    dtypes = problem.q.dtype, problem.k.dtype, problem.v.dtype, problem.out.dtype
    for tiles in ranked:
        score = fuse(problem, isinstance(tiles, CpuTiles))
        program = source(tiles, dtypes, score)
        if tiles is not ranked[-1] and (reason := space.suspensions.sit_out(program)):
            note(f"passed over {tiles}: {reason}")
            continue
        try:
            checks.require(queue, program, known_answer.check, tiles, dtypes, score, program)
        except (BuildError, CommandError, cl.Error) as error:
            reason = str(error).splitlines()[0]
            if tiles is ranked[-1] or (queue := queues.repair(queue)).context != space.context:
                raise DeviceError(f"no attention kernel works on {space.device.name!r}: {error}") from error
            note(f"passed over {tiles}: {reason}")
            if space.suspensions.suspend(program, reason):
                _log.warning("%s failed, so another is tried: %s", tiles, error)
        else:
            break
    return queue, tiles, score, program


def _parts(problem: Problem, score: Fused, limit_bytes: float) -> Iterator[tuple[Problem, Fused]]:
    """The problem, in as few groups of heads as keep each one's host arrays within the limit."""
    shape = problem.out.shape
    if _host_bytes(problem, score) <= limit_bytes or math.prod(shape[:-2]) == 1:
        yield problem, score
        return
    axis = next(axis for axis in range(-len(shape), -2) if shape[axis] > 1)
    for half in slice(shape[axis] // 2), slice(shape[axis] // 2, None):

        def cut(array: Any, half: slice = half) -> Any:
            varies = array is not None and array.ndim >= -axis and array.shape[axis] > 1
            return array[(..., half, *[slice(None)] * (-axis - 1))] if varies else array

        part = problem._replace(
            **{name: cut(getattr(problem, name)) for name in ("q", "k", "v", "out", "mask")}
        )
        yield from _parts(part, score.map_arrays(cut), limit_bytes)


def _host_bytes(problem: Problem, score: Fused) -> int:
    arrays = problem.q, problem.k, problem.v, problem.out, *score.arrays
    return sum([compact(array).nbytes for array in arrays if not isinstance(array, DeviceView)])


def _sizes(problem: Problem) -> Sizes:
    *batch, queries, value_depth = problem.out.shape
    mask_block = 0 if problem.mask is None else problem.mask_block
    return Sizes(
        math.prod(batch), queries, problem.q.shape[-1], value_depth, problem.sum_dtype.itemsize, mask_block
    )
