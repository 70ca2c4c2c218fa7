"""One direction of the copies between the host and a device, beside its kernels."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl

from dselect.opencl import queues
from dselect.opencl.arrays import Array

# Takes a PCIe link some 0.3 ms, so that the cost of each command stays within a few percent.
CHUNK_BYTES = 4 * 2**20


class Copier:
    """Copies on a queue of its own, and returns when the copy is done.

    With `page_locked`, a large array goes in chunks through two buffers of page-locked memory, which a GPU's
    copy engine can reach by itself: the host fills or empties one while the other crosses the link.
    """

    def __init__(self, context: cl.Context, device: cl.Device, page_locked: bool) -> None:
        self.page_locked = page_locked
        self._context = context
        self._device = device
        self._turn = threading.RLock()

    @functools.cached_property
    def queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._context, self._device)

    def upload(self, buffer: Any, data: Array) -> None:
        """Fill the start of `buffer` with `data`, which is contiguous."""
        data = bytes_of(data)
        with self.in_turn():
            if data.size <= CHUNK_BYTES or not self._chunks:
                # "Blocking" promises neither that the data has landed nor success.
                cl.enqueue_copy(self.queue, buffer, data).wait()
                return
            events: list[cl.Event] = []
            for start, chunk in self._cut(data):
                if len(events) == 2:
                    events.pop(0).wait()
                chunk[:] = data[start : start + chunk.size]
                events.append(cl.enqueue_copy(self.queue, buffer, chunk, dst_offset=start, is_blocking=False))
                self.queue.flush()
            cl.wait_for_events(events)

    def download(self, data: Array, buffer: Any) -> None:
        """Fill `data`, which is contiguous, from the start of `buffer`."""
        data = bytes_of(data)
        with self.in_turn():
            if data.size <= CHUNK_BYTES or not self._chunks:
                cl.enqueue_copy(self.queue, data, buffer).wait()
                return
            crossing: list[tuple[cl.Event, int, Array]] = []
            for start, chunk in self._cut(data):
                if len(crossing) == 2:
                    _empty_into(data, *crossing.pop(0))
                event = cl.enqueue_copy(self.queue, chunk, buffer, src_offset=start, is_blocking=False)
                crossing.append((event, start, chunk))
                self.queue.flush()
            for each in crossing:
                _empty_into(data, *each)

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """For commands on `queue`. After a failure it is replaced, as a driver may fail all that follows."""
        with self._turn:
            try:
                yield
            except cl.Error:
                vars(self).pop("queue", None)
                vars(self).pop("_chunks", None)
                queues.repair_context(self._context, self._device)
                raise

    @functools.cached_property
    def _chunks(self) -> list[Array]:
        """OpenCL cannot ask for page-locked memory, but GPU drivers use it for `ALLOC_HOST_PTR`."""
        if not self.page_locked:
            return []
        flags, access = cl.mem_flags.ALLOC_HOST_PTR, cl.map_flags.READ | cl.map_flags.WRITE
        try:
            buffers = [cl.Buffer(self._context, flags, CHUNK_BYTES) for _ in range(2)]
            return [mapped(self.queue, buffer, access) for buffer in buffers]
        except cl.Error:  # Page-locked memory is scarce, and copies work without it.
            return []

    def _cut(self, data: Array) -> Iterator[tuple[int, Array]]:
        for index, start in enumerate(range(0, data.size, CHUNK_BYTES)):
            yield start, self._chunks[index % 2][: data.size - start]


def mapped(queue: cl.CommandQueue, buffer: Any, access: Any) -> Array:
    """All of the buffer's bytes, which stay mapped while the array lives."""
    result: Any = cl.enqueue_map_buffer(queue, buffer, access, 0, (buffer.size,), np.dtype(np.uint8))
    memory: Array = result[0]
    return memory


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _empty_into(data: Array, event: cl.Event, start: int, chunk: Array) -> None:
    event.wait()
    data[start : start + chunk.size] = chunk
