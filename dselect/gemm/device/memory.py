"""How kernels see host arrays, and how long those and the device's buffers must live."""

from collections.abc import Sequence
from types import SimpleNamespace, TracebackType
from typing import Any, NamedTuple, Self

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from dselect.gemm.device.workspace import workspace

Array = NDArray[Any]


class DeviceArray(NamedTuple):
    """A strided array in a buffer. The offset and the strides count elements."""

    buffer: cl.Buffer
    offset: int
    strides: tuple[int, ...]

    @property
    def arguments(self) -> list[Any]:
        """The buffer, the offset and each stride, for parameters of type `long`."""
        return [self.buffer, np.int64(self.offset), *map(np.int64, self.strides)]


def geometry(view: Array) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """What tells one view of an array from another: its address, shape and strides."""
    return view.ctypes.data, view.shape, view.strides


def element_strides(array: Array) -> tuple[int, ...]:
    return tuple([stride // array.itemsize for stride in array.strides])


def without_repeats(array: Array) -> Array:
    """The view that has each broadcast axis just once."""
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def _span(array: Array) -> tuple[int, int]:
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


class Session:
    """A chain of commands, and all that must stay alive until they have ended.

    Each command names the events that it follows, so the queue may be out-of-order. Leaving the `with`
    block waits for every command, also after an error, and raises if one failed.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue = queue
        self.workspace = workspace(queue)
        self.latest: list[cl.Event] = []  # What the next kernel waits for.
        self._events: list[cl.Event] = []
        self._borrowed: list[cl.Buffer] = []
        self._alive: list[object] = []
        self._to_map: list[cl.Buffer] = []
        self._to_copy: list[tuple[Array, Array]] = []  # A stand-in, and the output that it stands for.

    def read(self, array: Array) -> DeviceArray:
        """Let kernels read `array` where it is. Only a view spread wider than the largest buffer is copied."""
        wrapped = self._wrap(array, cl.mem_flags.READ_ONLY)
        if wrapped is None:
            dense = np.broadcast_to(without_repeats(array).copy(order="K"), array.shape)
            wrapped = self._wrap(dense, cl.mem_flags.READ_ONLY)
        if wrapped is None:
            limit = self.workspace.largest_buffer_bytes
            raise MemoryError(f"an array of {array.nbytes} bytes exceeds the largest buffer, {limit} bytes")
        return wrapped

    def write(self, array: Array) -> DeviceArray:
        """Let kernels fill `array`, which has the result once the session ends."""
        # A device that caches host memory would write back the gaps between rows, which are not ours.
        wrapped = self._wrap(array, cl.mem_flags.READ_WRITE) if self.workspace.is_processor else None
        if wrapped is None:
            stand_in = np.empty(array.shape, array.dtype)
            self._to_copy.append((stand_in, array))
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
            buffer = cl.Buffer(self.workspace.context, flags, hostbuf=stand_in)
            wrapped = DeviceArray(buffer, 0, element_strides(stand_in))
        self._to_map.append(wrapped.buffer)
        return wrapped

    def scratch(self, nbytes: int) -> cl.Buffer:
        """A buffer from the pool, until the session ends."""
        self._borrowed.append(self.workspace.pool.take(nbytes))
        return self._borrowed[-1]

    def launch(
        self, kernel: cl.Kernel, global_size: Sequence[int], local_size: Sequence[int] | None, *args: Any
    ) -> None:
        """Run `kernel` after all that came before. Arguments are buffers, `None` or NumPy scalars."""
        kernel.set_args(*args)
        event = cl.enqueue_nd_range_kernel(self.queue, kernel, global_size, local_size, wait_for=self.latest)
        self._events.append(event)
        self.latest = [event]

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._map_outputs()
        finally:
            failure = self._wait()
        if error is None and failure is not None:
            raise failure
        if error is None:  # After a fault the buffers are freed instead: one may be its cause.
            for stand_in, array in self._to_copy:
                array[...] = stand_in
            while self._borrowed:
                self.workspace.pool.give_back(self._borrowed.pop())
        # A traceback that keeps this session must not keep its memory.
        for held in (self.latest, self._borrowed, self._alive, self._to_map, self._to_copy):
            held.clear()

    def _wrap(self, array: Array, access: int) -> DeviceArray | None:
        first = array.ctypes.data
        before, after = _span(array)
        # Drivers copy a buffer that starts off their alignment. The bytes gained lie in the same page.
        before += (first - before) % self.workspace.alignment_bytes
        if before + after > self.workspace.largest_buffer_bytes:
            return None
        memory = memory_at(first - before, before + after)
        buffer = cl.Buffer(self.workspace.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        self._alive.append((array, buffer))
        return DeviceArray(buffer, before // array.itemsize, element_strides(array))

    def _map_outputs(self) -> None:
        """OpenCL promises that host memory is up to date only once it has been mapped."""
        for buffer in self._to_map:
            mapped, event = cl.enqueue_map_buffer(
                self.queue, buffer, cl.map_flags.READ, 0, (buffer.size,), np.uint8,
                wait_for=self.latest, is_blocking=False,
            )  # fmt: skip
            self._events.append(event)
            self._events.append(mapped.base.release(self.queue, [event]))

    def _wait(self) -> BaseException | None:
        """Wait for every command, whatever happens: memory must not be freed under a running kernel."""
        failure = None
        while self._events:
            try:
                self._events.pop().wait()  # Newest first, so that the thread sleeps only once.
            except (cl.Error, KeyboardInterrupt) as error:
                failure = failure if isinstance(failure, KeyboardInterrupt) else error
        return failure
