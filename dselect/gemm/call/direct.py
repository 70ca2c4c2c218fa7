"""A call as one would write it in NumPy: for a plain one, or one so small that fusing would cost more."""

from __future__ import annotations

from typing import Any

import numpy as np

from dselect.data import Resident
from dselect.fusion.views import Array, conform
from dselect.gemm.call.arguments import GemmCall
from dselect.gemm.call.execute import apply_prologue, deliver
from dselect.operations.dtypes import FLOAT32, KERNEL_CHARS
from dselect.operations.functions import call_function
from dselect.operations.operands import Operand, on_host


def suits(call: GemmCall) -> bool:
    """Whether `run` can do the call. It can do a plain one too, unless that is float16 and has `out`."""
    is_out_simple = call.out is None or call.epilogue is not None  # NumPy's own rules for it are wider
    return call.is_dense and is_out_simple and call.dtype.char in KERNEL_CHARS


def run(call: GemmCall) -> Any:
    if call.prologue is not None:
        call = apply_prologue(call, call.prologue)
    dtype = call.dtype
    real = FLOAT32 if dtype.char == "e" else dtype  # NumPy's float16 loop is hundreds of times slower
    a, b = _converted(call.a, real), _converted(call.b, real)
    if call.is_plain and real is dtype:
        z = np.matmul(a, b, call.out)
        return Resident.wrap(np.asarray(z)) if call.keep else z
    z = np.matmul(a, b)
    if call.alpha != 1:
        z *= call.alpha
    if call.c is not None:
        z += on_host(call.c) if call.beta == 1 else np.multiply(on_host(call.c), call.beta, dtype=real)
    z = z if real is dtype else z.astype(dtype)
    return deliver(call, z if call.epilogue is None else call_function("epilogue", call.epilogue, z))


def _converted(operand: Operand, dtype: np.dtype[Any]) -> Array:
    """A resident is converted only once."""
    if isinstance(operand, np.ndarray):
        return operand if operand.dtype is dtype else conform(operand, dtype)
    return on_host(operand.astype(dtype))
