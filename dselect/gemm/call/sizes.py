"""All that follows from the operands' shapes, by the rules of `numpy.matmul`, and its errors."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dselect.fusion.views import Array
from dselect.operations.task import ELEMENT_COST


class Sizes(NamedTuple):
    batch_shape: tuple[int, ...]
    m: int
    n: int
    k: int
    lost_axes: tuple[int, ...]  # the matrix axes, -2 and -1, that vector operands leave out of `shape`
    shape: tuple[int, ...]  # of the product
    size: int
    cost: int  # were it dense
    scale: tuple[int, ...]  # equal for products within a factor of two of each other, and closer in n and k


@lru_cache(maxsize=4096)
def sizes_of(a: tuple[int, ...], b: tuple[int, ...]) -> Sizes:
    if not (a and b and a[-1] == b[-min(len(b), 2)]) or not all(
        x == y or 1 in (x, y) for x, y in zip(reversed(a[:-2]), reversed(b[:-2]), strict=False)
    ):
        try:
            np.matmul(_hollow(a), _hollow(b))
        except ValueError as error:  # in NumPy's words, which name one size of each
            error.add_note(
                f"a has shape {a} and b has shape {b}, but they must be (..., m, k) and (..., k, n)"
            )
            raise
        raise ValueError(f"matmul: shapes {a} and {b} do not match")
    batch_shape, rows, columns = np.broadcast_shapes(a[:-2], b[:-2]), a[-2:-1], b[1:][-1:]
    shape = batch_shape + rows + columns
    size, k = math.prod(shape), a[-1]
    n, cost = math.prod(columns), size * k + ELEMENT_COST * (math.prod(a) + math.prod(b) + size)
    return Sizes(
        batch_shape=batch_shape,
        m=math.prod(rows),
        n=n,
        k=k,
        lost_axes=(-2,) * (not rows) + (-1,) * (not columns),
        shape=shape,
        size=size,
        cost=cost,
        scale=tuple(map(int.bit_length, (cost, size, n * n, k * k))),
    )


def check_out_shape(a: tuple[int, ...], b: tuple[int, ...], out: tuple[int, ...]) -> None:
    """NumPy lets a few other shapes than the product's pass. Ask it, with next to nothing to multiply."""
    k = min(a[-1], 2)
    try:
        np.matmul(_hollow((*a[:-1], k)), _hollow((*b[:-2], k, *b[1:][-1:])), out=_hollow(out))
    except ValueError as error:
        error.add_note(f"out has shape {out}, but the product of {a} and {b} has {sizes_of(a, b).shape}")
        raise


def _hollow(shape: tuple[int, ...]) -> Array:
    """A writable array of any shape that takes one element of memory."""
    return np.ndarray(shape, bool, np.zeros(1, bool), strides=(0,) * len(shape))
