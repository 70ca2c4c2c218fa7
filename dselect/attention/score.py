"""Records a score function once a call, so that it can be run on any part of the scores.

The function is written for the whole scores, and so are the arrays that it captures. It is called on a
stand-in that notes each elementwise NumPy call. The notes are played back on a block, with the matching parts
of those arrays, or on the tracer, which knows fewer functions but turns them into OpenCL C.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dselect.fusion.views import Array, broadcasts_to, compact

# The elementwise functions that are not ufuncs.
_ELEMENTWISE = {
    np.where,
    np.clip,
    np.nan_to_num,
    np.round,
    np.copy,
    np.full_like,
    np.zeros_like,
    np.ones_like,
}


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


def record(function: Callable[[Any], Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Score:
    """`function` for scores of this shape and dtype, with the values that it captures now."""
    steps: list[_Step] = []
    try:
        result = function(_StandIn(steps, _SCORES, shape, dtype))
    except Exception:  # If the fault is the function's own, it comes again with the real scores.
        return Score(function, None)
    if not isinstance(result, _StandIn):
        return Score(function, None)
    del steps[next((i + 1 for i, step in enumerate(steps) if step is result.step), 0) :]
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
    """Raises at whatever is not elementwise."""

    def __init__(self, steps: list[_Step], step: _Step, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._steps, self.step = steps, step
        self.shape, self.ndim, self.size, self.dtype = shape, len(shape), math.prod(shape), dtype

    def _then(self, function: Callable[..., Any], *operands: Any) -> _StandIn:
        self._steps.append(_Step(function, tuple(map(_operand, operands))))
        return _StandIn(self._steps, self._steps[-1], self.shape, self.dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", [None])
        if method != "__call__" or ufunc.signature or ufunc.nout > 1 or options:
            return NotImplemented
        return _deliver(self._then(ufunc, *inputs), out)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        out = kwargs.pop("out", None)
        if function not in _ELEMENTWISE or any(map(np.ndim, kwargs.values())):
            return NotImplemented
        if function is np.where and len(args) == 1:  # That finds indices.
            return NotImplemented
        return _deliver(self._then(partial(function, **kwargs), *args), out)

    def __setitem__(self, index: Any, value: Any) -> None:
        """`s[condition] = number`, or `s[..., mask] = number`."""
        is_trailing = isinstance(index, tuple) and len(index) == 2 and index[0] is ...
        where = index[1] if is_trailing else index
        is_mask = isinstance(where, np.ndarray) and where.dtype == bool
        fits = is_mask and where.shape == (self.shape[-where.ndim :] if is_trailing else self.shape)
        if not (fits or isinstance(index, _StandIn)) or np.ndim(value):
            raise TypeError("not elementwise")
        self.step = self._then(np.where, where, value, self).step

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("not elementwise")

    __bool__ = __array__

    def astype(self, dtype: Any, *, copy: bool = True) -> _StandIn:
        return self._then(lambda values: values.astype(dtype), self)

    def clip(self, min: Any = None, max: Any = None) -> _StandIn:
        return self._then(np.clip, self, min, max)

    def copy(self) -> _StandIn:
        return _StandIn(self._steps, self.step, self.shape, self.dtype)


def _operand(value: Any) -> Any:
    if isinstance(value, _StandIn):
        return value.step
    return value if value is None or np.isscalar(value) else np.asarray(value)


def _deliver(result: _StandIn, out: Any) -> Any:
    if out is None:
        return result
    if not isinstance(out, _StandIn):
        return NotImplemented
    out.step = result.step
    return out
