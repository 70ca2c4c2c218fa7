"""Attention through PyTorch: its fused kernel where that fits, and otherwise a band of queries at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from dselect.attention import execute as numpy_form
from dselect.attention.arguments import AttentionCall
from dselect.attention.score import record
from dselect.backends.torch.space import TorchSpace, torch_dtype
from dselect.core.context import note
from dselect.fusion import Fused, NotFusable
from dselect.fusion.operations import accumulator
from dselect.fusion.views import Array
from dselect.operations import pytorch

# The scores of a band, in elements. That is work enough to hide a GPU's launches.
BAND_ELEMENTS = 1 << 22
# Under a block mask, a band that is taller than this computes too many dead blocks.
MASKED_BAND_ROWS = 128
# PyTorch's fused kernels want rows of whole 16-byte vectors. Without them it stores all the scores.
DEPTH_MULTIPLE = 8


@pytorch.on_device
def execute(space: TorchSpace, call: AttentionCall) -> Any:
    if 0 in (*call.scores_shape, *call.shape, call.q.shape[-1]):
        return numpy_form.execute(call)
    try:
        score = _traced_score(call)
    except NotFusable as reason:
        note(f"it ran in NumPy, as the score function cannot run on the device: {reason}")
        return numpy_form.execute(call)
    sums = torch_dtype(accumulator(call.dtype))
    q, k, v = (pytorch.tensor(space, operand).to(sums) for operand in call.operands)
    if not (q.sum() + k.sum() + v.sum()).isfinite():
        note("it ran in NumPy, as PyTorch would let a NaN or infinity reach queries that do not see its key")
        return numpy_form.execute(call)

    has_kernel = space.is_host or (space.resource.type == "cuda" and sums == torch.float32)
    if has_kernel and score is None and call.block_mask is None:
        out = _in_one_kernel(call, q * call.scale, k, v)  # PyTorch would scale after an overflow.
    else:
        out = _in_bands(space, call, score, q, k, v)
    out = out.to(torch_dtype(call.dtype))
    return pytorch.kept(space, out, "sdpa") if call.keep else pytorch.downloaded(space, out)


def _traced_score(call: AttentionCall) -> Fused | None:
    if call.score is None:
        return None
    dtype = accumulator(call.dtype)
    score = record(call.score, call.scores_shape, dtype)
    if score.steps is None:
        raise NotFusable("it is not elementwise")
    return score.traced(call.scores_shape, dtype)


def _in_one_kernel(call: AttentionCall, *operands: torch.Tensor) -> torch.Tensor:
    batch = call.shape[:-2]
    depth = DEPTH_MULTIPLE * math.ceil(max(each.shape[-1] for each in operands) / DEPTH_MULTIPLE)
    padded = (
        each if each.shape[-1] == depth else pad(each, (0, depth - each.shape[-1])) for each in operands
    )
    q, k, v = (each.contiguous().expand(*batch, -1, -1).reshape(1, -1, *each.shape[-2:]) for each in padded)
    out = scaled_dot_product_attention(q, k, v, is_causal=call.causal, scale=1.0)
    return out[..., : call.shape[-1]].reshape(call.shape)


def _in_bands(
    space: TorchSpace,
    call: AttentionCall,
    score: Fused | None,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
) -> torch.Tensor:
    out = q.new_zeros(call.shape)
    q = q.expand(*call.shape[:-1], -1)
    captured = [] if score is None else pytorch.captured(space, score)
    for rows, columns in _bands(call):
        queries = slice(rows[0], rows[-1] + 1)
        keys = slice(len(columns)) if columns[-1] < len(columns) else space.upload(columns)
        scores = (q[..., queries, :] * call.scale) @ k[..., keys, :].mT
        if score is not None:
            parts = [each[..., queries, :][..., keys] if each.ndim else each for each in captured]
            scores = pytorch.apply(score, scores, parts)
        if call.causal:
            scores = scores.masked_fill(space.upload(columns) > space.upload(rows)[:, None], -math.inf)
        if call.block_mask is not None:
            live = pytorch.live_elements(space, call.block_mask, call.mask_block, rows, columns)
            scores = scores.masked_fill(~live, -math.inf)
        sees_no_key = scores.amax(dim=-1, keepdim=True) == -math.inf
        out[..., queries, :] = (scores.softmax(dim=-1) @ v[..., keys, :]).masked_fill_(sees_no_key, 0)
    return out


def _bands(call: AttentionCall) -> Iterator[tuple[Array, Array]]:
    """Runs of queries, each with the keys that any of them sees in any head."""
    *batch, queries, keys = call.scores_shape
    mask, block = call.block_mask, call.mask_block
    height = max(1, BAND_ELEMENTS // (math.prod(batch) * keys))
    if mask is not None:
        height = min(height, block * math.ceil(MASKED_BAND_ROWS / block))
    for first in range(0, queries, height):
        rows = np.arange(first, min(first + height, queries))
        columns = np.arange(min(keys, rows[-1] + 1) if call.causal else keys)
        if mask is not None:
            live: Any = (
                mask[..., first // block : rows[-1] // block + 1, :].reshape(-1, mask.shape[-1]).any(axis=0)
            )
            columns = columns[live[columns // block]]
        if columns.size:
            yield rows, columns
