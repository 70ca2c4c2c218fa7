"""Operands that stay on the devices between products."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakSet

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dselect.core.context import record_transfer
from dselect.core.pinned import Pinned

if TYPE_CHECKING:
    import pyopencl as cl

T = TypeVar("T")

# Residents may fill this share of a device's memory. The rest is for other operands and results.
MEMORY_SHARE = 0.5


@dataclass
class _Copy:
    value: Any
    nbytes: int
    last_use: int


_lock = threading.Lock()  # guards _residents and each one's _copies
_residents: WeakSet[Resident] = WeakSet()
_uses = itertools.count()


class Resident(Pinned):
    """A snapshot of an operand, with its copies on devices. Those go when it does."""

    def __init__(self, snapshot: NDArray[Any], token: str | None = None) -> None:
        snapshot.flags.writeable = False
        self.array = snapshot
        self.token = token or os.urandom(16).hex()
        self.nbytes = snapshot.nbytes
        self._copies: dict[tuple[cl.Context, cl.Device, Hashable], _Copy] = {}
        self._derived: dict[Hashable, Resident] = {}
        self._uploading = threading.RLock()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        # A view, since an array that owns its data can be made writable again.
        return np.array(self.array.view(), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return Resident, (self.array, self.token)

    def __repr__(self) -> str:
        return f"<resident {self.dtype} array of shape {self.shape}>"

    def astype(self, dtype: np.dtype[Any]) -> Resident:
        """This operand in another dtype, converted once."""
        return self if dtype == self.dtype else self._derive(dtype.str, lambda: self.array.astype(dtype))

    def part(self, view: NDArray[Any]) -> Resident:
        """A view of the snapshot as a resident of its own, the same one each time."""
        if view.shape == self.shape:
            return self
        return self._derive((view.ctypes.data, view.shape, view.strides), lambda: view)

    def _derive(self, key: Hashable, make: Callable[[], NDArray[Any]]) -> Resident:
        return self._derived.get(key) or self._derived.setdefault(key, Resident(make()))

    def missing_bytes(self, resource: Any) -> int:
        if isinstance(resource, ThreadPoolExecutor):
            return 0
        if hasattr(resource, "int_ptr"):  # a queue, whose copies may lie with a stand-in for it
            from dselect.opencl.workspace import usable

            resource = usable(resource)
        place = getattr(resource, "context", None), getattr(resource, "device", None)
        forms = [self, *(form for form in list(self._derived.values()) if form.shape == self.shape)]
        with _lock:
            return 0 if any(key[:2] == place for form in forms for key in form._copies) else self.nbytes

    def on_device(self, queue: cl.CommandQueue, layout_key: Hashable, make: Callable[[], tuple[T, int]]) -> T:
        """The copy in this layout on the queue's device. `make()` gives a missing one and its size in bytes.

        `make` must finish its transfer before it returns, since other queues may use the copy at once.
        """
        key = queue.context, queue.device, layout_key
        copy = self._copies.get(key)
        if copy is None:
            with self._uploading:
                copy = self._copies.get(key) or self._upload(key, make)
        copy.last_use = next(_uses)
        return cast(T, copy.value)

    def _upload(
        self, key: tuple[cl.Context, cl.Device, Hashable], make: Callable[[], tuple[Any, int]]
    ) -> _Copy:
        device = key[1]
        budget_bytes = int(device.global_mem_size * MEMORY_SHARE)
        _evict(device, budget_bytes - self.nbytes)
        started = time.perf_counter()
        value, nbytes = make()
        record_transfer(time.perf_counter() - started, self.nbytes)
        _evict(device, budget_bytes - nbytes)  # packing may have padded it
        copy = _Copy(value, nbytes, next(_uses))
        with _lock:
            _residents.add(self)
            self._copies[key] = copy
        return copy


def resident(array: ArrayLike) -> Resident:
    """Take a snapshot of an operand that is used again and again, to pass as `a` or `b`.

    It is uploaded and packed once per device, and later changes to `array` do not reach it. A device that
    runs short of memory drops the copies used least recently, and makes them again when they are needed.
    """
    if isinstance(array, Resident):
        return array
    source = np.asarray(array)
    if source.ndim == 0 or source.dtype.kind not in "biufc":
        raise ValueError(
            f"resident() was given a {source.ndim}-dimensional array of {source.dtype}; "
            "pass a vector, a matrix or a batch of matrices of numbers"
        )
    return Resident(source.astype(source.dtype.newbyteorder("="), order="K"))


def release_memory(queue: cl.CommandQueue) -> bool:
    """Drop every resident copy on the queue's device, after a failed allocation. True if there were any."""
    return _evict(queue.device, keep_bytes=0)


def _evict(device: cl.Device, keep_bytes: int) -> bool:
    """Drop the device's least recently used copies. A product that is using one keeps it alive."""
    with _lock:
        held = [(copy, owner, key) for owner in _residents for key, copy in owner._copies.items()]
        held = sorted((entry for entry in held if entry[2][1] == device), key=lambda entry: entry[0].last_use)
        excess_bytes = sum(copy.nbytes for copy, _, _ in held) - keep_bytes
        evicted = False
        for copy, owner, key in held:
            if excess_bytes <= 0:
                break
            del owner._copies[key]
            excess_bytes -= copy.nbytes
            evicted = True
    return evicted
