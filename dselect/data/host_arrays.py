"""NumPy arrays that nobody can change."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dselect.data.space import Array


def sealed(array: Array) -> Array:
    """A view that cannot be made writable again. `array` itself, which may be the user's, is left alone."""
    if array.dtype.hasobject:  # References cannot be seen as bytes, so these have only their flag.
        return read_only(array)
    # As bytes, since the array interface cannot describe every dtype.
    return as_strided(array.view(f"V{array.itemsize}"), writeable=False).view(array.dtype)


def read_only(array: Array) -> Array:
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view


def snapshot(array: Array, dtype: np.dtype[Any]) -> Array:
    """A read-only copy, which holds what is repeated along an axis only once."""
    distinct = array[(*[slice(None if stride else 1) for stride in array.strides], ...)]
    copy = distinct.astype(dtype, order="K")
    copy.flags.writeable = False
    return copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)


def aligned(array: Array) -> Array:
    """Kernels step through an array in whole elements, which a field of packed records does not allow."""
    return array if array.flags.aligned else snapshot(array, array.dtype)


def is_masked(value: Any) -> bool:
    """A resident would lose the mask. Asking NumPy would import all of `numpy.ma`."""
    return isinstance(value, np.ndarray) and hasattr(value, "mask")
