"""Products so small that even checking their arguments in full would show in their time."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dselect.gemm.call.execute import checked_result
from dselect.gemm.residency import Resident
from dselect.gemm.views import Array

# A product that NumPy finishes in about the time of a round trip to a device, some 0.2 ms, stays in NumPy.
# The unit is a multiply-add, and reading or writing an element counts as ELEMENT_COST of them.
SMALL_COST = 1 << 25
ELEMENT_COST = 64
# Up to this many multiply-adds, NumPy's float16 loop, which sums in float32, beats converting the operands.
HALF_LOOP_MULTIPLY_ADDS = 512

_REAL = (int, float, np.float32, np.float64)


def is_small(a: Array, b: Array, size: int, k: int) -> bool:
    """Whether the product of `a` and `b`, with `size` elements, is too small for any device to win."""
    return size * k + ELEMENT_COST * (a.size + b.size + size) < SMALL_COST


def multiply(a: Any, b: Any, out: Any, alpha: Any, beta: Any, c: Any, epilogue: Any) -> Any:
    """The result of a small call of the usual kind. For any other, NotImplemented."""
    a = a.array if type(a) is Resident else a
    b = b.array if type(b) is Resident else b
    if type(a) is not np.ndarray or type(b) is not np.ndarray or not a.ndim or not a.size:
        return NotImplemented
    k = a.shape[-1]
    size = a.size * b.size // (k * k)  # at most: batch axes that both have are counted twice
    if a.ndim > 2 and a.shape[:-2] == b.shape[:-2]:
        size //= math.prod(a.shape[:-2])
    if not is_small(a, b, size, k) or type(alpha) not in _REAL or type(beta) not in _REAL:
        return NotImplemented

    dtype = a.dtype
    is_plain = type(alpha) is int and alpha == 1 and beta == 0
    if dtype.char == "e" and (size * k > HALF_LOOP_MULTIPLY_ADDS or not is_plain):
        if out is not None or b.dtype != dtype:
            return NotImplemented
        a, b = a.astype(np.float32), b.astype(np.float32)
    elif is_plain and epilogue is None and (b.dtype.char != "e" or dtype.char == "e"):
        return np.matmul(a, b, out)
    elif out is not None or b.dtype != dtype or dtype.kind != "f":
        return NotImplemented
    if not dtype.isnative or not (epilogue is None or callable(epilogue)):
        return NotImplemented

    z = a @ b
    if alpha != 1:
        z *= float(alpha)
    if beta != 0:
        if type(c) is not np.ndarray or c.dtype != dtype or c.shape != z.shape[z.ndim - c.ndim :]:
            return NotImplemented
        z += c if beta == 1 else np.multiply(c, float(beta), dtype=z.dtype)
    z = z if z.dtype is dtype else z.astype(dtype)
    return z if epilogue is None else checked_result(epilogue(z))
