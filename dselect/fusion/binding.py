"""Turns a recorded graph into a program, and binds to it the values that one call captured."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dselect.fusion.graph import BOOL, Node, NotFusable, memoised, operands_first
from dselect.fusion.operations import INPUTS, Step, accumulator, is_floating
from dselect.fusion.program import Fused, Structure, structure_of
from dselect.fusion.views import Array, conform

# OpenCL guarantees 1,024 bytes of kernel arguments. An array takes 40, a scalar up to 8, and the kernels
# have their own.
MAX_ARRAYS = 10
MAX_SCALARS = 32
MAX_STEPS = 128  # each is inlined all over a kernel's store, so builds would take too long

_FLOAT64_REMEDY = " (cast captured arrays, and wrap numbers such as np.sqrt(2) in float())"


class _Scalar(NamedTuple):
    slot: int
    cast: type[np.generic]  # as NumPy does for the operation
    widen: type[np.generic]  # to the accumulator's type

    def bind(self, value: Any) -> Any:
        return self.widen(self.cast(value.flat[0] if type(value) is np.ndarray else value))


class _Array(NamedTuple):
    slot: int
    dtype: np.dtype[Any]
    part: tuple[Any, ...]
    shape: tuple[int, ...]  # to broadcast to
    lost_axes: tuple[int, ...]
    # Where the same view lies in a contiguous array, which is many times quicker to make.
    view_shape: tuple[int, ...]
    offset_bytes: int
    strides: tuple[int, ...]

    def bind(self, value: Array) -> Array:
        if value.dtype is not self.dtype or not value.flags.aligned:
            value = conform(value, self.dtype)
        if value.flags.c_contiguous:
            return np.ndarray(self.view_shape, self.dtype, value, self.offset_bytes, self.strides)
        return _view(value, self.part, self.shape, self.lost_axes)


def bind(root: Node, captured: list[Any], lost_axes: tuple[int, ...]) -> Fused:
    """The program that ends in `root`. Its arrays get `lost_axes` back, to become matrices."""
    structure, captures = _flatten(root, lost_axes)
    return Fused(structure, tuple([each.bind(captured[each.slot]) for each in captures]))


@memoised
def _flatten(root: Node, lost_axes: tuple[int, ...]) -> tuple[Structure, list[_Scalar | _Array]]:
    nodes = operands_first(root)
    if len(nodes) > MAX_STEPS:
        raise NotFusable(f"it has more than {MAX_STEPS} steps")
    traced = next(node for node in nodes if node.operation in INPUTS)
    _check(nodes, traced)

    steps: list[Step] = []
    captures: list[_Scalar | _Array] = []
    step_of: dict[Node, int] = {}
    for node in nodes:
        operation, operands = node.operation, tuple(step_of[each] for each in node.operands)
        if operation == "reshape":  # a program keeps the last axis throughout
            step_of[node] = operands[0]
            continue
        if operation == "captured":
            operation, capture = _capture(node, traced, lost_axes)
            operands = (len(captures),)
            captures.append(capture)
        step_of[node] = len(steps)
        steps.append(Step(operation, operands, node.dtype))

    scalars = sum(isinstance(each, _Scalar) for each in captures)
    if len(captures) - scalars > MAX_ARRAYS or scalars > MAX_SCALARS:
        raise NotFusable(f"it captures more than {MAX_ARRAYS} arrays or {MAX_SCALARS} numbers")
    return structure_of(tuple(steps), root.columns is None, root.has_last_axis), captures


def _check(nodes: list[Node], traced: Node) -> None:
    """Refuses a graph whose values a kernel cannot hold exactly, or whose rows differ in length."""
    widest = accumulator(traced.dtype)
    for node in nodes:
        for dtype in [each.dtype for each in (node, *node.operands) if node.operands]:
            if dtype != BOOL and not (is_floating(dtype) and dtype.isnative and dtype <= widest):
                reason = f"NumPy computes its {node.operation} in {dtype}, and its argument is {traced.dtype}"
                raise NotFusable(reason + (_FLOAT64_REMEDY if dtype == np.float64 else ""))
    if nodes[-1].dtype == BOOL:
        raise NotFusable(f"it turns {traced.dtype} into bool")
    if {node.columns for node in nodes} - {None, traced.columns}:
        raise NotFusable("it mixes rows of different lengths")


def _capture(node: Node, traced: Node, lost_axes: tuple[int, ...]) -> tuple[str, _Scalar | _Array]:
    if set(node.shape) <= {1} and node.index in ((...,), (..., None)):
        return "scalar", _Scalar(node.slot, node.dtype.type, accumulator(traced.dtype).type)
    is_half = isinstance(node.index[-1], slice)
    own_shape = (*node.shape[:-1], 2 * node.shape[-1]) if is_half else node.shape
    strides = [node.dtype.itemsize * math.prod(own_shape[axis + 1 :]) for axis in range(len(own_shape))]
    whole = as_strided(np.empty(1, f"u{node.dtype.itemsize}"), own_shape, strides)  # never read
    view = _view(whole, node.index, traced.shape, lost_axes)
    offset_bytes = view.ctypes.data - whole.ctypes.data
    capture = _Array(
        node.slot, node.dtype, node.index, traced.shape, lost_axes, view.shape, offset_bytes, view.strides
    )
    return "array" if view.strides[-1] and view.shape[-1] > 1 else "per_row", capture


def _view(array: Array, part: tuple[Any, ...], shape: tuple[int, ...], lost_axes: tuple[int, ...]) -> Array:
    return np.expand_dims(np.broadcast_to(array[part], shape), lost_axes)
