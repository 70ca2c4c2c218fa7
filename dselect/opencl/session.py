"""How kernels see arrays, and how long those and the device's buffers must live."""

import contextlib
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np
import pyopencl as cl

from dselect.core.errors import DeviceError
from dselect.data.reports import own_copy
from dselect.opencl.arrays import Array, dense_strides, element_strides, memory_at, span, without_gaps
from dselect.opencl.view import DeviceView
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


# Up to this size, to wait for an upload would take longer than the upload. So it goes with the kernels.
SMALL_COPY_BYTES = 2**16

# Intel's GPU driver reports exhausted memory as OUT_OF_RESOURCES, and buffers also need host memory.
_MEMORY_CODES = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


class CommandError(DeviceError):
    """A command that had been enqueued failed."""

    code = 0  # OpenCL's status for it.


def is_out_of_memory(error: BaseException) -> bool:
    """Whether freeing buffers might help."""
    return isinstance(error, cl.MemoryError) or getattr(error, "code", 0) in _MEMORY_CODES


def _scalar_type(argument: object) -> Any:
    if isinstance(argument, bytes):
        return np.void
    return argument.dtype if isinstance(argument, np.generic) else None


def _set_arguments(kernel: cl.Kernel, args: tuple[Any, ...]) -> None:
    if "_dselect_typed" not in vars(kernel):  # Left to guess, PyOpenCL takes 7 us for each scalar.
        kernel.set_scalar_arg_dtypes([_scalar_type(argument) for argument in args])
        vars(kernel)["_dselect_typed"] = True
    kernel.set_args(*args)


def run_kernel(queue: cl.CommandQueue, kernel: cl.Kernel, groups: int, *args: Any) -> None:
    """A whole session of one kernel, with one work-item a group, on buffers that need no copies."""
    _set_arguments(kernel, args)
    event = None
    try:
        event = cl.enqueue_nd_range_kernel(queue, kernel, (groups,), (1,))
        event.wait()
    except BaseException as error:
        with contextlib.suppress(cl.Error):
            queue.finish()  # The caller may now free the kernel's memory.
        if event is not None and isinstance(error, cl.Error):
            raise _fault(queue, error, [event]) from error
        raise


def _fault(queue: cl.CommandQueue, error: cl.Error, events: Sequence[cl.Event] = ()) -> CommandError:
    """A wait says only that something failed. The first of `events` to fail says what."""
    fault = CommandError(f"a command failed on {queue.device.name!r}: {error}")
    fault.code = error.code
    with contextlib.suppress(cl.Error):
        statuses = (event.command_execution_status for event in events)
        fault.code = next((status for status in statuses if status < 0), error.code)
    return fault


