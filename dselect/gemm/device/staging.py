"""Copies to and from a device that has memory of its own."""

import numpy as np
import pyopencl as cl

from dselect.gemm.device.memory import (
    Array,
    DeviceArray,
    Session,
    element_strides,
    memory_at,
    span,
)
from dselect.gemm.views import compact


class StagedSession(Session):
    """A session whose arrays are copied through pooled buffers, on the queue `copies`.

    If that is a second queue, one session's copies run beside another's kernels.
    """

    def __init__(self, queue: cl.CommandQueue, copies: cl.CommandQueue) -> None:
        super().__init__(queue)
        self.copies = copies
        self._downloads: list[tuple[Array, cl.Buffer]] = []

    def read(self, array: Array) -> DeviceArray:
        """Start to upload `array`. One without gaps goes as it lies, transposed or reversed too."""
        distinct = compact(array)
        if sum(span(distinct)) > distinct.nbytes:
            array = np.broadcast_to(distinct.copy(order="K"), array.shape)
        before, after = span(array)
        buffer = self.scratch(before + after)
        self._alive.append(array)
        memory = memory_at(array.ctypes.data - before, before + after)
        self._events.append(cl.enqueue_copy(self.copies, buffer, memory, is_blocking=False))
        self.latest = [*self.latest, self._events[-1]]
        self.copies.flush()  # Another queue may wait for an event only once its own has been flushed.
        return DeviceArray(buffer, before // array.itemsize, element_strides(array))

    def write(self, array: Array) -> DeviceArray:
        """A dense buffer that is downloaded into `array` when the session ends."""
        dense = array if array.flags.c_contiguous else self._stand_in(array)
        buffer = self.scratch(array.nbytes)
        self._downloads.append((dense, buffer))
        return DeviceArray(buffer, 0, element_strides(dense))

    def _fetch_outputs(self) -> None:
        self.queue.flush()
        while self._downloads:
            dense, buffer = self._downloads.pop()
            event = cl.enqueue_copy(self.copies, dense, buffer, wait_for=self.latest, is_blocking=False)
            self._events.append(event)
