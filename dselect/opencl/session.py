"""How kernels see host arrays, and how long those and the device's buffers must live."""

import contextlib
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np
import pyopencl as cl

from dselect.core.errors import DeviceError
from dselect.opencl.arrays import Array, distinct, element_strides, memory_at, span
from dselect.opencl.workspace import workspace


class DeviceArray(NamedTuple):
    """A strided array in a buffer. The offset and the strides count elements."""

    buffer: cl.Buffer
    offset: int
    strides: tuple[int, ...]

    @property
    def arguments(self) -> list[Any]:
        """The buffer, the offset and each stride, for parameters of type `long`."""
        return [self.buffer, np.int64(self.offset), *map(np.int64, self.strides)]


def is_out_of_memory(error: cl.Error) -> bool:
    """Whether freeing buffers could help: a driver also needs host memory for each, to stage its copies."""
    return isinstance(error, cl.MemoryError) or getattr(error, "code", 0) == cl.status_code.OUT_OF_HOST_MEMORY


def _scalar_type(argument: object) -> Any:
    if isinstance(argument, bytes):
        return np.void
    return argument.dtype if isinstance(argument, np.generic) else None


class Session:
    """A chain of commands, and all that must stay alive until they have ended.

    The commands run in order, on an out-of-order queue too. Leaving the `with` block waits for them all,
    also after an error, and raises `DeviceError` if one failed.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue = queue
        self.workspace = workspace(queue)
        self._out_of_order = queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self._events: list[cl.Event] = []
        self._borrowed: list[cl.Buffer] = []
        self._alive: list[object] = []
        self._outputs: list[tuple[Array, cl.Buffer]] = []  # Host memory, and the buffer to fill it from.
        self._to_copy: list[tuple[Array, Array]] = []  # A stand-in, and the output that it stands for.

    def read(self, array: Array) -> DeviceArray:
        """Let kernels read `array` where it is. Only a view spread wider than any buffer is copied.

        Buffers may overlap, as in `a @ a.T`, which OpenCL leaves undefined. It is harmless here: a driver
        either works in place, as `write` makes sure, or reads copies of memory that no kernel changes.
        """
        wrapped = self._wrap(array, cl.mem_flags.READ_ONLY)
        if wrapped is None:
            dense = np.broadcast_to(distinct(array).copy(order="K"), array.shape)
            wrapped = self._wrap(dense, cl.mem_flags.READ_ONLY)
        if wrapped is None:
            limit = self.workspace.largest_buffer_bytes
            raise MemoryError(f"an array of {array.nbytes} bytes exceeds the largest buffer, {limit} bytes")
        return wrapped

    def write(self, array: Array) -> DeviceArray:
        """Let kernels fill `array`, which has the result once the session ends."""
        # A driver that works on a copy would write back the gaps between rows, which are not ours.
        if self.workspace.works_in_host_memory and (wrapped := self._wrap(array, cl.mem_flags.READ_WRITE)):
            return wrapped
        stand_in = self._stand_in(array)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        buffer = cl.Buffer(self.workspace.context, flags, hostbuf=stand_in)
        self._outputs.append((stand_in, buffer))
        return DeviceArray(buffer, 0, element_strides(stand_in))

    def scratch(self, nbytes: int) -> cl.Buffer:
        """A buffer from the pool, until the session ends."""
        self._borrowed.append(self.workspace.pool.take(nbytes))
        return self._borrowed[-1]

    def keep(self, buffer: cl.Buffer) -> None:
        """Take over a buffer of this session, which then never goes back to the pool."""
        self._borrowed.remove(buffer)

    def launch(
        self, kernel: cl.Kernel, global_size: tuple[int, ...], local_size: tuple[int, ...], *args: Any
    ) -> None:
        """Run `kernel` after all that came before. Arguments are buffers, `None`, NumPy scalars or bytes."""
        if "_dselect_typed" not in vars(kernel):  # Left to guess, PyOpenCL takes 7 us for each scalar.
            kernel.set_scalar_arg_dtypes([_scalar_type(argument) for argument in args])
            vars(kernel)["_dselect_typed"] = True
        kernel.set_args(*args)
        event = cl.enqueue_nd_range_kernel(
            self.queue, kernel, global_size, local_size, wait_for=self._after()
        )
        self._events.append(event)

    def follow(self, other: "Session") -> None:
        """Start after the kernels that `other` has launched on the same queue."""
        self._events += other._events[-1:]

    def finish(self) -> None:
        """Wait for the outputs, and return the buffers to the pool."""
        try:
            self._fetch_outputs()
            for stand_in, array in self._to_copy:
                array[...] = stand_in
            while self._borrowed:
                self.workspace.pool.give_back(self._borrowed.pop())
        except BaseException:
            self._abandon()
            raise
        self._forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.finish()
        else:
            self._abandon()

    def _stand_in(self, array: Array) -> Array:
        dense = np.empty(array.shape, array.dtype)
        self._to_copy.append((dense, array))
        return dense

    def _wrap(self, array: Array, access: int) -> DeviceArray | None:
        """A buffer over the array's own memory, or None if that is more than a buffer can span."""
        if array.flags.forc and self.workspace.works_at_any_address:  # The usual case, and much the quicker.
            before, memory = 0, array
        else:
            first = array.ctypes.data
            before, after = span(array)
            # Other drivers copy what starts off their alignment. The bytes gained lie in the same page.
            before += (first - before) % self.workspace.alignment_bytes
            memory = memory_at(first - before, before + after)
        if memory.nbytes > self.workspace.largest_buffer_bytes:
            return None
        buffer = cl.Buffer(self.workspace.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        self._alive.append((array, buffer))
        return DeviceArray(buffer, before // array.itemsize, element_strides(array))

    def _after(self) -> list[cl.Event] | None:
        # PoCL 3 aborts when a failure reaches a command along two paths, so no order is stated twice.
        return self._events[-1:] if self._out_of_order else None

    def _fetch_outputs(self) -> None:
        for memory, buffer in self._outputs:  # Queued behind the kernels, so the thread sleeps only once.
            self._copy(self.queue, memory, buffer, self._after())
        self._wait_for_kernels()

    def _copy(
        self, queue: cl.CommandQueue, to: Any, source: Any, after: list[cl.Event] | None = None
    ) -> None:
        try:
            # "Blocking" frees the host's memory, but promises neither that an upload has landed nor success.
            cl.enqueue_copy(queue, to, source, wait_for=after, is_blocking=True).wait()
        except cl.Error as error:
            if is_out_of_memory(error):  # Drivers allocate a buffer on first use. The caller can recover.
                raise
            raise self._fault(error) from error

    def _wait_for_kernels(self) -> None:
        try:
            for event in reversed(self._events):
                event.wait()
        except cl.Error as error:
            raise self._fault(error) from error

    def _fault(self, error: cl.Error) -> DeviceError:
        return DeviceError(f"a command failed on {self.workspace.device.name!r}: {error}")

    def _abandon(self) -> None:
        """After an error, free everything once no kernel can touch it. None is pooled: it may be faulty."""
        with contextlib.suppress(cl.Error):
            self.queue.finish()
        self._forget()

    def _forget(self) -> None:
        """A traceback may keep this session, and must not keep its memory."""
        for held in (self._events, self._borrowed, self._alive, self._outputs, self._to_copy):
            held.clear()
