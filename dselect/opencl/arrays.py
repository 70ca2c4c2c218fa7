"""Where the elements of a strided host array lie."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def distinct(array: Array) -> Array:
    """A view that leaves out what broadcasting repeats."""
    return array[tuple([slice(None if stride else 1) for stride in array.strides])]


def geometry(view: Array) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """What tells one view of an array from another: its address, shape and strides."""
    return view.ctypes.data, view.shape, view.strides


def element_strides(array: Array) -> tuple[int, ...]:
    return tuple([stride // array.itemsize for stride in array.strides])


def span(array: Array) -> tuple[int, int]:
    """Bytes from the first element back to the lowest address in use, and on to the end of the highest."""
    before, after = 0, array.itemsize
    for length, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            before -= (length - 1) * stride
        else:
            after += (length - 1) * stride
    return before, after


def memory_at(address: int, nbytes: int) -> Array:
    """Raw bytes, which the caller must keep alive."""
    interface = {"version": 3, "data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
