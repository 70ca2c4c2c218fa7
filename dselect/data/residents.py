"""Immutable arrays that stay on the devices that have them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from dselect.core.context import local, record_transfer
from dselect.core.staging import MoveReport, ResidentBase
from dselect.data import mover
from dselect.data.adoption import host_view, refuse_sparse, space_holding
from dselect.data.host_arrays import aligned, snapshot
from dselect.data.lookup import space_and_target
from dselect.data.memory import Copies, Copy, Memory, Reservation, lock, memory_of, next_use
from dselect.data.reports import as_one_move, report, running_observer
from dselect.data.space import Array, MemorySpace

T = TypeVar("T")

_VIEW = "view"
"""The form of an array in a space that shares the host's memory."""


def _read_only_attribute(path: str) -> Any:
    """A property that runs no Python code, as these are read many times in every short product."""
    return property(attrgetter(path))


class Resident(ResidentBase):
    """An immutable array, with a copy in any number of memory spaces. Those go when it does.

    `resident(array)` makes one, and so do staged tasks and `keep=True`.
    """

    def __init__(self, copies: Copies) -> None:
        if not isinstance(copies, Copies):
            raise TypeError(f"Resident() was given a {type(copies).__name__}: make one with resident(array)")
        self.copies = copies
        self._derived: dict[Hashable, Resident] = {}
        self._packing = threading.RLock()

    shape: tuple[int, ...] = _read_only_attribute("copies.shape")
    dtype: np.dtype[Any] = _read_only_attribute("copies.dtype")
    ndim: int = _read_only_attribute("copies.ndim")
    size: int = _read_only_attribute("copies.size")
    nbytes: int = _read_only_attribute("copies.nbytes")

    def get(self) -> Array:
        """The values as a read-only NumPy array, downloaded at most once."""
        if self.copies.host is None:
            self._bring(None)
        return cast(Array, self.copies.host).view()  # So that a change of its shape stays the caller's.

    def on(self, resource: Any) -> Any:
        """The values as `resource`'s own kind of array, copied there at most once. Do not write to it."""
        space, target = space_and_target(resource)
        if space is None:
            return self.get()
        memory = memory_of(space)
        if reason := space.array_refusal(self.dtype, self.nbytes):
            raise ValueError(f"{memory.name!r} {reason}")
        return space.bind(self.view_in(memory) if space.shares_host_memory else self._bring(memory), target)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.get(), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return Resident.wrap, (self.get(), self.copies.origin)

    def __repr__(self) -> str:
        return f"<resident {self.dtype} array of shape {self.shape}>"

    # The rest serves dselect's own operations and back ends.

    @staticmethod
    def wrap(array: Array, origin: str = "a task") -> Resident:
        """A resident over a host array that nothing else will write, without a copy."""
        array.flags.writeable = False
        return Resident(Copies(array.shape, array.dtype, aligned(array), origin))

    @staticmethod
    def adopt(
        space: MemorySpace, value: Any, origin: str = "the program", *, is_lent: bool = False
    ) -> Resident:
        """A resident over one of `space`'s arrays, whose work has ended, without a copy.

        One that the program only lends to a call takes none of the capacity, as evicting it frees nothing.
        """
        memory = memory_of(space)
        copies = Copies(tuple(map(int, value.shape)), space.numpy_dtype(value), None, origin)
        if space.shares_host_memory:
            copies.host = mover.downloaded(space, copies, value)
        with lock:
            if space.shares_host_memory:
                memory.add(copies, 0, value, _VIEW)
            else:
                memory.add(copies, 0 if is_lent else copies.nbytes, value)
        return Resident(copies)

    host: Array | None = _read_only_attribute("copies.host")
    """The host's copy, if there is one."""

    @property
    def home(self) -> MemorySpace | None:
        """A space that has it, if the host does not."""
        sources = self.copies.sources() if self.copies.host is None else None
        return sources[0].memory.space if sources else None

    def copy_in(self, space: MemorySpace) -> Any:
        """The plain copy in `space`, or `None` if it would have to be moved there."""
        for memory, copy in tuple(self.copies.plain.items()):
            if memory.space is space:
                return _use(copy)
        return None

    def view_in(self, memory: Memory) -> Any:
        """The array as a space that shares the host's memory sees it."""

        def make() -> tuple[Any, int]:
            return mover.checked_upload(memory.space, memory.space.upload(self.get())), 0

        return self._make_form(memory, _VIEW, make).value

    def form(self, space: MemorySpace, key: Hashable, make: Callable[[], tuple[T, int]]) -> T:
        """A copy in another layout, which is made again if it has been evicted.

        `make()` gives it and its size in bytes, and must have finished when it returns.
        """
        copy = self.copies.forms.get((id(space), key)) or self._make_form(memory_of(space), key, make)
        value: T = _use(copy)
        return value

    def astype(self, dtype: np.dtype[Any]) -> Resident:
        """This array in another dtype, converted once."""
        return self if dtype == self.dtype else self._derive(dtype, lambda: self.get().astype(dtype))

    def part(self, view: Array) -> Resident:
        """A view of the host's copy as a resident of its own, the same one each time."""
        whole, key = self.get(), (view.ctypes.data, view.shape, view.strides)
        is_whole = key == (whole.ctypes.data, whole.shape, whole.strides)
        return self if is_whole else self._derive(key, lambda: view)

    def has_form_in(self, memory: Memory) -> bool:
        """Whether it is there packed, converted or as a view."""
        whole = [self, *(other for other in tuple(self._derived.values()) if other.shape == self.shape)]
        return any(copy.memory is memory for each in whole for copy in tuple(each.copies.forms.values()))

    def _derive(self, key: Hashable, make: Callable[[], Array]) -> Resident:
        if key not in self._derived:
            self._derived.setdefault(key, Resident.wrap(make(), self.copies.origin))
        return self._derived[key]

    def _bring(self, memory: Memory | None) -> Any:
        reservation = Reservation(memory, {self.copies: None}, on_move=running_observer())
        timed = None if self.copies.is_in(memory) else memory.space if memory else self.home
        started_at = 0.0 if timed is None else timed.read_clock()
        mover.reserve_now(reservation)
        try:
            if timed is not None:
                record_transfer(timed.read_clock() - started_at, self.nbytes)
            return None if memory is None else _use(reservation.held[0])
        finally:
            mover.release(reservation)

    def _make_form(self, memory: Memory, key: Hashable, make: Callable[[], tuple[Any, int]]) -> Copy:
        space, on_move = memory.space, running_observer()
        with self._packing:
            if copy := self.copies.forms.get((id(space), key)):
                return copy
            is_view = key is _VIEW
            mover.make_room(memory, 0 if is_view else self.nbytes, on_move)
            started_at = space.read_clock()
            with as_one_move():
                value, nbytes = make()
            if not is_view and not self.copies.is_at_hand(memory):
                move = MoveReport(None, memory, self.nbytes, started_at, space.read_clock())
                record_transfer(move.ended_at - started_at, self.nbytes)
                if nbytes:
                    report(move, on_move)
            mover.make_room(memory, nbytes, on_move)  # Packing may have padded it.
            with lock:
                return memory.add(self.copies, nbytes, value, key)


