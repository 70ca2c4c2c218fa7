"""Runs a call, in NumPy or on a queue."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from dselect.attention import host
from dselect.attention.arguments import Call
from dselect.attention.problem import Problem
from dselect.attention.score import Score, record
from dselect.core.context import note
from dselect.fusion import NotFusable
from dselect.fusion.views import conform
from dselect.operations.dtypes import is_bfloat16
from dselect.operations.operands import Operand, empty_result, for_queue, kept

if TYPE_CHECKING:
    import pyopencl as cl


def execute(call: Call, queue: cl.CommandQueue | None = None) -> Any:
    if 0 in call.scores_shape or 0 in call.shape:  # No query sees a key, or there is nothing to return.
        out = np.zeros(call.shape, call.dtype)
    else:
        out = _attend(call, queue)
    return kept(out, "sdpa") if call.keep else out


def _attend(call: Call, queue: cl.CommandQueue | None) -> Any:
    score = None
    if call.score is not None:
        score = record(call.score, call.scores_shape, np.promote_types(call.dtype, np.float32))
        if score.steps is None:
            note("the score function ran in NumPy on all the scores at once, as it is not elementwise")
            queue = None
    if queue is not None and call.q.shape[-1]:
        from dselect.attention.device import runner  # late, as it imports PyOpenCL

        problem = _problem(call, score, queue)
        try:
            runner.attend(queue, problem)
        except NotFusable as reason:
            note(f"it ran in NumPy, as the score function cannot be fused: {reason}")
        else:
            return problem.out
    problem = _problem(call, score, None)
    host.attend(problem)
    return problem.out


def _problem(call: Call, score: Score | None, queue: cl.CommandQueue | None) -> Problem:
    q, k, v = (_readable(operand, call.dtype, queue) for operand in call.operands)
    out: Any = empty_result(queue, call.shape, call.dtype, call.keep)
    if isinstance(out, np.ndarray) and q.shape[:-1] == call.shape[:-1] and not call.keep:
        out = _ordered_like(q, out)
    mask_block = min(call.mask_block, max(q.shape[-2], k.shape[-2]))
    return Problem(q, k, v, out, call.scale, call.causal, call.block_mask, mask_block, score)


def _readable(operand: Operand, result: np.dtype[Any], queue: cl.CommandQueue | None) -> Any:
    """The operand where it lies, if a kernel can read it, or else a copy of the result's dtype."""
    array, dtype = for_queue(queue, operand), operand.dtype
    if not (dtype == result or dtype == np.float16 or is_bfloat16(dtype)):
        return conform(np.asarray(array), result)
    return conform(array, dtype) if isinstance(array, np.ndarray) else array


def _ordered_like(q: Any, out: Any) -> Any:
    """`out`'s memory with q's order of axes, so that heads which were split by a view are joined by one."""
    order = sorted(range(q.ndim - 1), key=lambda axis: -abs(q.strides[axis]))
    if order == sorted(order) or 0 in [q.strides[axis] for axis in order if q.shape[axis] > 1]:
        return out
    order.append(q.ndim - 1)
    return out.reshape([out.shape[axis] for axis in order]).transpose([*map(order.index, range(q.ndim))])
