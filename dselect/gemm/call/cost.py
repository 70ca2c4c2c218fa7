"""What a scheduler needs to know of a call: how much work it is, and which others cost the same."""

from __future__ import annotations

import math
import zlib
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from dselect.core.keys import launcher_name, unwrap
from dselect.fusion import Fused
from dselect.gemm.call.arguments import Call, Epilogue
from dselect.gemm.views import Array, Mask

# Masks whose live shares are within a fifth of each other share a key.
LIVE_STEPS_PER_DOUBLING = 4
# Up to this k, an activation's passes over memory take NumPy longer than the product itself.
EPILOGUE_BOUND_K = 256
# Each of these costs NumPy a millisecond or two, so saving it more than pays for reaching a device.
CONVERTED_ELEMENTS = 1 << 19
ACTIVATED_ELEMENTS = 1 << 20
SKIPPED_MULTIPLY_ADDS = 1 << 28


class Work(NamedTuple):
    """Calls whose amounts are zero in different places run different kernels, and are learned apart."""

    float16_flops: float
    float32_flops: float
    float64_flops: float
    other_flops: float
    memory_bytes: float
    epilogue_elements: float
    out_mask_elements: float
    a_mask_elements: float

    @property
    def suits_numpy(self) -> bool:
        """Whether it is BLAS's own job, which leaves a kernel on the same processor little to win."""
        return not any(
            (self.float16_flops, self.epilogue_elements, self.out_mask_elements, self.a_mask_elements)
        )


def work(call: Call) -> Work:
    size, char = call.size, call.dtype.char
    flops = 2.0 * size * call.k * _live_share(call.out_mask) * _live_share(call.a_mask)
    elements = call.a.size + call.b.size + size + (0 if call.c is None else call.c.size)
    return Work(
        flops if char == "e" else 0.0,
        flops if char == "f" else 0.0,
        flops if char == "d" else 0.0,
        flops if char not in "efd" else 0.0,
        float(elements * call.dtype.itemsize),
        0.0 if call.epilogue is None else float(size),
        0.0 if call.out_mask is None else float(size),
        0.0 if call.a_mask is None else float(call.a.size),
    )


def suits_kernel(call: Call) -> bool:
    """Whether a kernel should win clearly, by doing much less than NumPy would."""
    size, dead_share = call.size, 1 - _live_share(call.out_mask) * _live_share(call.a_mask)
    return (
        (call.dtype.char == "e" and call.a.size + call.b.size + size >= CONVERTED_ELEMENTS)
        or (call.epilogue is not None and call.k <= EPILOGUE_BOUND_K and size >= ACTIVATED_ELEMENTS)
        or (dead_share >= 0.5 and dead_share * size * call.k >= SKIPPED_MULTIPLY_ADDS)
    )


def key(call: Call) -> Hashable:
    """Made of numbers and text alone, so that it can be stored and keeps no argument alive."""
    shape = math.prod(call.batch_shape), call.m, call.n, call.k, call.dtype.char
    layout = _layout(call.a, call.a_resident is not None) + _layout(call.b, call.b_resident is not None)
    if call.is_plain and call.config is None:
        return *shape, layout
    masks = _mask_key(call.out_mask, call.mask_block), _mask_key(call.a_mask, call.mask_block)
    config = None if call.config is None else repr(call.config)
    return *shape, layout, call.c is not None, _epilogue_key(call.epilogue), *masks, config


def _live_share(mask: Mask | None) -> float:
    """Never zero, which would read as another kernel."""
    return 1.0 if mask is None or not mask.size else max(1, int(np.count_nonzero(mask))) / mask.size


def _layout(operand: Array, is_resident: bool) -> str:
    """N or T as in BLAS, then b for a batch and r for a resident."""
    letter = "N" if operand.strides[-1] == operand.itemsize else "T"
    return letter + "b" * (operand.ndim > 2) + "r" * is_resident


def _mask_key(mask: Mask | None, block: int) -> Hashable:
    return None if mask is None else (block, round(LIVE_STEPS_PER_DOUBLING * math.log2(_live_share(mask))))


def _epilogue_key(epilogue: Epilogue | None) -> Hashable:
    """Tracing would tell more, but an epilogue is called only when its product runs."""
    if epilogue is None:
        return None
    if isinstance(epilogue, Fused):
        return " ".join(step.operation for step in epilogue.steps)
    code = getattr(unwrap(epilogue)[0], "__code__", None)
    if code is None:
        return launcher_name(epilogue)
    return code.co_qualname, code.co_firstlineno, zlib.crc32(code.co_code + " ".join(code.co_names).encode())