class Session:
    """A chain of commands, and all that must stay alive until they have ended.

    The commands run in order, on an out-of-order queue too. Leaving the `with` block waits for them all,
    also after an error, and raises `CommandError` if one failed.

    Kernels use host arrays in place if the device can, and otherwise copies in pooled buffers. `staged` asks
    for copies on any device. Large ones cross on queues of their own, beside other sessions' kernels.
    """

    def __init__(self, queue: cl.CommandQueue, *, staged: bool = False) -> None:
        self.queue = queue
        self.workspace = workspace(queue)
        self._in_place = not staged and self.workspace.works_in_host_memory
        self._out_of_order = queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self._is_in_turn = False
        self._events: list[cl.Event] = []
        self._borrowed: list[cl.Buffer] = []
        self._alive: list[object] = []
        self._outputs: list[tuple[Array, cl.Buffer]] = []  # A host array, and the buffer to fill it from.

    def read(self, array: Array | DeviceView) -> DeviceArray:
        """Let kernels read `array`.

        In place, buffers may overlap, as in `a @ a.T`, which OpenCL leaves undefined. It is harmless here,
        as the driver is known to use the host's memory itself.
        """
        if isinstance(array, DeviceView):
            return self._view(array)
        if not self._in_place:
            return self._upload(array)
        access = cl.mem_flags.READ_ONLY
        wrapped = self._wrap(array, access) or self._wrap(without_gaps(array), access)
        if wrapped is None:
            limit = self.workspace.largest_buffer_bytes
            raise MemoryError(f"an array of {array.nbytes} bytes exceeds the largest buffer, {limit} bytes")
        return wrapped

    def write(self, array: Array | DeviceView) -> DeviceArray:
        """Let kernels fill `array`, which has the result once the session ends. They must write all of it."""
        if isinstance(array, DeviceView):
            return self._view(array)
        if self._in_place and (wrapped := self._wrap(array, cl.mem_flags.READ_WRITE)):
            return wrapped
        buffer = self.scratch(array.nbytes)
        self._outputs.append((array, buffer))
        return DeviceArray(buffer, 0, dense_strides(array.shape))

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
        _set_arguments(kernel, args)
        event = cl.enqueue_nd_range_kernel(
            self.queue, kernel, global_size, local_size, wait_for=self._after()
        )
        self._events.append(event)

    def follow(self, other: "Session") -> None:
        """Start after the kernels that `other` has launched on the same queue."""
        self._events += other._events[-1:]
        self._is_in_turn = other._is_in_turn

    def finish(self) -> None:
        """Wait for the outputs, and return the buffers to the pool."""
        try:
            self._wait_for_kernels()
            for array, buffer in self._outputs:
                self._download(array, buffer)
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

    def _view(self, view: DeviceView) -> DeviceArray:
        self._alive.append(view)
        return DeviceArray(view.buffer, view.offset, element_strides(view))

    def _upload(self, array: Array) -> DeviceArray:
        """An array without gaps goes as it lies, transposed or reversed too."""
        array = without_gaps(array)
        before, after = span(array)
        buffer = self.scratch(before + after)
        memory = memory_at(array.ctypes.data - before, before + after)
        with self._copying(memory.nbytes, is_inward=True):
            if memory.nbytes <= SMALL_COPY_BYTES:
                self._alive.append(array)
                copy = cl.enqueue_copy(self.queue, buffer, memory, wait_for=self._after(), is_blocking=False)
                self._events.append(copy)
            else:
                if not self._is_in_turn:  # What the caller has enqueued may still be filling the array.
                    self.queue.finish()
                    self._is_in_turn = True
                self.workspace.inward.upload(buffer, memory)
        return DeviceArray(buffer, before // array.itemsize, element_strides(array))

    def _download(self, array: Array, buffer: cl.Buffer) -> None:
        dense = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        with self._copying(dense.nbytes, is_inward=False):
            self.workspace.outward.download(dense, buffer)
        if dense is not array:
            array[...] = dense

    @contextlib.contextmanager
    def _copying(self, nbytes: int, *, is_inward: bool) -> Iterator[None]:
        try:
            with own_copy(nbytes, is_inward=is_inward):
                yield
        except cl.Error as error:
            raise _fault(self.queue, error) from error

    def _wrap(self, array: Array, access: int) -> DeviceArray | None:
        """A buffer over the array's own memory, or None if that is more than a buffer can span."""
        if array.flags.forc and self.workspace.works_at_any_address:  # The usual case, and much the quicker.
            before, memory = 0, array
        else:
            first = array.__array_interface__["data"][0]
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

    def _wait_for_kernels(self) -> None:
        try:
            for event in reversed(self._events):
                event.wait()
        except cl.Error as error:
            raise _fault(self.queue, error, self._events) from error

    def _abandon(self) -> None:
        """After an error, free everything once no kernel can touch it. None is pooled: it may be faulty."""
        with contextlib.suppress(cl.Error):
            self.queue.finish()
        self._forget()

    def _forget(self) -> None:
        """A traceback may keep this session, and must not keep its memory."""
        for held in (self._events, self._borrowed, self._alive, self._outputs):
            held.clear()
