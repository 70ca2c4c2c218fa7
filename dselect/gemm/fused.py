"""An epilogue as a straight-line program, which runs inside a kernel or on a panel in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from dselect.gemm.views import Array

Upload = Callable[[Array], tuple[Any, int, tuple[int, ...]]]


class Operation(NamedTuple):
    numpy: Callable[..., Any]
    opencl: str  # an expression of its operands; kernels/epilogue.cl has the helpers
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

_C_TYPES = {"bool": "uchar", "float16": "half", "float32": "float", "float64": "double"}


class Step(NamedTuple):
    """One value of the program.

    `operation` is a key of OPERATIONS, whose `operands` are earlier steps; or "z" or "z2", the product or
    its column halves; or "scalar", "per_row" or "array", whose one operand indexes the captured values.
    """

    operation: str
    operands: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, eq=False)
class Fused:
    """A traced epilogue. Its last step is the result.

    `steps` is its structure, and all that `source` depends on. `values` is what it captured: scalars of
    the accumulator's type, and arrays broadcast to the shape of the result.
    """

    steps: tuple[Step, ...]
    values: tuple[Any, ...] = ()
    gated: bool = False

    @property
    def arrays(self) -> list[Array]:
        return [value for value in self.values if isinstance(value, np.ndarray)]

    @property
    def source(self) -> str:
        """OpenCL C to put before a kernel; kernels/epilogue.cl says what it needs and defines."""
        return _render(self.steps, self.gated)

    def arguments(self, upload: Upload) -> list[Any]:
        """The kernel arguments for EPILOGUE_PARAMS.

        `upload(array)` gives a buffer, the offset of the first element and the three strides, in elements.
        The arrays may be boolean, and need not have the product's dtype.
        """
        arguments: list[Any] = []
        for value in self.values:
            if isinstance(value, np.ndarray):
                buffer, offset, strides = upload(value)
                arguments += [buffer, np.int64(offset), *map(np.int64, strides)]
            else:
                arguments.append(value)
        return arguments

    def map_arrays(self, view: Callable[[Array], Array]) -> Fused:
        """The same program on other views of its arrays."""
        return replace(self, values=tuple(view(v) if isinstance(v, np.ndarray) else v for v in self.values))

    def __call__(self, z: Array) -> Array:
        """Run the program in NumPy. The result may be `z` itself, or a view of it."""
        half = z.shape[-1] // 2
        inputs = {"z": z[..., :half], "z2": z[..., half:]} if self.gated else {"z": z}
        results: list[Array] = []
        for operation, operands, dtype in self.steps:
            if operation in OPERATIONS:
                result = OPERATIONS[operation].numpy(*[results[i] for i in operands])
            else:
                result = self.values[operands[0]] if operands else inputs[operation]
            results.append(np.asarray(result, dtype))
        return results[-1]


# With no dtype it rounds nothing: the store that follows does.
IDENTITY = Fused((Step("z", (), ""),))


@lru_cache(maxsize=256)
def _render(steps: tuple[Step, ...], gated: bool) -> str:
    parameters: list[tuple[str, str]] = []
    body = []
    for index, (operation, operands, dtype) in enumerate(steps):
        rounds = False
        if operation in OPERATIONS:
            expression = OPERATIONS[operation].opencl.format(*[f"v{i}" for i in operands])
            rounds = OPERATIONS[operation].rounds
        elif not operands:
            expression, rounds = operation, True
        elif operation == "scalar":
            name = f"ep_scalar{operands[0]}"
            parameters.append(("const ep_real", name))
            expression = f"(ep_vector)({name})"
        else:
            name, element = f"ep_array{operands[0]}", _C_TYPES[dtype]
            parameters.append((f"__global const {element} *", name))
            parameters += [("const long", f"{name}_{part}") for part in ("offset", "batch", "row", "column")]
            expression = f"EP_{operation.upper()}({element}, {name})"
        if rounds and dtype == "float16":
            expression = f"ep_round_to_half({expression})"
        # A statement per step, so that the compiler contracts no pair that NumPy rounds separately.
        body.append(f"    const ep_vector v{index} = {expression};")
    return "\n".join(
        [
            resources.files("dselect.gemm").joinpath("kernels/epilogue.cl").read_text(encoding="utf-8"),
            f"#define GATED {int(gated)}",
            "#define EPILOGUE_PARAMS " + "".join(f", {kind} {name}" for kind, name in parameters),
            "#define EPILOGUE_ARGS " + "".join(f", {name}" for _, name in parameters),
            "",
            "EP_INLINE ep_vector epilogue(ep_vector z, ep_vector z2, long batch, long row, long column,",
            "                             int count EPILOGUE_PARAMS)",
            "{",
            *body,
            f"    return v{len(steps) - 1};",
            "}",
            "",
        ]
    )
