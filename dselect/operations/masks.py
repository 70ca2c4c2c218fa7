"""Block masks: one boolean for each square of a matrix."""

import math
import operator
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dselect.fusion.views import Array, broadcasts_to
from dselect.opencl.integers import ceil_div
from dselect.operations.operands import adopted

Mask = NDArray[np.bool_]

# Masks whose live shares are within a fifth of each other share a key.
LIVE_STEPS_PER_DOUBLING = 4


def as_mask(name: str, value: Any) -> Mask:
    mask = np.asarray(adopted(value))
    if mask.dtype != bool:
        raise TypeError(f"{name} has dtype {mask.dtype}; pass a boolean array with one entry per block")
    return mask


def block_size(value: Any) -> int:
    try:
        block = operator.index(value)
    except TypeError:
        raise TypeError(f"mask_block is {value!r}; pass a whole number of elements") from None
    if block < 1:
        raise ValueError(f"mask_block is {block}; it must be at least 1")
    return block


def mask_shape(rows: int, columns: int, block: int) -> tuple[int, int]:
    return ceil_div(rows, block), ceil_div(columns, block)


def fit_mask(name: str, mask: Mask, shape: tuple[int, ...], lost_axes: tuple[int, ...], block: int) -> Mask:
    """The mask for an array of this shape, with both matrix axes. It may have a batch of its own.

    `lost_axes` are the matrix axes, -2 and -1, that the array lacks.
    """
    sizes = list(shape)
    for axis in reversed(lost_axes):
        sizes.insert(len(sizes) + axis + 1, 1)
    expected = mask_shape(sizes[-2], sizes[-1], block)
    if lost_axes and mask.shape == (math.prod(expected),):
        return mask.reshape(expected)
    batch = tuple(sizes[:-2])
    if mask.shape[-2:] != expected or not broadcasts_to(mask.shape[:-2], batch):
        leading = f", after any leading axes that broadcast to {batch}" if batch and mask.ndim > 2 else ""
        raise ValueError(
            f"{name} has shape {mask.shape}, but an array of shape {shape} in blocks of "
            f"mask_block={block} needs one of shape {expected}{leading}"
        )
    return mask


def live_share(mask: Mask | None) -> float:
    """Never zero, which as an amount of work would read as another kernel."""
    return 1.0 if mask is None or not mask.size else max(1, int(np.count_nonzero(mask))) / mask.size


def mask_key(mask: Mask | None, block: int) -> Hashable:
    """Equal for masks that save about as much."""
    return None if mask is None else (block, round(LIVE_STEPS_PER_DOUBLING * math.log2(live_share(mask))))


def zero_dead_blocks(array: Array, mask: Mask, block: int) -> None:
    """Overwrite the blocks of the last two axes that the mask calls false."""
    rows, columns = array.shape[-2:]
    zero, column_blocks = np.zeros((), array.dtype), np.arange(columns) // min(block, max(columns, 1))
    for band, row in enumerate(range(0, rows, block)):  # so that no mask is as large as the array
        np.copyto(array[..., row : row + block, :], zero, where=~mask[..., band : band + 1, column_blocks])
