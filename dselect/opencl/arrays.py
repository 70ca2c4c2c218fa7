"""Where the elements of a strided array lie."""

import functools
import math
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dselect.opencl.view import DeviceView

Array = NDArray[Any]


def without_gaps(array: Array) -> Array:
    """The array itself if it uses all the memory that it spans, or else a copy that does."""
    distinct = array[tuple([slice(None if stride else 1) for stride in array.strides])]
    if sum(span(distinct)) <= distinct.nbytes:
        return array
    return np.broadcast_to(distinct.copy(order="K"), array.shape)


def geometry(view: Array | DeviceView) -> Hashable:
    """What tells one view of a resident from another: where it starts, its shape and its strides."""
    if not isinstance(view, DeviceView):
        return view.ctypes.data, view.shape, view.strides
    whole: Any = view.owner  # A copy that was evicted may come back in another layout.
    return view.offset, view.shape, view.strides, whole.offset, whole.strides


def element_strides(array: Array | DeviceView) -> tuple[int, ...]:
    return _in_elements(array.strides, array.itemsize)


@functools.lru_cache(maxsize=1024)
def _in_elements(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(stride // itemsize for stride in strides)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """In elements, for row-major order."""
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def span(array: Array) -> tuple[int, int]:
    """Bytes from the first element back to the lowest address in use, and on to the end of the highest."""
    return _span(array.shape, array.strides, array.itemsize)


@functools.lru_cache(maxsize=1024)
def _span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    before, after = 0, itemsize
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            before -= (length - 1) * stride
        else:
            after += (length - 1) * stride
    return before, after


def memory_at(address: int, nbytes: int) -> Array:
    """Raw bytes, which the caller must keep alive."""
    interface = {"version": 3, "data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def buffer_refusal(dtype: np.dtype[Any], nbytes: int, largest_bytes: int) -> str | None:
    """Why a device's buffer cannot hold such an array."""
    if dtype.hasobject or not dtype.isnative:
        return f"cannot hold an array of {dtype} (convert it to numbers in this machine's byte order)"
    if nbytes > largest_bytes:
        return f"has buffers of at most {largest_bytes} bytes, and an array takes {nbytes} (split it)"
    return None