def resident(array: Any) -> Resident:
    """Make an array that is used again and again a `Resident`, which is sent to each device once.

    Of a host array this takes a snapshot, which later changes do not reach. A device's own array is adopted
    where it lies, without a copy, and must not be written afterwards.
    """
    if isinstance(array, Resident):
        return array
    if (space := space_holding(array := host_view(array))) is not None:
        space.wait_for(array)
        adopted = Resident.adopt(space, array)
        mover.review_room(memory_of(space), None)
        return adopted
    refuse_sparse("array", array)
    source = np.asarray(array)
    # Types that extend NumPy, such as bfloat16, are of kind "V" but have no fields.
    if source.ndim == 0 or not (source.dtype.kind in "biufc" or source.dtype.isbuiltin == 2):
        raise ValueError(
            f"resident() was given a {source.ndim}-dimensional array of {source.dtype}; "
            "pass a vector, a matrix or a batch of matrices of numbers"
        )
    return Resident.wrap(snapshot(source, np.result_type(source.dtype)), "")


def borrowed(value: Any) -> Resident | None:
    """A device's own array as a resident for one call. `None` for any other value."""
    if (space := space_holding(value)) is None:
        return None
    space.wait_for(value)
    return Resident.adopt(space, value, is_lent=True)


def _use(copy: Copy) -> Any:
    """The copy's value, which is not evicted while the calling task runs."""
    copy.last_use = next_use()
    if copy.nbytes and (scope := local.scope) is not None and scope.arrays is not None:
        scope.arrays.hold(copy)
    return copy.value
