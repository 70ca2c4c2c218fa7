"""Copies to and from a device that has memory of its own."""

import numpy as np
import pyopencl as cl

from dselect.opencl.arrays import Array, distinct, element_strides, memory_at, span
from dselect.opencl.session import DeviceArray, Session


class StagedSession(Session):
    """A session whose arrays are copied through pooled buffers, on the queue `copies`.

    If that is a second queue, the host makes one session's copies while another's kernels run. The host
    waits for each copy, which a driver needs it to do anyway for memory that is not pinned.
    """

    def __init__(self, queue: cl.CommandQueue, copies: cl.CommandQueue) -> None:
        super().__init__(queue)
        self.copies = copies

    def read(self, array: Array) -> DeviceArray:
        """Upload `array`. One without gaps goes as it lies, transposed or reversed too."""
        once = distinct(array)
        if sum(span(once)) > once.nbytes:
            array = np.broadcast_to(once.copy(order="K"), array.shape)
        before, after = span(array)
        buffer = self.scratch(before + after)
        self._copy(self.copies, buffer, memory_at(array.ctypes.data - before, before + after))
        return DeviceArray(buffer, before // array.itemsize, element_strides(array))

    def write(self, array: Array) -> DeviceArray:
        """A dense buffer that is downloaded into `array` when the session ends."""
        dense = array if array.flags.c_contiguous else self._stand_in(array)
        buffer = self.scratch(array.nbytes)
        self._outputs.append((dense, buffer))
        return DeviceArray(buffer, 0, element_strides(dense))

    def _fetch_outputs(self) -> None:
        self._wait_for_kernels()
        for dense, buffer in self._outputs:
            self._copy(self.copies, dense, buffer)
