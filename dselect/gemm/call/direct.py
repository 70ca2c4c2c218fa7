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


def run_plain(call: GemmCall) -> Any:
    """Not for float16, whose loop in NumPy is hundreds of times slower."""
    z = np.matmul(_converted(call.a, call.dtype), _converted(call.b, call.dtype), call.out)
    return Resident.wrap(np.asarray(z)) if call.keep else z


def suits(call: GemmCall) -> bool:
    """Whether `run` can do the call."""
    is_out_simple = call.out is None or call.epilogue is not None  # NumPy's own rules for it are wider
    return call.is_dense and is_out_simple and call.dtype.char in KERNEL_CHARS


def run(call: GemmCall) -> Any:
    if call.prologue is not None:
        call = apply_prologue(call, call.prologue)
    dtype = call.dtype
    real = FLOAT32 if dtype.char == "e" else dtype
    z = np.matmul(_converted(call.a, real), _converted(call.b, real))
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
