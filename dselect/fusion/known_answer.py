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

TRIALS = 24  # The directions are random, so a jump within reach is missed once in 2^24.
MARGIN = 4  # for errors of several steps that line up as in no trial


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
    with np.errstate(all="ignore"):
        exact = run(lambda step, operands, value: value)
        push = partial(_push, np.random.default_rng(0))
        trials = np.array([exact, *(run(push) for _ in range(TRIALS))]).astype(result.dtype).astype(float)
        result = result.astype(float)
        spread = np.abs(trials - trials[0]).max(axis=0)
        # A GPU may flush subnormal numbers to zero.
        is_close = np.abs(result - trials[0]) <= MARGIN * spread + np.finfo(np.float32).smallest_normal
        is_same = (result == trials) | (np.isnan(result) & np.isnan(trials))
        # On the edge of overflow, or of a function's domain, any result may be right.
        is_on_edge = np.isfinite(trials).any(axis=0) & ~np.isfinite(trials).all(axis=0)
    return np.asarray(~(is_close | is_same.any(axis=0) | is_on_edge))


def _push(random: np.random.Generator, step: Step, operands: list[Array], value: Array) -> Array:
    operation = OPERATIONS[step.operation]
    if not operation.ulps:
        return value
    size = operation.numpy(np.abs(operands[0])) if step.operation in REDUCTIONS else np.abs(value)
    # Kernels work on 16-bit types in float32, so there they can only round the other way.
    relative = operation.ulps * np.finfo(step.dtype).eps if step.dtype.itemsize > 2 else _spacing(step.dtype)
    error = np.nan_to_num(np.asarray(size, float) * relative, posinf=0)
    if step.dtype == np.float16:
        error = np.maximum(error, np.finfo(np.float16).smallest_subnormal * (error > 0))
    return np.asarray(np.asarray(value, float) + error * random.choice([-1, 1], np.shape(value)))


def _spacing(dtype: np.dtype[Any]) -> float:
    return 2.0**-10 if dtype == np.float16 else 2.0**-7
