"""What an epilogue may do, in NumPy and in OpenCL C."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Operation(NamedTuple):
    numpy: Callable[..., Any]
    opencl: str  # an expression of its operands; epilogue.cl has the helpers
    rounds: bool = False  # whether float16 operands can give a value between two float16 numbers


# In a kernel every value has the accumulator's type, and booleans are 0 and 1.
OPERATIONS = {
    "add": Operation(np.add, "{0} + {1}", rounds=True),
    "subtract": Operation(np.subtract, "{0} - {1}", rounds=True),
    "multiply": Operation(np.multiply, "{0} * {1}", rounds=True),
    "divide": Operation(np.divide, "{0} / {1}", rounds=True),
    "reciprocal": Operation(np.reciprocal, "1 / {0}", rounds=True),
    "square": Operation(np.square, "{0} * {0}", rounds=True),
    "cube": Operation(lambda x: x**3, "{0} * {0} * {0}", rounds=True),
    "sqrt": Operation(np.sqrt, "sqrt({0})", rounds=True),
    "exp": Operation(np.exp, "ep_exp({0})", rounds=True),
    "tanh": Operation(np.tanh, "ep_tanh({0})", rounds=True),
    "astype": Operation(np.asarray, "{0}", rounds=True),
    "positive": Operation(np.positive, "{0}"),
    "negative": Operation(np.negative, "-{0}"),
    "absolute": Operation(np.absolute, "ep_abs({0})"),
    "fabs": Operation(np.fabs, "ep_abs({0})"),
    "maximum": Operation(np.maximum, "(({0} > {1}) | ({0} != {0})) ? {0} : {1}"),
    "minimum": Operation(np.minimum, "(({0} < {1}) | ({0} != {0})) ? {0} : {1}"),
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


class Step(NamedTuple):
    """One value of the program.

    `operation` is a key of OPERATIONS, whose `operands` are earlier steps; or "z" or "z2", the product or
    its column halves; or "scalar", "per_row" or "array", whose one operand indexes the captured values.
    """

    operation: str
    operands: tuple[int, ...]
    dtype: str
