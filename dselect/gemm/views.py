"""Views of strided arrays, and block masks over them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dselect.fusion.views import Array as Array
from dselect.fusion.views import broadcast as broadcast
from dselect.fusion.views import broadcasts_to as broadcasts_to
from dselect.fusion.views import compact as compact
from dselect.fusion.views import conform as conform
from dselect.opencl.integers import ceil_div

Mask = NDArray[np.bool_]


def mask_shape(rows: int, columns: int, block: int) -> tuple[int, int]:
    return ceil_div(rows, block), ceil_div(columns, block)


def zero_dead_blocks(array: Array, mask: Mask, block: int) -> None:
    """Overwrite the blocks of the last two axes that the mask calls false."""
    rows, columns = array.shape[-2:]
    zero, column_blocks = np.zeros((), array.dtype), np.arange(columns) // min(block, max(columns, 1))
    for band, row in enumerate(range(0, rows, block)):  # so that no mask is as large as the array
        np.copyto(array[..., row : row + block, :], zero, where=~mask[..., band : band + 1, column_blocks])
