"""The graph that the tracer records, with NumPy's rules for the dtype and shape of each node.

A node holds structure and never a captured value, so each function that makes one is memoised. Tracing the
same function again then costs a look-up a step, and ends in the very same node.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from dselect.fusion.operations import REDUCTIONS, is_floating, operation_of

memoised = lru_cache(maxsize=4096, typed=True)

BOOL = np.dtype(bool)
_ON_BOOLEANS: dict[Any, str] = {
    np.add: "logical_or",
    np.bitwise_or: "logical_or",
    np.bitwise_and: "logical_and",
    np.bitwise_xor: "logical_xor",
    np.invert: "logical_not",
}
# Other powers would need the driver's pow(), which is slow, and on PoCL 3.1 overflows for 1e-7 ** 700.
_POWERS = {1: "positive", 2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


class NotFusable(Exception):
    """A function cannot run inside a kernel. The message says why, with "it" for the function."""


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """The traced array, an operation on other nodes, or a "captured" value."""

    operation: str
    operands: tuple[Node, ...]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    columns: int | None = None  # None for one value a row, which is what a reduction leaves
    has_last_axis: bool = True  # not after a reduction without keepdims

    # Of a captured value:
    slot: int = -1  # its place among those of one trace
    python_type: type | None = None  # for a Python number, whose dtype is weak
    index: tuple[Any, ...] = (...,)  # what lines it up with the node that uses it

    @property
    def rows_shape(self) -> tuple[int, ...]:
        return self.shape[:-1] if self.has_last_axis else self.shape


@memoised
def traced_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Node:
    if not is_floating(dtype) or not dtype.isnative:
        raise NotFusable(f"its argument is {dtype}, and only real floating-point ones are fused")
    if not shape or 0 in shape:
        raise NotFusable(f"its argument is {'empty' if shape else 'a scalar'}")
    return Node("z", (), dtype, shape, columns=shape[-1])


@memoised
def captured_number(slot: int, python_type: type) -> Node:
    return Node("captured", (), np.dtype(python_type), (), slot=slot, python_type=python_type)


@memoised
def captured_array(slot: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Node:
    return Node("captured", (), dtype, shape, slot=slot)


@memoised
def call(ufunc: np.ufunc, *operands: Node) -> Node:
    name = operation_of(ufunc)
    if name is None and ufunc not in _ON_BOOLEANS:
        raise NotFusable(f"it uses {ufunc.__name__}, which kernels lack")
    dtypes = ufunc.resolve_dtypes((*[node.python_type or node.dtype for node in operands], None))
    name = _ON_BOOLEANS.get(ufunc, name) if dtypes[0] == BOOL else name
    return _elementwise(name or ufunc.__name__, operands, dtypes)


@memoised
def power(spelling: Callable[[Any, Any], Any], exponent: float, base: Node) -> Node:
    """`spelling` is `operator.pow` or `numpy.power`."""
    if exponent not in _POWERS:
        raise NotFusable(f"it uses a power other than {', '.join(map(str, _POWERS))}")
    # At minus infinity sqrt and pow differ. Which NumPy takes depends on its version, the dtype, the
    # spelling, and whether the base is a scalar.
    with np.errstate(all="ignore"):
        probe = spelling(np.full(base.shape and 2, -np.inf).astype(base.dtype)[()], exponent)
    name = "power_half" if exponent == 0.5 and np.isinf(probe).all() else _POWERS[exponent]
    return _elementwise(name, (base,), (probe.dtype, probe.dtype))


@memoised
def where(condition: Node, *choices: Node) -> Node:
    dtype = np.where(True, *_probes(choices)).dtype
    return _elementwise("where", (condition, *choices), (BOOL, dtype, dtype, dtype))


@memoised
def clip(*operands: Node) -> Node:
    return _elementwise("clip", operands, (np.clip(*_probes(operands)).dtype,) * 4)


@memoised
def full_like(node: Node, fill: Node) -> Node:
    return _elementwise("full_like", (node, fill), (node.dtype,) * 3)


@memoised
def cast(dtype: np.dtype[Any], node: Node) -> Node:
    return node if dtype == node.dtype else _elementwise("astype", (node,), (node.dtype, dtype))


@memoised
def reduction(name: str, axis: Any, keepdims: bool, node: Node) -> Node:
    last = len(node.shape) - 1
    if axis not in (-1, last, (-1,), (last,)) and not (axis is None and last == 0):
        raise NotFusable(f"it takes a {name} other than along the last axis")
    if node.columns is None:
        raise NotFusable(f"it takes the {name} of a reduction")
    if REDUCTIONS[name].rounds and node.dtype.char not in "efd":  # NumPy would not add up in float32
        raise NotFusable(f"it takes the {name} of {node.dtype} values (cast them to float32 first)")
    return with_last_axis(bool(keepdims), Node(name, (node,), node.dtype, (*node.rows_shape, 1)))


@memoised
def with_last_axis(wanted: bool, node: Node) -> Node:
    """One value a row, with or without a last axis of length one."""
    if wanted == node.has_last_axis:
        return node
    return Node("reshape", (node,), node.dtype, node.rows_shape + (1,) * wanted, has_last_axis=wanted)


@memoised
def column_half(second: bool, root: Node) -> Node:
    """The first or second half of a node's columns: the same operations, on that half of each leaf."""
    middle = root.shape[-1] // 2
    half = slice(middle, None) if second else slice(middle)
    halved: dict[Node, Node] = {}
    for node in operands_first(root):
        if node.operation in REDUCTIONS:
            raise NotFusable("it splits the columns after a reduction")
        if node.operation in ("z1", "z2"):
            raise NotFusable("it slices the columns other than into two column halves")
        if node.operation == "captured" and node.shape[-1:] in ((), (1,)):
            halved[node] = node
            continue
        halved[node] = replace(
            node,
            operation=("z2" if second else "z1") if node.operation == "z" else node.operation,
            operands=tuple(halved[each] for each in node.operands),
            shape=(*node.shape[:-1], middle),
            columns=node.columns and middle,
            index=(..., half),
        )
    return halved[root]


