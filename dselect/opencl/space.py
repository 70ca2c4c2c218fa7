"""An OpenCL device's memory, as a space whose arrays are `pyopencl.array.Array`s."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from dselect.data import MemorySpace
from dselect.opencl import programs, queues, source
from dselect.opencl.arrays import Array, buffer_refusal, dense_strides
from dselect.opencl.copier import bytes_of, mapped
from dselect.opencl.session import is_out_of_memory
from dselect.opencl.workspace import Workspace, usable, workspace

# Residents may fill this share of a device's memory. The rest is for kernels' scratch and other programs.
MEMORY_SHARE = 0.5

CLArray = pyopencl.array.Array


class OpenCLSpace(MemorySpace):
    """One device in one context, whichever queues reach it."""

    def __init__(self, shared: Workspace) -> None:
        self.workspace = shared
        self.capacity_bytes = int(shared.memory_bytes * MEMORY_SHARE)
        self.shares_host_memory = _has_unified_memory(shared.device)
        self.inward, self.outward = shared.inward, shared.outward

    @functools.cached_property
    def resource(self) -> cl.CommandQueue:
        """A queue for work on these arrays that has no policy to give it one."""
        return cl.CommandQueue(self.workspace.context, self.workspace.device)

    def holds(self, value: Any) -> bool:
        return (
            isinstance(value, CLArray)
            and value.context == self.workspace.context
            and (value.queue is None or value.queue.device == self.workspace.device)
        )

    def array_refusal(self, dtype: np.dtype[Any], nbytes: int) -> str | None:
        return buffer_refusal(dtype, nbytes, self.workspace.largest_buffer_bytes)

    def upload(self, array: Array) -> CLArray:
        dense = np.require(array, requirements=["C", "A"])
        if not dense.size:
            return self._array(array.shape, array.dtype, None)
        with self._out_of_memory_as_python():
            if self.shares_host_memory:
                flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
                buffer = cl.Buffer(self.workspace.context, flags, hostbuf=bytes_of(dense))
            else:
                buffer = cl.Buffer(self.workspace.context, cl.mem_flags.READ_WRITE, dense.nbytes)
                self.inward.upload(buffer, dense)
        return self._array(array.shape, array.dtype, buffer)

    def download(self, value: CLArray) -> Array:
        if self.shares_host_memory and value.size and isinstance(value.base_data, cl.MemoryObjectHolder):
            return self._mapped(value)
        host = np.empty(value.shape, value.dtype)
        if host.size:
            self.outward.download(host, self._dense(value).base_data)
        return host

    def wait_for(self, value: CLArray) -> None:
        vars(value).pop("_dselect_bound", None)  # The program may have written it since an earlier call.
        # A kernel that was enqueued by hand leaves no event on the array.
        if value.queue is not None:
            value.queue.finish()
        value.finish()

    def bind(self, value: CLArray, resource: Any) -> CLArray:
        """Dense and row-major, as kernels assume of `.data`, and on the queue that is waited for."""
        if leave_pool := vars(value).pop("_dselect_leave_pool", None):
            leave_pool()  # The program's own commands may use the buffer for longer than the array lives.
        queue = queues.current(resource) if isinstance(resource, cl.CommandQueue) else self.resource
        if value.queue == queue and _is_dense(value):
            return value
        last: CLArray | None = vars(value).get("_dselect_bound")
        if last is None or last.queue != queue:
            dense = self._dense(value) if last is None else last
            last = vars(value)["_dselect_bound"] = self._array(
                dense.shape, dense.dtype, dense.base_data, queue
            )
        return last

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> CLArray:
        """An array for a result that will be kept, once there is room for it."""
        nbytes = math.prod(shape) * dtype.itemsize
        self.make_room(nbytes)
        buffer = self.workspace.pool.take(nbytes)
        array = self._array(shape, dtype, buffer)
        vars(array)["_dselect_leave_pool"] = self.workspace.pool.give_back_with(array, buffer)
        return array

    def free_memory(self) -> bool:
        """Evict every resident that is not in use, after a failed allocation. True if there were any."""
        freed = self.evict_unused()
        self.workspace.pool.clear()
        return freed

    def __str__(self) -> str:
        return str(self.workspace.device.name).strip()

    def _array(self, shape: tuple[int, ...], dtype: np.dtype[Any], buffer: Any, queue: Any = None) -> CLArray:
        # PyOpenCL's checks of a shape would take a tenth of the host's time for a kept product.
        strides = tuple([dtype.itemsize * step for step in dense_strides(shape)])
        return CLArray(
            None, shape, dtype, data=buffer, strides=strides, _fast=True, _size=math.prod(shape),
            _context=self.workspace.context, _queue=queue or self.resource,
        )  # fmt: skip

    def _dense(self, value: CLArray) -> CLArray:
        if _is_dense(value):
            return value
        context = self.workspace.context
        strided: Any = value.base_data
        axes = np.array([*zip(value.shape, value.strides, strict=True), (1, 0)][::-1], np.int64)
        layout = cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=axes)
        dense = cl.Buffer(context, cl.mem_flags.READ_WRITE, value.nbytes)
        sizes = np.int32(len(axes)), np.int32(value.dtype.itemsize)
        with self.outward.in_turn():
            queue = self.outward.queue
            gather = programs.kernel(queue, source.read("dselect.opencl", "gather.cl"), "gather")
            gather(queue, (value.size,), None, strided, np.int64(value.offset), layout, *sizes, dense).wait()
        return self._array(value.shape, value.dtype, dense)

    def _mapped(self, value: CLArray) -> Array:
        """The buffer's own memory. Kernels may go on reading a buffer that is mapped for reading."""
        buffer = value.base_data
        with self.outward.in_turn():
            memory = mapped(self.outward.queue, buffer, cl.map_flags.READ)
        # A buffer from the user's pool is handed out again once nothing refers to it.
        owner = SimpleNamespace(__array_interface__=memory.__array_interface__, alive=(memory, buffer))
        return np.ndarray(value.shape, value.dtype, np.asarray(owner), value.offset, value.strides)

    @contextmanager
    def _out_of_memory_as_python(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            if not is_out_of_memory(error):
                raise
            self.workspace.pool.clear()
            raise MemoryError(str(error)) from error


_lock = threading.Lock()
# A space holds its context and device, so their addresses cannot be reused while it is listed.
_spaces: weakref.WeakValueDictionary[tuple[int, int], OpenCLSpace] = weakref.WeakValueDictionary()


def space_of(queue: cl.CommandQueue) -> OpenCLSpace:
    """The space that `queue` shares with all other queues of its context and device."""
    space: OpenCLSpace | None = vars(queue).get("_dselect_space")
    if space is None:
        shared = workspace(usable(queue))
        with _lock:
            key = shared.context.int_ptr, shared.device.int_ptr
            space = _spaces.get(key) or _spaces.setdefault(key, OpenCLSpace(shared))
        vars(queue)["_dselect_space"] = space
    return space


def space_holding(value: Any) -> OpenCLSpace | None:
    if not isinstance(value, CLArray) or value.context is None:
        return None
    if value.queue is not None:
        return space_of(value.queue)
    known = _spaces.get((value.context.int_ptr, value.context.devices[0].int_ptr))
    return known or space_of(cl.CommandQueue(value.context))


def _is_dense(value: CLArray) -> bool:
    return not value.size or (value.flags.c_contiguous and not value.offset)


def _has_unified_memory(device: cl.Device) -> bool:
    try:
        return bool(device.host_unified_memory)
    except cl.Error:  # The question is deprecated since OpenCL 2.0, and copying is always right.
        return False
