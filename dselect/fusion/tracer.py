"""Finds out what an epilogue computes, by calling it on a stand-in for the product.

The stand-in answers NumPy's dispatch protocols with a record of each elementwise operation. Whatever it
cannot record exactly it refuses, and the caller then runs the epilogue on the real product.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dselect.fusion.expression import Node, NotFusable, captured, column_half, flatten
from dselect.fusion.operations import OPERATIONS
from dselect.fusion.program import Fused
from dselect.fusion.views import broadcasts_to

_BOOL = np.dtype(bool)
_ARRAY_TYPES = (np.ndarray, np.memmap, list, tuple, bool)  # other subclasses may redefine arithmetic
_ON_BOOLEANS: dict[Any, str] = {
    np.add: "logical_or",
    np.bitwise_or: "logical_or",
    np.bitwise_and: "logical_and",
    np.bitwise_xor: "logical_xor",
    np.invert: "logical_not",
}
_UFUNCS = {np.power, *_ON_BOOLEANS, *(operation.numpy for operation in OPERATIONS.values())}
# Other powers would need the driver's pow(), which is slow, and on PoCL 3.1 overflows for 1e-7 ** 700.
_POWERS = {1: "positive", 2: "square", 3: "cube", 0.5: "sqrt", -1: "reciprocal"}
_FLOAT64_REMEDY = " (cast captured arrays, and wrap numbers such as np.sqrt(2) in float())"


def trace(
    epilogue: Callable[[Any], Any],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    lost_axes: tuple[int, ...] = (),
) -> Fused:
    """The epilogue of a product of this shape and dtype, with the values it captures now, or NotFusable.

    `lost_axes` are the matrix axes, -2 and -1, that vector operands left out of `shape`. The captured
    arrays get them back.
    """
    if dtype.char not in "efd":
        raise NotFusable(f"the product is {dtype}, and only real floating-point ones are fused")
    if not shape:
        raise NotFusable("the product is a scalar")
    recording = _Recording(shape, dtype, has_columns=-1 not in lost_axes)
    try:
        result = epilogue(Tracer(recording, Node("z", (), dtype), shape))
    except Exception as error:
        raise NotFusable(recording.refusal or f"it raised {type(error).__name__} when traced") from None
    if recording.refusal:  # the epilogue caught it, and took a path that a real array would not
        raise NotFusable(recording.refusal)
    if not isinstance(result, Tracer) or result._recording is not recording:
        raise NotFusable("it does not return an array computed from the product")
    if result.dtype != dtype:
        raise NotFusable(f"it turns the {dtype} product into {result.dtype}")
    node, result_shape = result._node, result.shape
    del result
    if any(tracer() is not None for tracer in recording.tracers):
        raise NotFusable("it keeps the product, or a value computed from it")
    return flatten(node, result_shape, lost_axes, gated=result_shape != shape)


class _Recording:
    """What the stand-ins of one trace share."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], has_columns: bool) -> None:
        self.shape = shape
        self.dtype = dtype
        self.has_columns = has_columns
        self.exact_dtypes = (_BOOL, dtype, np.promote_types(dtype, np.float32))  # what a kernel can hold
        self.tracers: list[weakref.ref[Tracer]] = []
        self.refusal: str | None = None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise NotFusable(reason)

    def admit(self, value: Any) -> Any:
        """An operand as a stand-in, a Python number (whose dtype is weak) or an array."""
        if isinstance(value, Tracer):
            if value._recording is not self:
                self.refuse("it uses a value kept from an earlier call")
            return value
        if type(value) in (int, float):
            return value
        if type(value) not in _ARRAY_TYPES and not isinstance(value, np.generic):
            self.refuse(f"it captures a {type(value).__name__}, not a NumPy array or a number")
        return np.asarray(value)

    def apply(self, operation: str, operands: list[Any], dtypes: tuple[np.dtype[Any], ...]) -> Tracer:
        """Record an operation, given the dtypes that NumPy casts its operands to, and then its result's."""
        for dtype in dtypes:
            if dtype not in self.exact_dtypes:
                reason = f"NumPy computes its {operation} in {dtype}, and the product is {self.dtype}"
                self.refuse(reason + (_FLOAT64_REMEDY if dtype == np.float64 else ""))
        shape = next(operand.shape for operand in operands if isinstance(operand, Tracer))
        nodes = []
        for operand, dtype in zip(operands, dtypes, strict=False):
            own_shape = getattr(operand, "shape", ())
            if own_shape != shape and (isinstance(operand, Tracer) or not broadcasts_to(own_shape, shape)):
                self.refuse(f"its {operation} combines shapes {shape} and {own_shape}")
            nodes.append(operand._node if isinstance(operand, Tracer) else captured(operand, dtype))
        return Tracer(self, Node(operation, tuple(nodes), dtypes[-1]), shape)


