"""How kernels see host arrays, and how long those and the device's buffers must live."""

import contextlib
from collections.abc import Sequence
from types import SimpleNamespace, TracebackType
from typing import Any, NamedTuple, Self

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from dselect.errors import DeviceError
from dselect.gemm.device.workspace import workspace
from dselect.gemm.views import compact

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


def _scalar_type(argument: object) -> Any:
    if isinstance(argument, bytes):
        return np.void
    return argument.dtype if isinstance(argument, np.generic) else None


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
        self._outputs: list[cl.Buffer] = []
        self._to_copy: list[tuple[Array, Array]] = []  # A stand-in, and the output that it stands for.

    def read(self, array: Array) -> DeviceArray:
        """Let kernels read `array` where it is. Only a view spread wider than any buffer is copied."""
        wrapped = self._wrap(array, cl.mem_flags.READ_ONLY)
        if wrapped is None:
            dense = np.broadcast_to(compact(array).copy(order="K"), array.shape)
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
            stand_in = self._stand_in(array)
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
            buffer = cl.Buffer(self.workspace.context, flags, hostbuf=stand_in)
            wrapped = DeviceArray(buffer, 0, element_strides(stand_in))
        self._outputs.append(wrapped.buffer)
        return wrapped

    def scratch(self, nbytes: int) -> cl.Buffer:
        """A buffer from the pool, until the session ends."""
        self._borrowed.append(self.workspace.pool.take(nbytes))
        return self._borrowed[-1]

    def keep(self, buffer: cl.Buffer) -> None:
        """Take over a buffer of this session, which then never goes back to the pool."""
        self._borrowed.remove(buffer)

    def launch(
        self, kernel: cl.Kernel, global_size: Sequence[int], local_size: Sequence[int] | None, *args: Any
    ) -> None:
        """Run `kernel` after all that came before. Arguments are buffers, `None`, NumPy scalars or bytes."""
        if "_dselect_typed" not in vars(kernel):  # Left to guess, PyOpenCL takes 7 us for each scalar.
            kernel.set_scalar_arg_dtypes([_scalar_type(argument) for argument in args])
            vars(kernel)["_dselect_typed"] = True
        kernel.set_args(*args)
        event = cl.enqueue_nd_range_kernel(self.queue, kernel, global_size, local_size, wait_for=self.latest)
        self._events.append(event)
        self.latest = [event]

    def finish(self) -> None:
        """Wait for the outputs, and return the buffers to the pool. A failed command raises `DeviceError`."""
        try:
            self._fetch_outputs()
            self._wait()
            for stand_in, array in self._to_copy:
                array[...] = stand_in
            while self._borrowed:
                self.workspace.pool.give_back(self._borrowed.pop())
        finally:
            self._let_go()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.finish()
        else:
            self._let_go()

    def _stand_in(self, array: Array) -> Array:
        dense = np.empty(array.shape, array.dtype)
        self._to_copy.append((dense, array))
        return dense

    def _wrap(self, array: Array, access: int) -> DeviceArray | None:
        first = array.ctypes.data
        before, after = span(array)
        # Drivers copy a buffer that starts off their alignment. The bytes gained lie in the same page.
        before += (first - before) % self.workspace.alignment_bytes
        if before + after > self.workspace.largest_buffer_bytes:
            return None
        memory = memory_at(first - before, before + after)
        buffer = cl.Buffer(self.workspace.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        self._alive.append((array, buffer))
        return DeviceArray(buffer, before // array.itemsize, element_strides(array))

    def _fetch_outputs(self) -> None:
        """OpenCL vouches for wrapped memory only once it is read back. Onto itself, that copies nothing."""
        for buffer in self._outputs:
            read = cl.enqueue_copy(
                self.queue, buffer.hostbuf, buffer, wait_for=self.latest, is_blocking=False
            )
            self._events.append(read)

    def _wait(self) -> None:
        try:
            while self._events:
                self._events[-1].wait()  # Newest first, so that the thread sleeps only once.
                self._events.pop()
        except cl.Error as error:
            raise DeviceError(f"a command failed on {self.workspace.device.name!r}: {error}") from error

    def _let_go(self) -> None:
        """Free all that is still held, once no command can touch it. After a fault, nothing is pooled."""
        while self._events:
            with contextlib.suppress(cl.Error):
                self._events.pop().wait()
        # A traceback may keep this session, and must not keep its memory.
        self.latest = []
        for held in (self._borrowed, self._alive, self._outputs, self._to_copy):
            held.clear()
