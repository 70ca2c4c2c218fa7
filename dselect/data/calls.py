"""One call's arrays: what a placement would move, and bringing them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dselect.core.staging import Move
from dselect.data import lookup, mover
from dselect.data.host_arrays import is_masked, read_only
from dselect.data.memory import Copies, Copy, Memory, Observer, Reservation, lock, memory_of
from dselect.data.reports import running_observer
from dselect.data.residents import Resident, borrowed
from dselect.data.results import Keeper, kept_bytes
from dselect.data.space import Array, MemorySpace

Arrival = Callable[[BaseException | None], None]

MOST_REMEMBERED_TASKS = 4096


def resource_memory(space: MemorySpace, resource: Any, resource_name: str) -> Memory:
    memory = memory_of(space)
    memory.resource_name = resource_name or memory.resource_name
    lookup.remember(resource, space)
    return memory


def make_room(space: MemorySpace, nbytes: int) -> None:
    mover.make_room(memory_of(space), nbytes, running_observer())


def evict_unused(space: MemorySpace) -> bool:
    return mover.free_all(memory_of(space), running_observer())


def call_arrays(task: Any, args: tuple[Any, ...], kwargs: dict[str, Any], on_move: Observer | None) -> Any:
    if task.staged:
        return StagedCall(task.name, args, kwargs, on_move, task.call_options.priority)
    return UnstagedCall(task.name, args, kwargs, on_move)


def capacity_refusal(nbytes: int, capacity_bytes: float | None) -> str | None:
    if capacity_bytes is None or nbytes <= capacity_bytes:
        return None
    return (
        f"has room for {capacity_bytes:.0f} bytes, and the arguments take {nbytes} "
        "(split the work into smaller tasks)"
    )


class UnstagedCall:
    """A call that gets its residents as they are, and moves them itself if it needs to."""

    result_bytes = 0

    def __init__(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], on_move: Observer | None
    ) -> None:
        self.name = name
        self.args = self._given_args = args
        self.kwargs = self._given_kwargs = kwargs
        self.on_move = on_move
        self._held: list[Copy] = []
        self._residents: dict[int, Resident] = {}
        """By the `id` of the argument that each stands for."""
        for value in (*args, *kwargs.values()):
            if id(value) not in self._residents and (found := self._resident_for(value)) is not None:
                self._residents[id(value)] = found

    @property
    def lacks_room(self) -> bool:
        return False

    def refusal(self, memory: Memory | None) -> str | None:
        return None

    def moves(self, memory: Memory | None) -> list[Move]:
        return [move for array in self._missing(memory) for move in _route(array, memory)]

    def missing_bytes(self, memory: Memory | None) -> int:
        return sum(array.nbytes for array in self._missing(memory))

    def prefetch(self, memory: Memory | None) -> None:
        """Only the task knows in which layout it wants them."""

    def bring(self, memory: Memory | None, resource: Any, then: Arrival, *, can_wait: bool = True) -> bool:
        return True

    def bring_now(self, memory: Memory | None, resource: Any) -> None:
        pass

    def keep(self, result: Any, resource_name: str) -> Any:
        self.result_bytes = kept_bytes(result)
        return result

    def hold(self, copy: Copy) -> None:
        if self not in copy.holders:
            copy.holders.add(self)
            self._held.append(copy)

    def release(self) -> None:
        held, self._held = self._held, []
        for copy in held:
            copy.holders.discard(self)
        for memory in {copy.memory for copy in held}:
            mover.review_room(memory, self.on_move)

    def _resident_for(self, value: Any) -> Resident | None:
        return value if isinstance(value, Resident) else None

    def _missing(self, memory: Memory | None) -> Iterator[Copies]:
        for each in self._residents.values():
            if not (each.copies.is_at_hand(memory) or (memory is not None and each.has_form_in(memory))):
                yield each.copies


class StagedCall(UnstagedCall):
    """A call whose arrays are brought to its resource, and whose results stay there."""

    def __init__(
        self,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        on_move: Observer | None,
        priority: float,
    ) -> None:
        self._priority = priority
        self._lent: list[Array] = []
        self._adopted_ids: set[int] = set()
        super().__init__(name, args, kwargs, on_move)
        self._arrays = {each.copies: None for each in self._residents.values()}
        self._nbytes = sum(array.nbytes for array in self._arrays)
        self._largest_bytes = max((array.nbytes for array in self._arrays), default=0)
        self._memory: Memory | None = None
        self._reservation: Reservation | None = None

    @property
    def lacks_room(self) -> bool:
        reservation = self._reservation
        return reservation is not None and not (reservation.is_admitted or reservation.is_settled)

    def refusal(self, memory: Memory | None) -> str | None:
        if memory is None:
            return None
        for array in self._arrays:
            if reason := memory.space.array_refusal(array.dtype, array.nbytes):
                return reason
        return None if memory.is_shared else capacity_refusal(self._nbytes, memory.capacity_bytes)

    def moves(self, memory: Memory | None) -> list[Move]:
        return super().moves(_own(memory))

    def prefetch(self, memory: Memory | None) -> None:
        earlier = self._reservation
        if earlier is None or (earlier.is_prefetch and earlier.memory is not _own(memory)):
            self._reservation = self._new_reservation(memory)
            self._reservation.is_prefetch = True
            mover.reserve(self._reservation, earlier)

    def bring(self, memory: Memory | None, resource: Any, then: Arrival, *, can_wait: bool = True) -> bool:
        reservation = self._new_reservation(memory)
        reservation.can_wait = can_wait
        reservation.then = partial(self._arrived, reservation, memory, resource, then)
        earlier, self._reservation = self._reservation, reservation
        if not mover.reserve(reservation, earlier):
            return False
        if (error := self._try_substitute(reservation, memory, resource)) is not None:
            then(error)
        return error is None

    def bring_now(self, memory: Memory | None, resource: Any) -> None:
        reservation = self._new_reservation(memory)
        earlier, self._reservation = self._reservation, reservation
        mover.reserve_now(reservation, earlier)
        if (error := self._try_substitute(reservation, memory, resource)) is not None:
            raise error

    def keep(self, result: Any, resource_name: str) -> Any:
        given = (*self._given_args, *self._given_kwargs.values())
        pairs = list(zip((*self.args, *self.kwargs.values()), given, strict=True))
        residents = {id(value): argument for value, argument in pairs if isinstance(argument, Resident)}
        lent_ids = {id(value) for value, argument in pairs if id(argument) in self._adopted_ids}
        memory, origin = self._memory, f"task {self.name!r} on {resource_name!r}"
        space = None if memory is None else memory.space
        result = Keeper(space, origin, self._lent, lent_ids, residents).keep(result)
        self.result_bytes = kept_bytes(result)
        if memory is not None:
            if len(memory.last_sizes) >= MOST_REMEMBERED_TASKS:
                memory.last_sizes.clear()
            memory.last_sizes[self.name] = self._largest_bytes, self.result_bytes
        return result

    def release(self) -> None:
        reservation, self._reservation = self._reservation, None
        memory, self._memory = self._memory, None
        self.args, self.kwargs = self._given_args, self._given_kwargs
        if reservation is not None:
            reservation.then = None
            mover.release(reservation)
        if memory is not None:
            mover.review_room(memory, self.on_move)
        super().release()

    def _resident_for(self, value: Any) -> Resident | None:
        if isinstance(value, Resident):
            return value
        if (found := borrowed(value)) is not None:
            self._adopted_ids.add(id(value))
        elif isinstance(value, np.ndarray):
            if is_masked(value):
                raise TypeError(
                    f"staged task {self.name!r} was given a masked array: pass its data and its mask"
                )
            found = Resident(Copies(value.shape, value.dtype, read_only(value)))
        else:
            return None
        if found.host is not None:
            self._lent.append(found.host)
        return found

    def _missing(self, memory: Memory | None) -> Iterator[Copies]:
        memory = _own(memory)
        return (array for array in self._arrays if not array.is_in(memory))

    def _new_reservation(self, memory: Memory | None) -> Reservation:
        memory = _own(memory)
        spare_bytes = 0
        if memory is not None and memory.space.capacity_bytes is not None:
            left_bytes = max(memory.capacity_bytes - self._nbytes, 0)
            spare_bytes = int(min(self._expected_result_bytes(memory), left_bytes))
        return Reservation(memory, self._arrays, spare_bytes, self.on_move, priority=self._priority)

    def _expected_result_bytes(self, memory: Memory) -> int:
        """As large as the largest argument, or in the same proportion to it as last time."""
        if not self._largest_bytes and self.name not in memory.last_sizes:  # Only others' results can tell.
            return max((returned for _, returned in tuple(memory.last_sizes.values())), default=0)
        largest, returned = memory.last_sizes.get(self.name, (1, 1))
        return returned * self._largest_bytes // largest if largest else returned

    def _arrived(
        self,
        reservation: Reservation,
        memory: Memory | None,
        resource: Any,
        then: Arrival,
        error: BaseException | None,
    ) -> None:
        error = error or self._try_substitute(reservation, memory, resource)
        if self._reservation is reservation:
            then(error)

    def _try_substitute(
        self, reservation: Reservation, memory: Memory | None, resource: Any
    ) -> BaseException | None:
        """Put the resource's own arrays in the arguments' places, unless the call has been released."""
        with lock:
            if not reservation.is_admitted:
                return None
            held = {copy.of(): copy.value for copy in reservation.held}
        if memory is None:
            values = {key: each.get() for key, each in self._residents.items()}
        else:
            try:
                values = {
                    key: memory.space.bind(held[each.copies] if held else each.view_in(memory), resource)
                    for key, each in self._residents.items()
                }
            except Exception as cause:
                return memory.fault(f"could not give task {self.name!r} its arrays on {memory.name!r}", cause)
        with lock:
            if self._reservation is reservation:
                self._memory = memory
                self.args = tuple([values.get(id(value), value) for value in self._given_args])
                self.kwargs = {
                    name: values.get(id(value), value) for name, value in self._given_kwargs.items()
                }
        return None


def _own(memory: Memory | None) -> Memory | None:
    """`memory`, unless it is the host's under another name."""
    return None if memory is None or memory.is_shared else memory


def _route(array: Copies, target: Memory | None) -> list[Move]:
    copy = array.plain.get(target) if target is not None else None
    is_queued = copy is not None and copy.upload is not None
    if array.host is not None:
        return [Move(None, target, array.nbytes, is_queued)]
    if target is not None and (source := array.direct_source(target)):
        return [Move(source.memory, target, array.nbytes, is_queued)]
    moves = [
        Move(source.memory, None, array.nbytes, array.download is not None) for source in array.sources()[:1]
    ]
    return moves if _own(target) is None else [*moves, Move(None, target, array.nbytes)]