def operands_first(root: Node) -> list[Node]:
    """The nodes that `root` depends on, and at last itself, each after its operands."""
    order: dict[Node, None] = {}
    pending = [root]
    while pending:
        missing = [each for each in reversed(pending[-1].operands) if each not in order]
        if missing:
            pending += missing
        else:
            order[pending.pop()] = None
    return list(order)


def _probes(operands: tuple[Node, ...]) -> list[Any]:
    """For NumPy to tell a result's dtype. With bfloat16, that is not always `result_type`'s."""
    return [node.python_type() if node.python_type else np.empty(0, node.dtype) for node in operands]


def _elementwise(name: str, operands: tuple[Node, ...], dtypes: tuple[np.dtype[Any], ...]) -> Node:
    """An operation, given the dtypes that NumPy casts its operands to, and then its result's."""
    traced = [node for node in operands if node.operation != "captured"]
    if not traced:
        raise NotFusable(f"it overwrites its argument with {name} of other arrays")
    shape = np.broadcast_shapes(*[node.shape for node in operands])
    has_last_axis = any(node.has_last_axis or node.shape != shape for node in traced)
    widths = {node.columns for node in traced if node.columns is not None}
    if has_last_axis:
        widths |= {shape[-1]} - {1}
        # Without keepdims, NumPy lines a reduction up with the columns, even where that happens to fit.
        fits = all(
            node.rows_shape == shape[:-1] and (node.has_last_axis or not node.shape) for node in traced
        )
        if not fits or len(widths) > 1:
            raise NotFusable(f"its {name} combines shapes {' and '.join(str(n.shape) for n in operands)}")
    index = (...,) if has_last_axis else (..., None)
    operands = tuple(
        replace(node, dtype=dtype, index=index) if node.operation == "captured" else node
        for node, dtype in zip(operands, dtypes, strict=False)
    )
    return Node(name, operands, dtypes[-1], shape, min(widths, default=None), has_last_axis)
