"""The graph that the tracer records, and its conversion to a straight-line program."""

from __future__ import annotations

from typing import Any

import numpy as np

from dselect.fusion.operations import Step
from dselect.fusion.program import Fused
from dselect.fusion.views import broadcast, compact, conform

# OpenCL guarantees 1,024 bytes of kernel arguments. An array takes 40, a scalar up to 8, and the kernels
# have their own.
MAX_ARRAYS = 10
MAX_SCALARS = 32
MAX_STEPS = 128  # each is inlined all over the kernel's store, so builds would take too long

# An epilogue may reuse a scratch array after it has been captured. Up to this size a copy guards against
# that; beyond it, the copy would be the full-size intermediate that fusion is there to avoid.
SNAPSHOT_BYTES = 1 << 18

_NAMES = {"?": "bool", "e": "float16", "f": "float32", "d": "float64"}  # dtype.name takes microseconds


class NotFusable(Exception):
    """An epilogue cannot run inside a kernel. The message says why, with "it" for the epilogue."""


class Node:
    """An operation on other nodes, the product ("z", "z2"), or a "captured" value."""

    __slots__ = ("dtype", "operands", "operation", "value")

    def __init__(self, operation: str, operands: tuple[Node, ...], dtype: np.dtype[Any], value: Any = None):
        self.operation = operation
        self.operands = operands
        self.dtype = dtype
        self.value = value


def captured(value: Any, dtype: np.dtype[Any]) -> Node:
    """A number or an array from outside the epilogue, cast as NumPy would for its operation."""
    if not isinstance(value, np.ndarray) or value.nbytes <= SNAPSHOT_BYTES:
        return Node("captured", (), dtype, np.array(value, dtype))
    return Node("captured", (), dtype, compact(conform(value, dtype)))


def column_half(root: Node, second: bool) -> Node:
    """The first or second half of a node's columns: the same operations, on that half of each leaf."""
    halved: dict[Node, Node] = {}
    for node in _operands_first(root):
        operation, value = node.operation, node.value
        if operation == "z" and second:
            operation = "z2"
        elif value is not None and value.ndim and value.shape[-1] > 1:
            middle = value.shape[-1] // 2
            value = value[..., middle:] if second else value[..., :middle]
        halved[node] = Node(operation, tuple([halved[each] for each in node.operands]), node.dtype, value)
    return halved[root]


def flatten(root: Node, shape: tuple[int, ...], lost_axes: tuple[int, ...], gated: bool) -> Fused:
    """The program for a result of this shape. Its arrays get `lost_axes` back, to become matrices."""
    index_of = _operands_first(root)
    if len(index_of) > MAX_STEPS:
        raise NotFusable(f"it has more than {MAX_STEPS} steps")
    accumulator = np.promote_types(root.dtype, np.float32).type
    steps: list[Step] = []
    values: list[Any] = []
    for node in index_of:
        operation, operands = node.operation, tuple([index_of[each] for each in node.operands])
        if operation == "captured":
            operands = (len(values),)
            if node.value.size == 1:
                operation, value = "scalar", accumulator(node.value.item())
            else:
                value = broadcast(node.value, shape)
                value = np.expand_dims(value, lost_axes) if lost_axes else value
                operation = "array" if value.strides[-1] else "per_row"
            values.append(value)
        steps.append(Step(operation, operands, _NAMES[node.dtype.char]))

    fused = Fused(tuple(steps), tuple(values), gated)
    arrays = len(fused.arrays)
    if arrays > MAX_ARRAYS or len(values) - arrays > MAX_SCALARS:
        raise NotFusable(f"it captures more than {MAX_ARRAYS} arrays or {MAX_SCALARS} numbers")
    return fused


def _operands_first(root: Node) -> dict[Node, int]:
    """The nodes that `root` depends on, and at last itself, numbered so that each follows its operands."""
    order: dict[Node, int] = {}
    pending = [root]
    while pending:
        missing = [each for each in reversed(pending[-1].operands) if each not in order]
        if missing:
            pending += missing
        else:
            order.setdefault(pending.pop(), len(order))
    return order
