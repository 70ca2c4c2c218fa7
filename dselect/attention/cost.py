"""What a scheduler needs to know of a call: how much work it is, and which others cost the same."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from dselect.attention.arguments import AttentionCall
from dselect.operations.functions import function_key
from dselect.operations.masks import mask_key
from dselect.operations.task import SMALL_COST, Prospect

# NumPy's dozen calls take as long as a launch, so the kernel is worth a try sooner than on a product.
LEAST_KERNEL_COST = 1 << 20
# From here on NumPy takes milliseconds more, in its passes over the scores.
CERTAIN_KERNEL_COST = 4 * SMALL_COST
# With fewer queries than this, most of the CPU kernel's lanes are idle.
FEW_QUERIES = 8


class AttentionWork(NamedTuple):
    """Calls whose amounts are zero in different places run different kernels, and are learned apart."""

    float32_flops: float
    float64_flops: float
    scores: float
    scores_through_function: float
    memory_bytes: float


def work(call: AttentionCall) -> AttentionWork:
    scores, is_double = float(call.live_scores), call.dtype.char == "d"
    flops = 2 * scores * (call.q.shape[-1] + call.v.shape[-1])
    return AttentionWork(
        0.0 if is_double else flops,
        flops if is_double else 0.0,
        scores,
        0.0 if call.score is None else scores,
        float(call.elements * call.dtype.itemsize),
    )


def key(call: AttentionCall) -> Hashable:
    """Made of numbers and text alone, so that it can be stored and keeps no argument alive."""
    return *_sizes(call), *_traits(call)


def class_of(call: AttentionCall) -> Hashable:
    """The same with sizes to within a factor of two, so that a growing context still learns."""
    return *map(int.bit_length, _sizes(call)), _traits(call)


def prospect(call: AttentionCall) -> Prospect:
    cost = call.cost
    if cost < LEAST_KERNEL_COST:
        return Prospect.NONE
    is_certain = cost >= CERTAIN_KERNEL_COST and call.q.shape[-2] >= FEW_QUERIES
    return Prospect.CERTAIN if is_certain else Prospect.LIKELY


def _sizes(call: AttentionCall) -> tuple[int, ...]:
    return math.prod(call.shape[:-2]), *call.shape[-2:], *call.k.shape[-2:]


def _traits(call: AttentionCall) -> tuple[Hashable, ...]:
    dtypes = call.q.dtype.char + call.k.dtype.char + call.v.dtype.char
    return (
        dtypes,
        call.causal,
        mask_key(call.block_mask, call.mask_block),
        function_key(call.score),
        call.keep,
    )
