"""Views of strided arrays, and block masks over them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dselect.gemm.rounding import ceil_div

Array = NDArray[Any]
Mask = NDArray[np.bool_]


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


def mask_shape(rows: int, columns: int, block: int) -> tuple[int, int]:
    return ceil_div(rows, block), ceil_div(columns, block)


def zero_dead_blocks(array: Array, mask: Mask, block: int) -> None:
    """Overwrite the blocks of the last two axes that the mask calls false."""
    rows, columns = array.shape[-2:]
    zero, column_blocks = np.zeros((), array.dtype), np.arange(columns) // min(block, max(columns, 1))
    for band, row in enumerate(range(0, rows, block)):  # so that no mask is as large as the array
        np.copyto(array[..., row : row + block, :], zero, where=~mask[..., band : band + 1, column_blocks])
