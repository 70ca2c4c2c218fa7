"""What a scheduler needs to know of a call: how much work it is, and which others cost the same."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from dselect.data import Resident
from dselect.gemm.call.arguments import GemmCall
from dselect.operations.dtypes import KERNEL_CHARS, is_bfloat16
from dselect.operations.functions import function_key
from dselect.operations.masks import live_share, mask_key
from dselect.operations.operands import Operand
from dselect.operations.task import SMALL_COST, TINY_COST, Prospect

# Up to this k, an activation's passes over memory take NumPy longer than the product itself.
EPILOGUE_BOUND_K = 256
# Each of these costs NumPy a millisecond or two, so saving it more than pays for reaching a device.
CONVERTED_ELEMENTS = 1 << 19
ACTIVATED_ELEMENTS = 1 << 20
SKIPPED_MULTIPLY_ADDS = 1 << 28


class GemmWork(NamedTuple):
    """Calls whose amounts are zero in different places run different kernels, and are learned apart."""

    half_flops: float  # with a float16 or bfloat16 operand
    float32_flops: float
    float64_flops: float
    other_flops: float
    memory_bytes: float
    fused_elements: float
    out_mask_elements: float
    a_mask_elements: float


def work(call: GemmCall) -> GemmWork:
    size, char = call.sizes.size, "e" if _converted_elements(call) else call.dtype.char
    flops = 2.0 * size * call.sizes.k * _live_share(call)
    elements = size + sum([operand.size for operand in call.operands])
    return GemmWork(
        flops if char == "e" else 0.0,
        flops if char == "f" else 0.0,
        flops if char == "d" else 0.0,
        flops if char not in KERNEL_CHARS else 0.0,
        float(elements * call.dtype.itemsize),
        float((0 if call.epilogue is None else size) + (0 if call.prologue is None else call.a.size)),
        0.0 if call.out_mask is None else float(size),
        0.0 if call.a_mask is None else float(call.a.size),
    )


def key(call: GemmCall) -> Hashable:
    """Made of numbers and text alone, so that it can be stored and keeps no argument alive."""
    sizes = call.sizes
    return math.prod(sizes.batch_shape), sizes.m, sizes.n, sizes.k, *_traits(call)


def class_of(call: GemmCall) -> tuple[Any, ...]:
    """With sizes to within a factor of two, so that a program whose shapes vary still learns."""
    a, b, _, _, _, _, prologue, epilogue, out_mask, a_mask, block, config, keep, dtype, sizes, _ = call
    return (
        sizes.scale, dtype, a.dtype, b.dtype, type(b), config is None, keep,
        None if prologue is None else (getattr(prologue, "__code__", None) or function_key(prologue)),
        None if epilogue is None else (getattr(epilogue, "__code__", None) or function_key(epilogue)),
        None if out_mask is a_mask is None else (mask_key(out_mask, block), mask_key(a_mask, block)),
    )  # fmt: skip


def prospect(call: GemmCall) -> Prospect:
    if call.config is not None:
        return Prospect.REQUIRED
    sizes = call.sizes
    if sizes.cost < TINY_COST or not sizes.size or call.dtype.char not in KERNEL_CHARS:
        return Prospect.NONE
    converted_elements, dead_share = _converted_elements(call), 1 - _live_share(call)
    if sizes.cost >= SMALL_COST and (
        converted_elements >= CONVERTED_ELEMENTS
        or (call.epilogue is not None and sizes.k <= EPILOGUE_BOUND_K and sizes.size >= ACTIVATED_ELEMENTS)
        or (dead_share >= 0.5 and dead_share * sizes.size * sizes.k >= SKIPPED_MULTIPLY_ADDS)
    ):
        return Prospect.CERTAIN
    is_fused = call.epilogue is not None or call.prologue is not None
    if is_fused or converted_elements or not call.is_dense or isinstance(call.b, Resident):
        return Prospect.LIKELY
    return Prospect.EVEN if sizes.cost >= SMALL_COST else Prospect.NONE


def _live_share(call: GemmCall) -> float:
    return 1.0 if call.is_dense else live_share(call.out_mask) * live_share(call.a_mask)


def _converted_elements(call: GemmCall) -> int:
    """Those that NumPy must take from or to half precision, which BLAS lacks."""
    a, b, char = call.a, call.b, call.dtype.char
    if char == "e":
        return a.size + b.size + call.sizes.size
    return a.size * is_bfloat16(a.dtype) + b.size * is_bfloat16(b.dtype) if char == "f" else 0


def _traits(call: GemmCall) -> tuple[Hashable, ...]:
    """All that bears on the time, besides sizes. Stored keys stay valid, as defaults add nothing."""
    traits: tuple[Hashable, ...] = call.dtype.char, _layout(call.a) + _layout(call.b) + "k" * call.keep
    if call.is_plain and call.config is None:
        return traits
    masks = mask_key(call.out_mask, call.mask_block), mask_key(call.a_mask, call.mask_block)
    config = None if call.config is None else repr(call.config)
    traits += (call.c is not None, function_key(call.epilogue), *masks, config)
    return traits if call.prologue is None else (*traits, function_key(call.prologue))


def _layout(operand: Operand) -> str:
    """N or T as in BLAS, then b for a batch, r for a resident and h for bfloat16."""
    is_resident = isinstance(operand, Resident)
    array = operand.host if isinstance(operand, Resident) else operand
    letter = "N" if array is None or array.strides[-1] == array.itemsize else "T"
    return letter + "b" * (operand.ndim > 2) + "r" * is_resident + "h" * is_bfloat16(operand.dtype)
