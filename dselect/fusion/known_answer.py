"""What a kernel's result for a fused function should be, so that a newly built program can be checked.

No one tolerance suits every function: `rint(exp(z))` turns an ulp into a whole unit. So the function runs
in NumPy several times, with each inexact step pushed as far as a kernel may be off, and the spread of
those results is the tolerance of each element.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dselect.fusion.operations import OPERATIONS, REDUCTIONS, Step
from dselect.fusion.views import Array

Adjust = Callable[[Step, list[Array], Array], Array]

TRIALS = 24  # The directions are random, so a jump within reach is missed once in millions.
MARGIN = 4  # for errors of several steps that line up as in no trial

_LEAST_NORMAL = float(np.finfo(np.float32).smallest_normal)


def sample_values(steps: tuple[Step, ...], shape: tuple[int, ...], real: np.dtype[Any]) -> tuple[Any, ...]:
    """Captured values that every dtype holds exactly. Scalars rise, so that a clip leaves something."""
    random = np.random.default_rng(0)
    values: list[Any] = []
    for operation, _, dtype in steps:
        if operation == "scalar":
            values.append(real.type(dtype.type(0.5 + len(values) / 4)))
        elif operation in ("array", "per_row"):
            eighths = random.integers(1, 16, shape if operation == "array" else (*shape[:-1], 1))
            array = eighths % 3 > 0 if dtype.kind == "b" else (eighths / 8).astype(dtype)
            values.append(np.broadcast_to(array, shape))
    return tuple(values)


def mismatches(run: Callable[[Adjust], Array], result: Array) -> NDArray[np.bool_]:
    push = partial(_push, np.random.default_rng(0))
    with np.errstate(all="ignore"):
        given = result.astype(float)
        exact = trial = run(lambda step, operands, value: value).astype(result.dtype).astype(float)
        is_wrong = np.ones(exact.shape, bool)
        for _ in range(TRIALS):
            is_same = (given == trial) | (np.isnan(given) & np.isnan(trial))
            is_close = np.abs(given - exact) <= MARGIN * np.abs(trial - exact) + _LEAST_NORMAL
            # On the edge of overflow, or of a function's domain, any result may be right.
            is_on_edge = np.isfinite(trial) != np.isfinite(exact)
            is_wrong &= ~(is_same | (is_close & np.isfinite(exact)) | is_on_edge)
            if not is_wrong.any():
                break
            trial = run(push).astype(result.dtype).astype(float)
    return is_wrong


def _push(random: np.random.Generator, step: Step, operands: list[Array], value: Array) -> Array:
    if step.dtype.kind == "b":
        return value
    operation, pushed = OPERATIONS[step.operation], np.asarray(value, float)
    signs = random.choice([-1.0, 1.0], pushed.shape)
    if operation.ulps:
        size = np.abs(pushed)
        if step.operation in REDUCTIONS:
            size = operation.numpy(np.abs(operands[0].astype(float)))
        pushed = pushed + signs * np.nan_to_num(_error(step.dtype, operation.ulps, size), posinf=0)
    # A GPU may flush subnormal numbers to zero, and which zero wins a tie varies within NumPy itself.
    is_flushed = (np.abs(pushed) < _LEAST_NORMAL) & (random.random(pushed.shape) < 2 / 3)
    return np.where(is_flushed, 0 * signs, pushed)


def _error(dtype: np.dtype[Any], ulps: int, size: Array) -> Array:
    if dtype.itemsize > 2:
        return np.asarray(size * ulps * float(np.finfo(dtype).eps))
    # Kernels work on 16-bit types in float32, so there they can only round the other way.
    return np.maximum(size * 2.0**-10, 2.0**-24 * (size > 0)) if dtype == np.float16 else size * 2.0**-7
