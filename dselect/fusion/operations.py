"""What a fused function may do, in NumPy and in OpenCL C."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np


class Operation(NamedTuple):
    numpy: Callable[..., Any]
    opencl: str  # an expression of its operands, with the helpers in functions.cl; for a reduction, its kind
    rounds: bool = False  # whether its result can lie between two numbers of its operands' dtype
    # How far a kernel may be from NumPy: our helpers' error, what OpenCL allows a driver, or for a product
    # the rounding that a GPU's compiler drops when it fuses that with an addition.
    ulps: int = 0


def _scipy(name: str, x: Any) -> Any:
    return getattr(import_module("scipy.special"), name)(x)  # installed, or no function could have used it


# In a kernel every value has the accumulator's type, and booleans are 0 and 1.
ELEMENTWISE = {
    "add": Operation(np.add, "{0} + {1}", rounds=True),
    "subtract": Operation(np.subtract, "{0} - {1}", rounds=True),
    "multiply": Operation(np.multiply, "{0} * {1}", rounds=True, ulps=1),
    "divide": Operation(np.divide, "{0} / {1}", rounds=True, ulps=3),
    "reciprocal": Operation(np.reciprocal, "1 / {0}", rounds=True, ulps=3),
    "square": Operation(np.square, "{0} * {0}", rounds=True, ulps=1),
    "cube": Operation(lambda x: x**3, "{0} * {0} * {0}", rounds=True, ulps=2),
    "sqrt": Operation(np.sqrt, "sqrt({0})", rounds=True, ulps=3),
    "power_half": Operation(lambda x: np.power(x, 0.5), "ep_power_half({0})", rounds=True, ulps=3),
    "rsqrt": Operation(lambda x: x**-0.5, "1 / ep_power_half({0})", rounds=True, ulps=6),
    "exp": Operation(np.exp, "ep_exp({0})", rounds=True, ulps=4),
    "expm1": Operation(np.expm1, "ep_expm1({0})", rounds=True, ulps=4),
    "log": Operation(np.log, "ep_log({0})", rounds=True, ulps=4),
    "log1p": Operation(np.log1p, "ep_log1p({0})", rounds=True, ulps=4),
    "sin": Operation(np.sin, "ep_sin({0})", rounds=True, ulps=4),
    "cos": Operation(np.cos, "ep_cos({0})", rounds=True, ulps=4),
    "tanh": Operation(np.tanh, "ep_tanh({0})", rounds=True, ulps=5),
    "erf": Operation(partial(_scipy, "erf"), "ep_erf({0})", rounds=True, ulps=16),
    "expit": Operation(partial(_scipy, "expit"), "1 / (1 + ep_exp(-{0}))", rounds=True, ulps=7),
    "rint": Operation(np.rint, "ep_rint({0})"),
    "astype": Operation(np.asarray, "{0}", rounds=True),
    "full_like": Operation(lambda _, fill: fill, "{1}"),
    "positive": Operation(np.positive, "{0}"),
    "negative": Operation(np.negative, "-{0}"),
    "absolute": Operation(np.absolute, "ep_abs({0})"),
    "fabs": Operation(np.fabs, "ep_abs({0})"),
    "maximum": Operation(np.maximum, "ep_maximum({0}, {1})"),
    "minimum": Operation(np.minimum, "ep_minimum({0}, {1})"),
    "clip": Operation(np.clip, "ep_minimum({2}, ep_maximum({1}, {0}))"),
    "fmax": Operation(np.fmax, "(({0} > {1}) | ({1} != {1})) ? {0} : {1}"),
    "fmin": Operation(np.fmin, "(({0} < {1}) | ({1} != {1})) ? {0} : {1}"),
    "where": Operation(np.where, "{0} != 0 ? {1} : {2}"),
    "less": Operation(np.less, "EP_BOOL({0} < {1})"),
    "less_equal": Operation(np.less_equal, "EP_BOOL({0} <= {1})"),
    "greater": Operation(np.greater, "EP_BOOL({0} > {1})"),
    "greater_equal": Operation(np.greater_equal, "EP_BOOL({0} >= {1})"),
    "equal": Operation(np.equal, "EP_BOOL({0} == {1})"),
    "not_equal": Operation(np.not_equal, "EP_BOOL({0} != {1})"),
    "isnan": Operation(np.isnan, "EP_BOOL({0} != {0})"),
    "isinf": Operation(np.isinf, "EP_BOOL(ep_abs({0}) == INFINITY)"),
    "isfinite": Operation(np.isfinite, "EP_BOOL(ep_abs({0}) < INFINITY)"),
    "logical_not": Operation(np.logical_not, "EP_BOOL({0} == 0)"),
    "logical_and": Operation(np.logical_and, "EP_BOOL(({0} != 0) & ({1} != 0))"),
    "logical_or": Operation(np.logical_or, "EP_BOOL(({0} != 0) | ({1} != 0))"),
    "logical_xor": Operation(np.logical_xor, "EP_BOOL(({0} != 0) ^ ({1} != 0))"),
}

# Along the last axis. The error of a sum is in ulp of the sum of its terms' magnitudes.
REDUCTIONS = {
    "sum": Operation(partial(np.add.reduce, axis=-1, keepdims=True), "EP_SUM", rounds=True, ulps=8),
    "mean": Operation(partial(np.mean, axis=-1, keepdims=True), "EP_MEAN", rounds=True, ulps=11),
    "max": Operation(partial(np.maximum.reduce, axis=-1, keepdims=True), "EP_MAX"),
    "min": Operation(partial(np.minimum.reduce, axis=-1, keepdims=True), "EP_MIN"),
}

OPERATIONS = ELEMENTWISE | REDUCTIONS

# The traced array, and its two column halves.
INPUTS = ("z", "z1", "z2")


class Step(NamedTuple):
    """One value of a program.

    `operation` is a key of OPERATIONS, whose `operands` are earlier steps; or one of INPUTS; or "scalar",
    "per_row" or "array", whose one operand indexes the captured values.
    """

    operation: str
    operands: tuple[int, ...]
    dtype: np.dtype[Any]


def operation_of(ufunc: np.ufunc) -> str | None:
    """The key of ELEMENTWISE that this ufunc is. Its name alone may be that of another library's."""
    name = ufunc.__name__
    owner = sys.modules.get("scipy.special") if name in ("erf", "expit") else np
    return name if name in ELEMENTWISE and ufunc is getattr(owner, name, None) else None


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that a kernel computes in, for arrays of this dtype."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def is_floating(dtype: np.dtype[Any]) -> bool:
    return dtype.char in "efd" or dtype.type.__name__ == "bfloat16"
