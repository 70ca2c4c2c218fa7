"""Attention in NumPy, a block of the scores at a time.

Each query keeps its greatest score so far and the sum of its weights. When the greatest grows, what has been
summed is scaled down to match.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dselect.attention.problem import Problem
from dselect.attention.score import narrowed
from dselect.fusion.views import Array, broadcast, broadcasts_to, compact

# Blocks of scores take an eighth of the inputs' size, within these bounds. Smaller ones spend their time in
# Python, and larger ones leave the cache.
LEAST_BLOCK_ELEMENTS = 1 << 15
MOST_BLOCK_ELEMENTS = 1 << 18
BLOCK_QUERIES = 256
# With shorter bands of the mask than this, several share a block, and their dead parts are computed too.
LEAST_BAND_ROWS = 32

Heads = tuple[int | slice, ...]
Keys = slice | Array  # Those of a block, as a range or as indices.
Scorer = Callable[[Heads, slice, Keys], Array]


def attend(problem: Problem) -> None:
    """Fill `problem.out`."""
    batch = problem.out.shape[:-2]
    q, k, v, mask = (
        None if array is None else broadcast(array, batch + array.shape[-2:])
        for array in (problem.q, problem.k, problem.v, problem.mask)
    )
    assert q is not None and k is not None and v is not None
    inputs = problem.q.size + problem.k.size + problem.v.size
    elements = min(max(inputs // 8, LEAST_BLOCK_ELEMENTS), MOST_BLOCK_ELEMENTS)
    problem = problem._replace(q=q, k=k, v=v, mask=mask)

    bands = list(_bands(problem))
    rows, depth = bands[0].stop, max(q.shape[-1], v.shape[-1])
    is_converted = mask is not None or not k.dtype == v.dtype == problem.sum_dtype  # so k and v are copied
    block_keys = max(1, min(k.shape[-2], elements // max(rows, depth * is_converted)))
    block_heads = elements // (max(rows, depth * is_converted) * max(block_keys, depth))
    if mask is not None and math.prod(compact(mask).shape[:-2]) > 1:
        block_heads = 1  # Each has its own blocks to skip.

    with np.errstate(all="ignore"):  # as the kernels
        scorer = _scorer(problem)
        for heads in _groups(batch, block_heads):
            for queries in bands:
                blocks = _live_keys(problem, heads, queries, block_keys)
                problem.out[heads][..., queries, :] = _attend_band(problem, scorer, heads, queries, blocks)


def _attend_band(
    problem: Problem, scorer: Scorer, heads: Heads, queries: slice, blocks: Iterator[Keys]
) -> Any:
    dtype = problem.sum_dtype
    greatest: Any = np.finfo(dtype).min  # From -inf, a score of -inf would have a weight of NaN.
    output: Any = None
    total: Any = None
    for keys in blocks:
        scores, hidden = scorer(heads, queries, keys), _hidden(problem, heads, queries, keys)
        if hidden is not None:
            np.copyto(scores, -np.inf, where=hidden)
        earlier, greatest = greatest, np.maximum(greatest, scores.max(axis=-1, keepdims=True))
        weights = np.exp(np.subtract(scores, greatest, out=scores), out=scores)
        sums = weights @ np.ones((weights.shape[-1], 1), dtype)  # several times faster than sum()
        weighted = _weighted(weights, _rows(problem.v, heads, keys, dtype), hidden)
        if output is not None:
            kept = np.exp(earlier - greatest)
            weighted += output * kept
            sums += total * kept
        output, total = weighted, sums
    if output is None:
        return 0
    output /= total
    if not total.all():
        np.copyto(output, 0, where=total == 0)
    return output


def _weighted(weights: Array, values: Array, hidden: Array | None) -> Array:
    """`weights @ values`, but a NaN or infinity reaches only the queries that see its key."""
    if hidden is None or (finite := np.isfinite(values)).all():
        return weights @ values
    result: Array = weights @ np.where(finite, values, 0)
    for key in np.unique(np.nonzero(~finite)[-2]):
        rest = np.where(finite[..., key, None, :], 0, values[..., key, None, :])
        result += np.where(hidden[..., key, None], 0, weights[..., key, None] * rest)
    return result


def _rows(array: Array, heads: Heads, rows: Keys, dtype: np.dtype[Any]) -> Array:
    return array[heads][..., rows, :].astype(dtype, copy=False)


def _scorer(problem: Problem) -> Scorer:
    """Gives a block of the scores, as a new array, after the score function."""
    dtype, score, shape = problem.sum_dtype, problem.score, problem.scores_shape

    def products(heads: Heads, queries: slice, keys: Keys) -> Array:
        scaled = _rows(problem.q, heads, queries, dtype) * problem.scale
        return scaled @ _rows(problem.k, heads, keys, dtype).mT

    if score is None:
        return products
    if score.steps is None:
        result = score.function(products((), slice(None), slice(None)))
        whole = broadcast(narrowed(_checked(result, shape), dtype), shape)
        return lambda heads, queries, keys: whole[heads][..., queries, keys].astype(dtype)

    def scored(heads: Heads, queries: slice, keys: Keys) -> Array:
        def part(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return value
            rows = compact(broadcast(value, shape)[heads][..., queries, :])
            return rows[..., keys] if rows.shape[-1] > 1 else rows

        block = products(heads, queries, keys)
        np.copyto(block, narrowed(_checked(score.play(block, part), block.shape), dtype))
        return block

    return scored


def _checked(result: Any, shape: tuple[int, ...]) -> Array:
    if result is None:
        raise TypeError("score returned None; return the array that it computes")
    array = np.asarray(result)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"score returned {array.dtype} values; return real numbers")
    if not broadcasts_to(array.shape, shape):
        raise ValueError(f"score returned shape {array.shape} for scores of shape {shape}; keep their shape")
    return array


def _groups(batch: tuple[int, ...], most: int) -> Iterator[Heads]:
    """Indices of the leading axes that cover them, with up to `most` heads in each, and at least one."""
    axis = next(axis for axis in range(len(batch) + 1) if math.prod(batch[axis:]) <= max(most, 1))
    if axis == 0:
        yield ()
        return
    step = max(most, 1) // math.prod(batch[axis:])
    for outer in np.ndindex(batch[: axis - 1]):
        for first in range(0, batch[axis - 1], step):
            yield (*outer, slice(first, first + step))


def _bands(problem: Problem) -> Iterator[slice]:
    count = problem.q.shape[-2]
    follows_mask = problem.mask is not None and problem.mask_block >= LEAST_BAND_ROWS
    band = problem.mask_block if follows_mask else count
    for start in range(0, count, band):
        end = min(start + band, count)
        for first in range(start, end, BLOCK_QUERIES):
            yield slice(first, min(first + BLOCK_QUERIES, end))


def _mask_rows(problem: Problem, heads: Heads, queries: slice) -> Array:
    """The rows of the mask that the queries lie in. The heads of a group share them."""
    assert problem.mask is not None
    mask, block = problem.mask[heads], problem.mask_block
    shared: Array = mask[(0,) * (mask.ndim - 2)]
    return shared[queries.start // block : (queries.stop - 1) // block + 1]


def _live_keys(problem: Problem, heads: Heads, queries: slice, most: int) -> Iterator[Keys]:
    """The keys that any of the queries sees, `most` at a time."""
    count = min(problem.k.shape[-2], queries.stop) if problem.causal else problem.k.shape[-2]
    if problem.mask is None:
        yield from (slice(first, min(first + most, count)) for first in range(0, count, most))
        return
    live = np.flatnonzero(_mask_rows(problem, heads, queries).any(axis=0).repeat(problem.mask_block)[:count])
    for first in range(0, live.size, most):
        keys = live[first : first + most]
        yield slice(keys[0], keys[-1] + 1) if keys[-1] - keys[0] < keys.size else keys


def _hidden(problem: Problem, heads: Heads, queries: slice, keys: Keys) -> Array | None:
    """Which query does not see which key, or None if all see all."""
    if problem.mask is None and not problem.causal:
        return None
    rows = np.arange(queries.start, queries.stop)
    columns = np.arange(keys.start, keys.stop) if isinstance(keys, slice) else keys
    hidden = columns > rows[:, None] if problem.causal and columns[-1] > rows[0] else None
    if problem.mask is not None and len(live := _mask_rows(problem, heads, queries)) > 1:
        block = problem.mask_block
        dead: Array = ~live[:, columns // block][rows // block - queries.start // block]
        return dead if hidden is None else dead | hidden
    return hidden
