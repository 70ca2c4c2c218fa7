"""Finds out what a NumPy function computes, by calling it on a stand-in for its argument.

The stand-in answers NumPy's dispatch protocols with a record of each operation. Whatever it cannot record
exactly it refuses, and the caller then runs the function on a real array.

Every call is traced anew. Only the function itself knows what it reads now from its closure, globals and
attributes, so nothing less keeps captured values fresh.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dselect.fusion import graph
from dselect.fusion.binding import bind
from dselect.fusion.graph import BOOL, Node, NotFusable
from dselect.fusion.operations import accumulator
from dselect.fusion.program import Fused
from dselect.fusion.recording import Recording

_REDUCING_UFUNCS: dict[Any, str] = {np.add: "sum", np.maximum: "max", np.minimum: "min"}


def trace(
    function: Callable[[Any], Any],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    lost_axes: tuple[int, ...] = (),
) -> Fused:
    """What `function` does to an array of this shape and dtype, with the values it captures now.

    `lost_axes` are axes that `shape` lacks, such as the -2 or -1 of a product with a vector. The captured
    arrays get them back. Raises NotFusable.
    """
    recording = Recording(-1 not in lost_axes)
    argument = graph.traced_array(shape, dtype)
    try:
        result = function(Tracer(recording, argument))
    except Exception as error:
        raise NotFusable(recording.refusal or f"it raised {type(error).__name__} when traced") from None
    if recording.refusal:  # the function caught it, and took a path that a real array would not
        raise NotFusable(recording.refusal)
    if type(result) is not Tracer or result._recording is not recording:
        raise NotFusable("it does not return an array computed from its argument")
    if recording.watched:
        recording.check_watched()
    root, captured, kept = result._node, recording.captured, weakref.ref(recording)
    del result, recording  # so that only a stand-in can keep the recording alive
    if kept() is not None:
        raise NotFusable("it keeps its argument, or a value computed from it")
    return bind(root, captured, lost_axes)


def _operator(ufunc: np.ufunc, is_reflected: bool = False) -> Any:
    """Most steps are these. The mixin's own, by way of NumPy's dispatch, take twice as long."""

    def record(self: Tracer, other: Any) -> Tracer:
        recording = self._recording
        is_traced = type(other) is Tracer and other._recording is recording
        node = other._node if is_traced else recording.capture(other)
        try:
            if is_reflected:
                return Tracer(recording, graph.call(ufunc, node, self._node))
            return Tracer(recording, graph.call(ufunc, self._node, node))
        except NotFusable as reason:
            recording.refuse(str(reason))

    return record


class Tracer(NDArrayOperatorsMixin):
    """Stands in for the function's argument, or for an array computed from it."""

    __slots__ = ("_is_shared", "_node", "_recording")

    def __init__(self, recording: Recording, node: Node) -> None:
        self._recording = recording
        self._node = node
        self._is_shared = False  # as a view or its base: then a write would reach another stand-in

    def _record(self, rule: Callable[..., Node], settings: tuple[Any, ...], *operands: Any) -> Tracer:
        """The stand-in for `rule(*settings, *nodes of the operands)`."""
        recording = self._recording
        nodes = []
        for operand in operands:
            is_traced = type(operand) is Tracer and operand._recording is recording
            nodes.append(operand._node if is_traced else recording.capture(operand))
        try:
            return Tracer(recording, rule(*settings, *nodes))
        except NotFusable as reason:
            recording.refuse(str(reason))

    # ---- What any array has ----

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # For `isinstance`, or a function could take a path that a real array would not.
        return np.ndarray if self.shape else self.dtype.type

    @property
    def shape(self) -> tuple[int, ...]:
        return self._node.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            self._recording.refuse(f"it uses .{name}, which kernels lack")
        raise AttributeError(name)

    def _refuse_reading(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._recording.refuse("it needs the values of its whole argument")

    __array__ = __bool__ = __float__ = __int__ = __iter__ = __contains__ = __reduce_ex__ = _refuse_reading
    __str__ = _refuse_reading  # so that print(z) shows the array

    def _refuse_options(self, name: str, options: dict[str, Any]) -> None:
        for option, value in options.items():
            if value is not None:
                self._recording.refuse(f"it passes {option} to {name}")

    # ---- NumPy's protocols ----

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Tracer:
        if method != "__call__":
            return self._ufunc_method(ufunc, method, options)
        if ufunc is np.power and inputs[0] is self:
            result: Tracer = self._power(np.power, inputs[1])
        else:
            result = self._record(graph.call, (ufunc,), *inputs)
        if not options:
            return result
        out = options.pop("out", [None])[0]
        self._refuse_options(ufunc.__name__, options)
        return self._deliver(result, out)

    def _ufunc_method(self, ufunc: np.ufunc, method: str, options: dict[str, Any]) -> Tracer:
        if method != "reduce" or ufunc not in _REDUCING_UFUNCS:
            self._recording.refuse(f"it uses {ufunc.__name__}.{method}, which kernels lack")
        name = _REDUCING_UFUNCS[ufunc]
        settings = options.pop("axis", 0), options.pop("keepdims", False), options.pop("dtype", None)
        self._refuse_options(name, options)  # so no stand-in but `self` was among the arguments
        return self._reduce(name, *settings, None)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.where and len(args) == 3:
            return self._record(graph.where, (), *args)
        if function not in _FUNCTIONS or not args or args[0] is not self:
            self._recording.refuse(f"it uses {function.__name__}, which kernels lack")
        return _FUNCTIONS[function](*args, **kwargs)

    # ---- Elementwise ----

    __add__, __radd__ = _operator(np.add), _operator(np.add, is_reflected=True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, is_reflected=True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, is_reflected=True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, is_reflected=True)

    def __pow__(self, exponent: Any, /) -> Tracer:
        return self._power(operator.pow, exponent)

    def __ipow__(self, exponent: Any, /) -> Tracer:
        return self._deliver(self**exponent, self)

    def _power(self, spelling: Callable[[Any, Any], Any], exponent: Any) -> Tracer:
        if type(exponent) not in (int, float):
            self._recording.refuse("it uses a power that is not a Python number")
        return self._record(graph.power, (spelling, exponent), self)

    def copy(self) -> Tracer:
        return Tracer(self._recording, self._node)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tracer:
        dtype = np.dtype(dtype)
        if dtype == self.dtype and not copy:
            return self
        if dtype == BOOL != self.dtype:
            return self._record(graph.call, (np.not_equal,), self, 0)
        return self._record(graph.cast, (dtype,), self)

    def round(self, decimals: int = 0, out: Any = None) -> Tracer:
        if decimals:
            self._recording.refuse("it rounds to decimal places")
        return self._deliver(self._record(graph.call, (np.rint,), self), out)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Tracer:
        if min is not None and max is not None:
            result = self._record(graph.clip, (), self, min, max)
        elif min is not None:
            result = self._record(graph.call, (np.maximum,), self, min)
        else:
            result = self.copy() if max is None else self._record(graph.call, (np.minimum,), self, max)
        return self._deliver(result, out)

    def _clip(self, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any) -> Tracer:
        return self.clip(out=out, **{"min": a_min, "max": a_max, **bounds})

    def _full_like(self, fill_value: float) -> Tracer:
        if type(fill_value) not in (int, float):
            self._recording.refuse("it fills an array with something other than a Python number")
        return self._record(graph.full_like, (), self, fill_value)

    def __setitem__(self, index: Any, value: Any) -> None:
        is_mask = type(index) is Tracer and index.dtype == BOOL and index.shape == self.shape
        if not is_mask or type(value) not in (int, float):
            self._recording.refuse("it assigns to part of an array")
        self._deliver(self._record(graph.where, (), index, value, self), self)

    def _deliver(self, result: Tracer, out: Any) -> Tracer:
        if out is None:
            return result
        if type(out) is not Tracer or out._is_shared or not out.shape:
            self._recording.refuse("it writes into another array, or into a slice")
        if out.shape != result.shape or not np.can_cast(result.dtype, out.dtype, "same_kind"):
            self._recording.refuse(f"it writes {result.dtype} {result.shape} into {out.dtype} {out.shape}")
        out._node = graph.cast(out.dtype, result._node)
        return out

    # ---- Reductions, each made of the steps that NumPy takes, so that it rounds and overflows alike ----

    def sum(self, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Tracer:
        return self._reduce("sum", axis, keepdims, dtype, out)

    def mean(self, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Tracer:
        if dtype is None and self._node.dtype.char == "e":
            return self.mean(axis, np.float32, out, keepdims).astype(np.float16)
        if dtype is not None and np.dtype(dtype) == np.float16:
            return self.sum(axis, dtype, out, keepdims)._divided_by(self.shape[-1])
        return self._reduce("mean", axis, keepdims, dtype, out)

    def max(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Tracer:
        return self._reduce("max", axis, keepdims, None, out)

    def min(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Tracer:
        return self._reduce("min", axis, keepdims, None, out)

    def var(
        self, axis: Any = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False
    ) -> Tracer:
        # In two passes: the mean of the squares less the square of the mean would cancel.
        deviations = self - self.mean(axis, self.dtype if dtype is None else dtype, keepdims=True)
        squares = deviations * deviations
        total: Tracer = squares.sum(axis, dtype, out, keepdims)
        return total._divided_by(max(self.shape[-1] - ddof, 0))

    def std(self, *args: Any, **options: Any) -> Tracer:
        return self._record(graph.call, (np.sqrt,), self.var(*args, **options))

    def _norm(self, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tracer:
        if ord not in (None, 2):
            self._recording.refuse("it takes a norm other than the Euclidean")
        return self._record(graph.call, (np.sqrt,), (self * self).sum(axis, keepdims=keepdims))

    def _reduce(self, name: str, axis: Any, keepdims: bool, dtype: Any, out: Any) -> Tracer:
        if out is not None:
            self._recording.refuse(f"it passes out to {name}")
        if not self._recording.has_columns:
            self._recording.refuse(f"it takes a {name} across the rows of a product with a vector")
        terms = self if dtype is None else self.astype(dtype, copy=False)
        return self._record(graph.reduction, (name, axis, keepdims), terms)

    def _divided_by(self, count: float) -> Tracer:
        wide = self.astype(accumulator(self.dtype), copy=False)  # float16 cannot hold a count
        quotient: Tracer = wide / float(count)
        return quotient.astype(self.dtype, copy=False)

    # ---- Views ----

    def __getitem__(self, index: Any) -> Tracer:
        parts = index if type(index) is tuple else (index,)
        if any(type(part) not in (slice, int) and part is not None and part is not ... for part in parts):
            self._recording.refuse("it indexes by something other than slices")
        at = parts.index(...) if ... in parts else len(parts)
        taken = len(parts) - parts.count(None) - parts.count(...)
        parts = (*parts[:at], *[slice(None)] * (self.ndim - taken), *parts[at + 1 :])
        rows, last = parts[: len(self._node.rows_shape)], parts[len(self._node.rows_shape) :]
        for size, part in zip(self.shape, rows, strict=False):
            if type(part) is not slice or range(size)[part] != range(size):
                self._recording.refuse("it indexes the rows")
        if self._node.has_last_axis and len(last) == 1 and type(last[0]) is slice:
            return self._columns(range(self.shape[-1])[last[0]])
        if last not in (((0,), (-1,)) if self._node.has_last_axis else ((), (None,))):
            self._recording.refuse("it indexes by something other than slices")
        return self._reshaped(self._node.rows_shape + (1,) * (last == (None,)))

    def reshape(self, *shape: Any) -> Tracer:
        return self._reshaped(self._hollow().reshape(*shape).shape)

    def squeeze(self, axis: Any = None) -> Tracer:
        return self._reshaped(self._hollow().squeeze(axis).shape)

    def _expand_dims(self, axis: Any) -> Tracer:
        return self._reshaped(np.expand_dims(self._hollow(), axis).shape)

    def _hollow(self) -> np.ndarray[Any, Any]:
        """An array of this shape whose elements take no memory, on which NumPy can work out a shape."""
        return np.empty(self.shape, np.dtype([]))

    def _reshaped(self, shape: tuple[int, ...]) -> Tracer:
        node = self._node
        if shape == node.shape:
            return self._view(self.copy())
        if node.columns is not None or shape not in (node.rows_shape, (*node.rows_shape, 1)):
            self._recording.refuse(f"it indexes or reshapes {node.shape} to {shape}")
        return self._view(self._record(graph.with_last_axis, (shape != node.rows_shape,), self))

    def _split(self, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
        width = self.shape[-1]
        in_two = np.asarray(indices_or_sections).tolist() in (2, [width // 2])
        if not in_two or axis not in (-1, self.ndim - 1):
            self._recording.refuse("it splits other than into two column halves")
        return [self._columns(range(width // 2)), self._columns(range(width // 2, width))]

    def _columns(self, columns: range) -> Tracer:
        width = self.shape[-1]
        halves = [range(width // 2), range(width // 2, width)]
        if columns == range(width):
            return self._view(self.copy())
        if columns not in halves or width % 2 or not self._recording.has_columns:
            self._recording.refuse("it slices other than into two column halves")
        return self._view(self._record(graph.column_half, (columns == halves[1],), self))

    def _view(self, view: Tracer) -> Tracer:
        view._is_shared = self._is_shared = True
        return view


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.clip: Tracer._clip,
    np.round: Tracer.round,
    np.around: Tracer.round,
    np.copy: Tracer.copy,
    np.astype: Tracer.astype,
    np.full_like: Tracer._full_like,
    np.zeros_like: partial(Tracer._full_like, fill_value=0),
    np.ones_like: partial(Tracer._full_like, fill_value=1),
    np.sum: Tracer.sum,
    np.mean: Tracer.mean,
    np.var: Tracer.var,
    np.std: Tracer.std,
    np.max: Tracer.max,
    np.amax: Tracer.max,
    np.min: Tracer.min,
    np.amin: Tracer.min,
    np.linalg.norm: Tracer._norm,
    np.split: Tracer._split,
    np.array_split: Tracer._split,
    np.hsplit: lambda z, sections: z._split(sections, axis=min(1, z.ndim - 1)),
    np.reshape: Tracer.reshape,
    np.squeeze: Tracer.squeeze,
    np.expand_dims: Tracer._expand_dims,
    np.shape: operator.attrgetter("shape"),
    np.ndim: operator.attrgetter("ndim"),
}
