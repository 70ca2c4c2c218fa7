"""Records a score function once a call, so that it can be run on any part of the scores.

The function is written for the whole scores, and so are the arrays that it captures. It is called on a
stand-in that notes each elementwise NumPy call. The notes are played back on a block, with the matching parts
of those arrays, or on the tracer, which knows fewer functions but turns them into OpenCL C.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dselect.fusion import Fused, NotFusable, trace
from dselect.fusion.recording import Recording
from dselect.fusion.views import Array, broadcasts_to, compact

# The elementwise functions that are not ufuncs, and how many of their arguments are operands.
_ELEMENTWISE: dict[Any, range] = {
    np.where: range(3, 4),  # With one, it finds indices.
    np.clip: range(1, 4),
    np.round: range(1, 3),
    np.full_like: range(1, 3),
    **dict.fromkeys([np.nan_to_num, np.copy, np.zeros_like, np.ones_like], range(1, 2)),
}

# Beside a larger term, a float32 score is rounded by more than 6e-5.
LARGE_TERM = 1024


class _Step(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Any, ...]  # Earlier steps, arrays and numbers.


_SCORES = _Step(np.asarray, ())


class Score(NamedTuple):
    function: Callable[[Any], Any]
    steps: list[_Step] | None  # The last gives the result. None if the function needs the whole scores.

    @property
    def arrays(self) -> list[Array]:
        return [each for step in self.steps or () for each in step.operands if isinstance(each, np.ndarray)]

    def play(self, scores: Any, adapt: Callable[[Any], Any]) -> Any:
        """The function of `scores`, with `adapt(value)` in place of each array or number that it captured."""
        assert self.steps is not None
        results = {id(_SCORES): scores}
        for step in self.steps:
            operands = [results[id(x)] if isinstance(x, _Step) else adapt(x) for x in step.operands]
            scores = results[id(step)] = step.function(*operands)
        return scores

    def traced(self, shape: tuple[int, ...], dtype: np.dtype[Any], is_transposed: bool = False) -> Fused:
        """The function in the scores' own dtype, of them or of their transpose; or `NotFusable`."""
        self._check_narrowing(dtype)

        def adapt(value: Any) -> Any:
            if not isinstance(value, np.ndarray | np.generic):
                return value
            array = narrowed(np.asarray(value), dtype)
            return np.atleast_2d(array).mT if is_transposed else array

        shape = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
        with np.errstate(all="ignore"):
            return trace(lambda scores: self.play(scores, adapt).astype(dtype, copy=False), shape, dtype)

    def _check_narrowing(self, dtype: np.dtype[Any]) -> None:
        """Large terms may cancel or overflow, where NumPy's wider arithmetic would not."""
        values = [each for step in self.steps or () for each in step.operands if type(each) is not _Step]
        is_wide = any(not np.can_cast(getattr(each, "dtype", dtype), dtype) for each in values)
        if is_wide and any(step.function in (np.exp, np.expm1) for step in self.steps or ()):
            raise NotFusable(f"its exponential could overflow in {dtype} (give its arrays that dtype)")
        if is_wide and len(values) > 1 and sum(map(_is_large, values)) > 1:
            raise NotFusable(f"it combines large values in more than {dtype} (combine them beforehand)")


def _is_large(value: Any) -> bool:
    array = compact(np.asarray(value))
    return array.dtype.kind in "fiu" and bool(((abs(array) > LARGE_TERM) & np.isfinite(array)).any())


