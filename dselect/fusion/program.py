"""A traced function as a straight-line program, and its NumPy form."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dselect.fusion import known_answer, source
from dselect.fusion.operations import INPUTS, OPERATIONS, REDUCTIONS, Step, accumulator
from dselect.fusion.views import Array, broadcast

Upload = Callable[[Array], tuple[Any, int, tuple[int, ...]]]


class Structure:
    """All of a program but its captured values. Equal ones are one object, so it is a cheap key."""

    def __init__(self, steps: tuple[Step, ...], ends_in_reduction: bool, keepdims: bool) -> None:
        self.steps = steps
        self.ends_in_reduction = ends_in_reduction
        self.keepdims = keepdims
        self.dtype = steps[-1].dtype
        self.array_indices = [step.operands[0] for step in steps if step.operation in ("array", "per_row")]
        self.gated = any(step.operation in ("z1", "z2") for step in steps)
        self.reduces = any(step.operation in REDUCTIONS for step in steps)
        self.accumulator = accumulator(next(step.dtype for step in steps if step.operation in INPUTS))
        self.last_use = {
            operand: index
            for index, step in enumerate(steps)
            if step.operation in OPERATIONS
            for operand in step.operands
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return structure_of, (self.steps, self.ends_in_reduction, self.keepdims)

    @cached_property
    def source(self) -> str:
        return source.elementwise(self.steps, self.gated)


@lru_cache(maxsize=1024)
def structure_of(steps: tuple[Step, ...], ends_in_reduction: bool, keepdims: bool) -> Structure:
    return Structure(steps, ends_in_reduction, keepdims)


class Fused:
    """A traced function with the values that it captured. Its last step is the result.

    `values` has scalars of the accumulator's type, and arrays broadcast to the shape of the traced array,
    or under a gate to that of one half.
    """

    __slots__ = ("arrays", "dtype", "gated", "reduces", "structure", "values")

    def __init__(self, structure: Structure, values: tuple[Any, ...] = ()) -> None:
        self.structure = structure
        self.values = values
        self.arrays: list[Array] = [values[index] for index in structure.array_indices] if values else []
        self.dtype = structure.dtype  # of the result
        self.gated = structure.gated  # whether it works on the two column halves, and gives half as many
        self.reduces = structure.reduces  # whether it needs whole rows

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.structure.steps

    def result_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that the user's function gives for an array of this one."""
        return (*shape[:-1], self.result_columns(shape[-1])) if self.structure.keepdims else shape[:-1]

    def result_columns(self, columns: int) -> int:
        return 1 if self.structure.ends_in_reduction else columns // (1 + self.gated)

    def map_arrays(self, view: Callable[[Array], Array]) -> Fused:
        """The same program on other views of its arrays."""
        if not self.arrays:
            return self
        return Fused(self.structure, tuple([view(v) if type(v) is np.ndarray else v for v in self.values]))

    def __call__(self, z: Array) -> Array:
        """Run it in NumPy. The result keeps the last axis, and may be `z`, which is never written."""
        return self.run_adjusted(z, lambda step, operands, result: result)

    def run_adjusted(self, z: Array, adjust: Callable[[Step, list[Array], Array], Array]) -> Array:
        structure = self.structure
        columns = z.shape[-1] // (1 + structure.gated)
        results: dict[int, Array] = {}
        for index, step in enumerate(structure.steps):
            if step.operation in INPUTS:
                result = z[..., columns:] if step.operation == "z2" else z[..., :columns]
            elif step.operation in OPERATIONS:
                operands = [results[each] for each in step.operands]
                if step.operation in REDUCTIONS:  # whose operand may be the same all along a row
                    operands = [broadcast(operands[0], (*z.shape[:-1], columns))]
                result = adjust(step, operands, OPERATIONS[step.operation].numpy(*operands))
                for each in step.operands:  # so that the next step gets memory that is still in cache
                    if structure.last_use[each] == index:
                        results.pop(each, None)
            else:
                result = self.values[step.operands[0]]
                result = result[..., :1] if step.operation == "per_row" else result
            results[index] = result = np.asarray(result, step.dtype)
        return broadcast(result, (*z.shape[:-1], self.result_columns(z.shape[-1])))

    # ---- In a kernel ----

    @property
    def source(self) -> str:
        """OpenCL C of a function that does not reduce, to put before a kernel. See `source.elementwise`."""
        return self.structure.source

    def row_source(self, name: str, source_dtype: DTypeLike, target_dtype: DTypeLike) -> str:
        """OpenCL C that runs it on one whole row. See row.cl."""
        structure = self.structure
        dtypes = np.dtype(source_dtype), np.dtype(target_dtype)
        return source.by_rows(structure.steps, structure.gated, structure.ends_in_reduction, name, *dtypes)

    def arguments(self, upload: Upload) -> list[Any]:
        """The kernel arguments for its captured values.

        `upload(array)` gives a buffer, the offset of the first element and the three strides, in elements.
        The arrays may be boolean, and need not have the traced array's dtype.
        """
        arguments: list[Any] = []
        for value in self.values:
            if type(value) is np.ndarray:
                buffer, offset, strides = upload(value)
                arguments += [buffer, np.int64(offset), *map(np.int64, strides)]
            else:
                arguments.append(value)
        return arguments

    # ---- To check a kernel ----

    def sample(self, shape: tuple[int, ...]) -> Fused:
        """The same program with small captured values, for an array of this shape."""
        columns = shape[-1] // (1 + self.gated)
        values = known_answer.sample_values(self.steps, (*shape[:-1], columns), self.structure.accumulator)
        return Fused(self.structure, values)

    def mismatches(self, z: Array, result: Array) -> NDArray[np.bool_]:
        """Where a kernel's `result` for `z` is further from NumPy's than rounding can explain."""
        return known_answer.mismatches(lambda adjust: self.run_adjusted(z, adjust), result)


# As the widest type it rounds nothing: the store that follows does.
IDENTITY = Fused(structure_of((Step("z", (), np.dtype(np.float64)),), False, True))
