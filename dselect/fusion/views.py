"""Broadcast views of strided arrays, which repeat no element in memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def compact(array: Array) -> Array:
    """The array with its broadcast axes cut to one element, so that a copy of it repeats nothing."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def broadcast(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else np.broadcast_to(array, shape)


def conform(array: Array, dtype: np.dtype[Any]) -> Array:
    """The array itself if it is aligned and of this dtype, or else a copy that is."""
    if array.dtype == dtype and array.flags.aligned:
        return array
    return broadcast(compact(array).astype(dtype), array.shape)


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
