"""Runs a call, in NumPy or on a queue."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from dselect.attention import host
from dselect.attention.arguments import AttentionCall, Shape
from dselect.attention.problem import Problem
from dselect.attention.score import Score, record
from dselect.core.context import note
from dselect.fusion import NotFusable
from dselect.fusion.views import conform
from dselect.operations.dtypes import is_bfloat16
from dselect.operations.operands import empty_result, kept, on_host, uploaded_once

if TYPE_CHECKING:
    import pyopencl as cl


def execute(call: AttentionCall, queue: cl.CommandQueue | None = None) -> Any:
    if 0 in call.shape or not call.k.shape[-2]:  # No query sees a key, or there is nothing to return.
        out = np.zeros(call.shape, call.dtype)
    else:
        out = _attend(call, queue)
    return kept(out, "sdpa") if call.keep else out


def _attend(call: AttentionCall, queue: cl.CommandQueue | None) -> Any:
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
            runner.attend(queue, problem.with_heads_as_queries())
        except NotFusable as reason:
            note(f"it ran in NumPy, as the score function cannot be fused: {reason}")
        else:
            return problem.out
    problem = _problem(call, score, None)
    host.attend(problem.with_heads_as_queries())
    return problem.out


def _problem(call: AttentionCall, score: Score | None, queue: cl.CommandQueue | None) -> Problem:
    dtype, shape = call.dtype, call.shape
    q, k, v = map(on_host, call.operands) if queue is None else _readable(call, queue)
    out: Any = empty_result(queue, shape, dtype, call.keep)
    if not call.keep and (strides := _strides_like(q.shape, q.strides, shape, dtype.itemsize)):
        out = np.ndarray(shape, dtype, out, 0, strides)
    mask_block = min(call.mask_block, max(q.shape[-2], k.shape[-2]))
    return Problem(q, k, v, out, call.scale, call.causal, call.block_mask, mask_block, score)


def _readable(call: AttentionCall, queue: cl.CommandQueue) -> Iterator[Any]:
    """Each operand as it is if a kernel can read it, or else a copy of the result's dtype."""
    for operand in call.operands:
        dtype = operand.dtype
        if not (dtype == call.dtype or dtype == np.float16 or is_bfloat16(dtype)):
            yield conform(on_host(operand), call.dtype)
        elif isinstance(operand, np.ndarray):
            yield conform(operand, dtype)
        else:
            yield uploaded_once(queue, operand, call.elements * call.dtype.itemsize)


@lru_cache(maxsize=256)
def _strides_like(q_shape: Shape, q_strides: Shape, shape: Shape, itemsize: int) -> Shape | None:
    """A result's, with its axes in q's order if that is not the usual one.

    Heads that were split by a view can then be joined by one.
    """
    axes = [axis for axis, size in enumerate(shape[:-1]) if size > 1]
    if q_shape[:-1] != shape[:-1] or not all(q_strides[axis] for axis in axes):
        return None
    order = sorted(axes, key=lambda axis: -abs(q_strides[axis]))
    strides, step = [itemsize] * len(shape), itemsize * shape[-1]
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return None if order == axes else tuple(strides)
