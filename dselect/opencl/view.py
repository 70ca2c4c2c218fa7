"""An array that lies in a device's own memory, seen as NumPy sees one in the host's."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

if TYPE_CHECKING:
    import pyopencl as cl


@dataclass(frozen=True, eq=False)
class DeviceView:
    """Slicing, transposing and broadcasting it are arithmetic on the host. `np.asarray` downloads it."""

    queue: cl.CommandQueue  # any that reaches the buffer
    buffer: cl.Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]
    offset: int = 0  # of the first element, in elements
    owner: object = None  # kept alive, so that the buffer is not given to another array

    @classmethod
    def dense(
        cls, queue: cl.CommandQueue, buffer: cl.Buffer, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> DeviceView:
        """The start of `buffer`, in row-major order."""
        return cls(queue, buffer, shape, _dense_strides(shape, dtype.itemsize), dtype)

    @classmethod
    def of(cls, queue: cl.CommandQueue, array: Any) -> DeviceView:
        """A `pyopencl.array.Array` in the queue's context."""
        offset = array.offset // array.dtype.itemsize
        return cls(queue, array.base_data, array.shape, tuple(array.strides), array.dtype, offset, array)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def mT(self) -> DeviceView:
        return replace(self, shape=_swap_last(self.shape), strides=_swap_last(self.strides))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> DeviceView:
        """NumPy's basic indexing: whole numbers, slices, `None` and `...`."""
        parts = index if isinstance(index, tuple) else (index,)
        shape, strides, axis, skipped_bytes = list(self.shape), list(self.strides), 0, 0
        for part in parts:
            if part is ...:
                axis += self.ndim - (len(parts) - 1 - parts.count(None))
            elif part is None:
                shape.insert(axis, 1)
                strides.insert(axis, 0)
                axis += 1
            elif isinstance(chosen := range(shape[axis])[part], range):
                skipped_bytes += strides[axis] * chosen.start
                shape[axis], strides[axis] = len(chosen), strides[axis] * chosen.step
                axis += 1
            else:
                skipped_bytes += strides.pop(axis) * chosen
                del shape[axis]
        offset = self.offset + skipped_bytes // self.itemsize
        return DeviceView(self.queue, self.buffer, (*shape,), (*strides,), self.dtype, offset, self.owner)

    def __setitem__(self, index: Any, values: NDArray[Any]) -> None:
        """Upload a few contiguous rows, one at a time."""
        import pyopencl as cl

        target = self[index]
        for row in np.ndindex(target.shape[:-1]):
            data = np.ascontiguousarray(values[row], self.dtype)
            offset_bytes = target[row].offset * self.itemsize
            cl.enqueue_copy(self.queue, self.buffer, data, dst_offset=offset_bytes).wait()

    def broadcast_to(self, shape: tuple[int, ...]) -> DeviceView:
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(0,) * (len(shape) - self.ndim) + tuple(strides))

    def merge_leading(self, axes: int) -> DeviceView:
        """With its first `axes` axes as one. A single stride must step through them."""
        steps = [stride for size, stride in zip(self.shape[:axes], self.strides, strict=False) if size > 1]
        shape = math.prod(self.shape[:axes]), *self.shape[axes:]
        return replace(self, shape=shape, strides=(steps[-1] if steps else 0, *self.strides[axes:]))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        import pyopencl as cl

        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        memory = np.empty(sum(map(abs, reaches)) + self.itemsize, np.uint8)
        cl.enqueue_copy(self.queue, memory, self.buffer, src_offset=self.offset * self.itemsize - before)
        return np.asarray(np.ndarray(self.shape, self.dtype, memory, before, self.strides), dtype)


def _dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _swap_last(values: tuple[int, ...]) -> tuple[int, ...]:
    return *values[:-2], values[-1], values[-2]