class Tracer(NDArrayOperatorsMixin):
    """Stands in for the product, or for an array computed from it."""

    def __init__(self, recording: _Recording, node: Node, shape: tuple[int, ...]) -> None:
        self._recording = recording
        self._node = node
        self._shares_memory = False  # as a view or its base: then a write would reach another stand-in
        self.shape = shape
        self.dtype = node.dtype
        self.ndim = len(shape)
        recording.tracers.append(weakref.ref(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray  # for `isinstance`, or an epilogue could take a path that a real array would not

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Tracer:
        recording = self._recording
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        (out,) = options.pop("out", [None])[:1]
        if method != "__call__" or ufunc not in _UFUNCS:
            recording.refuse(f"it uses {name}, which kernels lack")
        if options:
            recording.refuse(f"it passes {', '.join(options)} to {name}")
        operands = [recording.admit(value) for value in inputs]
        if not any(isinstance(operand, Tracer) for operand in operands):
            recording.refuse(f"it overwrites the product with {name} of other arrays")
        dtypes = ufunc.resolve_dtypes((*[getattr(x, "dtype", type(x)) for x in operands], None))
        if dtypes[0] == _BOOL:
            name = _ON_BOOLEANS.get(ufunc, name)
        elif ufunc is np.power:
            if type(operands[1]) not in (int, float) or operands[1] not in _POWERS:
                recording.refuse(f"it uses a power other than {', '.join(map(str, _POWERS))}")
            name = _POWERS[operands.pop()]
        return self._deliver(recording.apply(name, operands, dtypes), out)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        handler = _FUNCTIONS.get(function)
        if handler is None or (function is not np.where and args[:1] and args[0] is not self):
            self._recording.refuse(f"it uses {function.__name__}, which kernels lack")
        return self._where(*args) if function is np.where else handler(*args, **kwargs)

    def __getitem__(self, index: Any) -> Tracer:
        parts = index if isinstance(index, tuple) else (index,)
        ellipses = [i for i, part in enumerate(parts) if part is ...]
        missing = (slice(None),) * (self.ndim - len(parts) + len(ellipses))
        at = ellipses[0] if ellipses else len(parts)
        parts = (*parts[:at], *missing, *parts[at + 1 :])
        if len(parts) != self.ndim or not all(isinstance(part, slice) for part in parts):
            self._recording.refuse("it indexes the product other than by slices")
        ranges = [range(size)[part] for size, part in zip(self.shape, parts, strict=True)]
        if ranges[:-1] != [range(size) for size in self.shape[:-1]]:
            self._recording.refuse("it slices the rows of the product")
        return self._columns(ranges[-1])

    def __setitem__(self, index: Any, value: Any) -> None:
        if not (isinstance(index, Tracer) and index.dtype == _BOOL and type(value) in (int, float)):
            self._recording.refuse("it assigns to part of the product")
        self._deliver(self._where(index, value, self), self)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            self._recording.refuse(f"it uses .{name}, which kernels lack")
        raise AttributeError(name)

    def _refuse_reading(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._recording.refuse("it needs the values of the whole product")

    __array__ = __bool__ = __float__ = __int__ = __iter__ = __contains__ = __reduce_ex__ = _refuse_reading
    __str__ = _refuse_reading  # so that print(z) shows the product

    def copy(self) -> Tracer:
        return Tracer(self._recording, self._node, self.shape)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tracer:
        if np.dtype(dtype) == self.dtype:
            return self.copy() if copy else self
        if np.dtype(dtype) == _BOOL:
            return self._recording.apply("not_equal", [self, 0], (self.dtype, self.dtype, _BOOL))
        return self._recording.apply("astype", [self], (self.dtype, np.dtype(dtype)))

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Tracer:
        result: Any = self.copy()
        if min is not None:
            result = np.maximum(result, min)
        if max is not None:
            result = np.minimum(result, max)
        return self._deliver(result, out)

    def _clip(self, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any) -> Tracer:
        return self.clip(out=out, **{"min": a_min, "max": a_max, **bounds})

    def _where(self, *inputs: Any) -> Tracer:
        if len(inputs) != 3:
            self._recording.refuse("it uses where to find indices")
        operands = [self._recording.admit(value) for value in inputs]
        dtype = np.result_type(*[getattr(operand, "dtype", operand) for operand in operands[1:]])
        return self._recording.apply("where", operands, (_BOOL, dtype, dtype, dtype))

    def _full_like(self, fill_value: float) -> Tracer:
        if type(fill_value) not in (int, float):
            self._recording.refuse("it fills an array with something other than a Python number")
        return Tracer(self._recording, captured(fill_value, self.dtype), self.shape)

    def _split(self, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
        width = self.shape[-1]
        if np.asarray(indices_or_sections).tolist() not in (2, [width // 2]) or axis not in (
            -1,
            self.ndim - 1,
        ):
            self._recording.refuse("it splits the product other than into two column halves")
        return [self._columns(range(width // 2)), self._columns(range(width // 2, width))]

    def _columns(self, columns: range) -> Tracer:
        recording, width = self._recording, self.shape[-1]
        halves = [range(width // 2), range(width // 2, width)]
        if columns == range(width):
            node = self._node
        elif columns in halves and width % 2 == 0 and self.shape == recording.shape and recording.has_columns:
            node = column_half(self._node, second=columns == halves[1])
        else:
            recording.refuse("it slices the product other than into two column halves")
        view = Tracer(recording, node, (*self.shape[:-1], len(columns)))
        view._shares_memory = self._shares_memory = True
        return view

    def _deliver(self, result: Tracer, out: Any) -> Tracer:
        if out is None:
            return result
        if not isinstance(out, Tracer) or out._shares_memory:
            self._recording.refuse("it writes into another array, or into a slice of the product")
        if (out.shape, out.dtype) != (result.shape, result.dtype):
            self._recording.refuse(f"it writes {result.dtype} {result.shape} into {out.dtype} {out.shape}")
        out._node = result._node
        return out


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: Tracer._where,
    np.clip: Tracer._clip,
    np.split: Tracer._split,
    np.array_split: Tracer._split,
    np.hsplit: lambda z, sections: z._split(sections, axis=min(1, z.ndim - 1)),
    np.copy: Tracer.copy,
    np.full_like: Tracer._full_like,
    np.zeros_like: lambda z: z._full_like(0),
    np.ones_like: lambda z: z._full_like(1),
    np.shape: operator.attrgetter("shape"),
    np.ndim: operator.attrgetter("ndim"),
}
