"""Operands and results, wherever they lie."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from dselect.core.submission import Submission
from dselect.data import Resident, is_device_array
from dselect.data.adoption import host_view, refuse_sparse
from dselect.data.residents import borrowed
from dselect.fusion.views import Array
from dselect.opencl.view import DeviceView
from dselect.operations.memory import check_memory

if TYPE_CHECKING:
    import pyopencl as cl

    from dselect.opencl.space import OpenCLSpace


class DeviceArrayLike(Protocol):
    @property
    def shape(self) -> Any: ...

    @property
    def dtype(self) -> Any: ...


OperandLike = ArrayLike | Resident | DeviceArrayLike
Operand = Array | Resident


def as_operand(name: str, value: Any) -> Operand:
    """A NumPy array or a resident. A device's own array is adopted where it lies."""
    if type(value) is np.ndarray or isinstance(value, Resident):
        return value
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} requires gradients, which the result would lack; pass {name}.detach()")
    if (operand := borrowed(value := host_view(value))) is not None:
        return operand
    if isinstance(value, Submission):
        raise TypeError(
            f"{name} is a Submission; pass its .result(), or give it to policy.enqueue with the task"
        )
    refuse_sparse(name, value)
    return np.asarray(_all_adopted(value) if _starts_with_device_array(value) else value)


def adopted(value: Any) -> Any:
    """A device's own array as a resident, and anything else as it is."""
    is_array = type(value) is not np.ndarray and hasattr(value, "shape") and not isinstance(value, Resident)
    is_adopted = is_array and not getattr(value, "requires_grad", False) and is_device_array(host_view(value))
    return borrowed(value) if is_adopted else value


def _starts_with_device_array(value: Any) -> bool:
    """NumPy would take a list of them apart, element by element, into an array of objects."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return is_device_array(value)


def _all_adopted(value: Any) -> Any:
    return [_all_adopted(each) for each in value] if isinstance(value, list | tuple) else adopted(value)


def on_host(operand: Operand) -> Array:
    if not isinstance(operand, Resident):
        return operand
    host = operand.host
    return operand.get() if host is None else host


def for_queue(queue: cl.CommandQueue | None, operand: Operand) -> Array | DeviceView:
    """The copy in the device's own memory if it has one, and otherwise the host's."""
    if isinstance(operand, np.ndarray):
        return operand
    if queue is not None and operand.copies.plain and (space := own_memory(queue)) is not None:
        array = operand.copy_in(space)
        if array is not None:  # Kernels step through it in whole elements.
            is_aligned = not math.gcd(array.offset, *array.strides) % array.dtype.itemsize
            return DeviceView.of(queue, array if is_aligned else space.bind(array, queue))
    return on_host(operand)


def uploaded_once(queue: cl.CommandQueue, resident: Resident, call_bytes: int) -> Array | DeviceView:
    """It is sent there to stay, unless the call is so large that it must be streamed."""
    array, space = for_queue(queue, resident), own_memory(queue)
    if space is None or isinstance(array, DeviceView) or space.array_refusal(array.dtype, array.nbytes):
        return array
    fits = call_bytes <= (space.capacity_bytes or math.inf)
    return DeviceView.of(queue, resident.on(queue)) if fits else array


def own_memory(queue: cl.CommandQueue) -> OpenCLSpace | None:
    """The memory of the queue's device, unless that is the host's."""
    from dselect.opencl.space import space_of  # Late, as it imports PyOpenCL.

    space = space_of(queue)
    return None if space.shares_host_memory else space


def empty_result(
    queue: cl.CommandQueue | None, shape: tuple[int, ...], dtype: np.dtype[Any], keep: bool
) -> Array | DeviceView:
    """An array for a kernel to fill. One to keep lies on the queue's device, if it fits there."""
    if keep and queue is not None and (space := own_memory(queue)) is not None:
        nbytes = math.prod(shape) * dtype.itemsize
        if 0 < nbytes <= (space.capacity_bytes or nbytes) and space.array_refusal(dtype, nbytes) is None:
            return DeviceView.of(queue, space.empty(shape, dtype))
    check_memory(shape, dtype)
    return np.empty(shape, dtype)


def kept(result: Array | DeviceView, task: str) -> Resident:
    """A result from `empty_result` as a resident, where it lies."""
    if isinstance(result, np.ndarray):
        return Resident.wrap(result)
    space = own_memory(result.queue)
    assert space is not None
    return Resident.adopt(space, result.owner, f"task {task!r} on {str(space)!r}")