def record(function: Callable[[Any], Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Score:
    """`function` for scores of this shape and dtype, with the values that it captures now."""
    recording, steps = Recording(has_columns=True), list[_Step]()
    try:
        with np.errstate(all="ignore"):
            result = function(_StandIn(recording, steps, _SCORES, shape, dtype))
        recording.check_watched()
    except Exception:  # If the fault is the function's own, it comes again with the real scores.
        return Score(function, None)
    if recording.refusal or type(result) is not _StandIn:
        return Score(function, None)
    last, kept = result.step, weakref.ref(recording)
    del result, recording
    if kept() is not None:  # The function has put a stand-in by, where its caller expects the scores.
        return Score(function, None)
    del steps[next((i + 1 for i, step in enumerate(steps) if step is last), 0) :]
    score = Score(function, steps)
    for array in score.arrays:
        if not broadcasts_to(array.shape, shape):
            raise ValueError(
                f"score uses an array of shape {array.shape}, which does not broadcast to the scores' "
                f"{shape}; give it axes (..., queries, keys), with 1 where it does not vary"
            )
    return score


def narrowed(array: Array, dtype: np.dtype[Any]) -> Array:
    """In the scores' dtype, so that a float64 bias fuses too. What was finite stays so."""
    if array.dtype in (dtype, bool) or not np.can_cast(array.dtype, np.float64, "same_kind"):
        return array
    with np.errstate(over="raise"):
        try:
            return compact(array).astype(dtype)
        except FloatingPointError:
            array, largest = compact(array), np.finfo(dtype).max
            return np.where(np.isinf(array), array, array.clip(-largest, largest)).astype(dtype)


class _StandIn(NDArrayOperatorsMixin):
    """Refuses whatever is not elementwise. The refusal stands even if the function catches it."""

    def __init__(
        self, recording: Recording, steps: list[_Step], step: _Step, shape: tuple[int, ...], dtype: Any
    ) -> None:
        self._recording, self._steps, self.step = recording, steps, step
        self.shape, self.ndim, self.size, self.dtype = shape, len(shape), math.prod(shape), dtype

    def _then(self, function: Callable[..., Any], *values: Any) -> _StandIn:
        operands = [self._operand(each) for each in values]
        dtype = function(*map(_emptied, operands)).dtype
        step = _Step(function, tuple([x.step if type(x) is _StandIn else x for x in operands]))
        self._steps.append(step)
        return _StandIn(self._recording, self._steps, step, self.shape, dtype)

    def _operand(self, value: Any) -> Any:
        is_own = type(value) is _StandIn and value._recording is self._recording
        return value if is_own or value is None or np.isscalar(value) else self._recording.snapshot(value)

    def _deliver(self, result: _StandIn, out: Any) -> _StandIn:
        if out is None:
            return result
        if type(out) is not _StandIn:
            self._refuse()
        out.step = result.astype(out.dtype, copy=False).step
        return out

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._recording.refuse("it is not elementwise")

    __array__ = __bool__ = __float__ = __getitem__ = __iter__ = __reduce_ex__ = __str__ = _refuse

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray  # For `isinstance`, or a function could take a path that real scores would not.

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            self._refuse()
        raise AttributeError(name)

    def __len__(self) -> int:
        return self.shape[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        out = options.pop("out", [None])[0]
        if method != "__call__" or ufunc.signature or ufunc.nout > 1 or options:
            self._refuse()
        return self._deliver(self._then(ufunc, *inputs), out)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in (np.shape, np.ndim):
            return getattr(self, function.__name__)
        out = kwargs.pop("out", None) if kwargs.pop("copy", True) else self
        if len(args) not in _ELEMENTWISE.get(function, ()) or any(map(np.ndim, kwargs.values())):
            self._refuse()
        return self._deliver(self._then(partial(function, **kwargs), *args), out)

    def __setitem__(self, index: Any, value: Any) -> None:
        """`s[condition] = number`, or `s[..., mask] = number`."""
        is_trailing = isinstance(index, tuple) and len(index) == 2 and index[0] is ...
        where = index[1] if is_trailing else index
        is_mask = isinstance(where, np.ndarray) and where.dtype == bool
        if not is_mask or where.shape != self.shape[-where.ndim * is_trailing :] or np.ndim(value):
            self._refuse()
        self._deliver(self._then(np.where, where, value, self), self)

    def astype(self, dtype: Any, *, copy: bool = True) -> _StandIn:
        if np.dtype(dtype) == self.dtype:
            return self.copy() if copy else self
        return self._then(methodcaller("astype", dtype), self)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> _StandIn:
        return self._deliver(self._then(np.clip, self, min, max), out)

    def round(self, decimals: int = 0) -> _StandIn:
        return self._then(np.round, self, decimals)

    def copy(self) -> _StandIn:
        return _StandIn(self._recording, self._steps, self.step, self.shape, self.dtype)


def _emptied(operand: Any) -> Any:
    """With no elements, for NumPy to tell a result's dtype."""
    return np.empty(0, operand.dtype) if isinstance(operand, np.ndarray) else operand
