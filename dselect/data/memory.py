"""The records: which arrays have a copy in which memory, and what may be dropped to make room."""

from __future__ import annotations

import itertools
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dselect.core.staging import MoveError, MoveReport
from dselect.data.eviction import EvictionOrder, Rank
from dselect.data.space import Array, MemorySpace

lock = threading.RLock()
"""Guards all of these records. It is never held during a move or a callback."""

next_use = itertools.count().__next__

Observer = Callable[[MoveReport], None]


class Copies:
    """All that exists of one array. It ends with its `Resident`, and the copies end with it."""

    __slots__ = (
        "__weakref__", "download", "dtype", "forms", "host", "lost_in", "may_fetch", "nbytes", "ndim",
        "origin", "plain", "shape", "size",
    )  # fmt: skip

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], host: Array | None = None, origin: str = ""
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.host = host
        self.origin = origin
        """The task and the resource that made it, in words. Empty for a snapshot or a NumPy argument."""
        self.plain: dict[Memory, Copy] = {}
        """Those that are on their way too."""
        self.forms: dict[tuple[int, Hashable], Copy] = {}
        """Packed layouts and views, by the `id` of their space. They are never the source of a move."""
        self.download: Transfer | None = None
        self.may_fetch = True
        """False once a move from device to device has failed."""
        self.lost_in: Memory | None = None

    def is_in(self, memory: Memory | None) -> bool:
        if memory is None:
            return self.host is not None
        copy = self.plain.get(memory)
        return copy is not None and copy.value is not None

    def is_at_hand(self, memory: Memory | None) -> bool:
        """Whether a task that packs it there moves nothing.

        Packing a snapshot counts as a move even in the host's memory, as only its first use pays for it.
        """
        is_shared = memory is not None and memory.is_shared
        return self.is_in(None if is_shared and self.origin else memory)

    def sources(self) -> list[Copy]:
        """The copies on devices that can be read: those that have never failed, or else the others."""
        arrived = [copy for copy in tuple(self.plain.values()) if copy.value is not None]
        return [copy for copy in arrived if not copy.has_failed] or arrived

    def direct_source(self, target: Memory) -> Copy | None:
        sources = self.sources() if self.may_fetch else []
        return next((copy for copy in sources if target.space.can_fetch(copy.memory.space)), None)

    def loss(self) -> MoveError:
        assert self.lost_in is not None
        return self.lost_in.fault(
            f"{self} is lost: its only copy was on {self.lost_in.name!r}. Compute it again"
        )

    def __str__(self) -> str:
        array = f"{self.dtype} array of shape {self.shape}"
        return f"the {array} from {self.origin}" if self.origin else f"a {array}"


class Copy:
    """One array in one memory. It takes up room from when it is asked for, before it has a value."""

    __slots__ = (
        "__weakref__",
        "form",
        "has_failed",
        "holders",
        "last_use",
        "memory",
        "nbytes",
        "of",
        "upload",
        "value",
    )

    def __init__(
        self, of: Copies, memory: Memory, nbytes: int, value: Any = None, form: Hashable = None
    ) -> None:
        self.of = weakref.ref(of)
        self.memory = memory
        self.nbytes = nbytes
        self.value = value
        self.form = form
        self.holders: set[object] = set()
        """The calls and moves that are using it."""
        self.upload: Transfer | None = None
        self.has_failed = False
        self.last_use = next_use()

    def rank(self) -> Rank | None:
        """Duplicates are evicted first, then only copies; in each group, the least recently used."""
        if not (self.nbytes and self.memory.holds(self)):
            return None
        return self.is_only(), self.has_failed, self.last_use

    def is_only(self) -> bool:
        """Whether dropping it would lose the array, or break off its download."""
        of = self.of()
        if of is None or of.host is not None or self.form is not None or self.value is None:
            return False
        is_being_read = of.download is not None and of.download.source is self
        return is_being_read or all(other is self or other.has_failed for other in of.sources())

    def is_lost(self) -> bool:
        try:
            return (value := self.value) is not None and not self.memory.space.holds(value)
        except Exception:  # A move of it will fail too, and say why.
            return False


@dataclass(eq=False, slots=True)
class Reservation:
    """One call's wish to have some arrays in one memory at once, with room beside them for its result."""

    memory: Memory | None
    arrays: dict[Copies, None]
    spare_bytes: int = 0
    on_move: Observer | None = None
    then: Callable[[BaseException | None], None] | None = None
    is_prefetch: bool = False
    can_wait: bool = True
    """Whether it may wait for other calls to end. If not, it overfills the memory."""
    is_blocking: bool = False
    """Whether its caller makes the moves itself, past the links' queues."""
    priority: float = 0

    is_admitted: bool = False
    is_settled: bool = False
    error: BaseException | None = None
    held: list[Copy] = field(default_factory=list)
    missing: set[Copies] = field(default_factory=set)
    awaited: dict[Transfer, None] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Transfer:
    """One move that has been asked for. A `source` or `target` of `None` is the host."""

    array: Copies
    source: Copy | None
    target: Copy | None
    link: Link
    on_move: Observer | None
    is_eviction: bool
    waiters: dict[Reservation, None] = field(default_factory=dict)
    claimed_by: int | None = None
    """The thread that has begun to make it."""
    value: Any = None
    error: MoveError | None = None
    """What that thread has got, on its way into the records."""
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def is_claimed(self) -> bool:
        return self.claimed_by is not None


class Link:
    """One direction between a memory and the rest. Moves that a task waits for overtake prefetches."""

    def __init__(self, space: MemorySpace) -> None:
        self.space = space
        self.turn = threading.RLock()
        """Held during a move, since blocking callers go past the queues."""
        self.current: Transfer | None = None
        self.needed: dict[Transfer, None] = {}
        self.ahead: dict[Transfer, None] = {}

    def remove(self, transfer: Transfer) -> None:
        self.needed.pop(transfer, None)
        self.ahead.pop(transfer, None)


class Memory:
    """A memory space with its contents."""

    def __init__(self, space: MemorySpace) -> None:
        self.space = space
        self.resource_name = ""
        self.watchers: list[Observer] = []
        self.inward = Link(space)
        self.outward = Link(space)
        self.waiting: dict[Reservation, None] = {}
        """Calls that are about to run, and have no room yet."""
        self.waiting_prefetches: dict[Reservation, None] = {}
        self.prefetches: dict[Reservation, None] = {}
        """Those that have room, until a call that is about to run needs it."""
        self.spare_bytes = 0
        """Set aside for results."""
        self.last_sizes: dict[str, tuple[int, int]] = {}
        """By a task's name, the bytes of its largest argument and of its result when it last ran here."""
        self._sizes: dict[weakref.ref[Copy], int] = {}
        self._used_bytes = 0
        self._order: EvictionOrder[Copy] = EvictionOrder()
        # A copy can be collected on any thread at any moment, so it only leaves word.
        self._collected: deque[weakref.ref[Copy]] = deque()

    @property
    def name(self) -> str:
        return self.resource_name or str(self.space)

    @property
    def is_shared(self) -> bool:
        return self.space.shares_host_memory

    @property
    def capacity_bytes(self) -> float:
        capacity = self.space.capacity_bytes
        return math.inf if capacity is None else capacity

    @property
    def used_bytes(self) -> int:
        with lock:
            while self._collected:
                self._used_bytes -= self._sizes.pop(self._collected.popleft(), 0)
            return self._used_bytes

    @property
    def free_bytes(self) -> float:
        return self.capacity_bytes - self.used_bytes - self.spare_bytes

    def queued_bytes(self, inward: bool) -> int:
        link = self.inward if inward else self.outward
        with lock:
            transfers = (link.current, *link.needed, *link.ahead)
            return sum(transfer.array.nbytes for transfer in transfers if transfer is not None)

    def add(self, of: Copies, nbytes: int, value: Any = None, form: Hashable = None) -> Copy:
        copy = Copy(of, self, nbytes, value, form)
        if form is None:
            of.plain[self] = copy
        else:
            of.forms[id(self.space), form] = copy
        self._sizes[weakref.ref(copy, self._collected.append)] = nbytes
        self._used_bytes = self.used_bytes + nbytes
        self.list_for_eviction(copy)
        return copy

    def drop(self, copy: Copy) -> None:
        self._used_bytes -= self._sizes.pop(weakref.ref(copy), 0)
        if (of := copy.of()) is not None:
            if of.plain.get(self) is copy:
                del of.plain[self]
            elif of.forms.get((id(self.space), copy.form)) is copy:
                del of.forms[id(self.space), copy.form]

    def list_for_eviction(self, copy: Copy) -> None:
        """Again whenever it may have become a duplicate."""
        if len(self._order) > 4 * len(self._sizes):  # Most entries are of copies that have gone.
            self._order.restart(self._copies())
        self._order.add(copy)

    def idle_copies(self, nbytes: float = math.inf, spared: Container[Copies] = ()) -> list[Copy]:
        """Those that would be evicted to free `nbytes`."""
        return self._order.first(nbytes, lambda copy: not copy.holders and copy.of() not in spared)

    def has_users(self, spared: Container[Copies]) -> bool:
        """Whether room will come free by itself, apart from that of the `spared` arrays."""
        return bool(self.spare_bytes) or any(c.holders and c.of() not in spared for c in self._copies())

    def holds(self, copy: Copy) -> bool:
        return weakref.ref(copy) in self._sizes

    def drop_duplicates(self, copies: Iterable[Copy]) -> bool:
        """Drop those of `copies` that exist elsewhere. True if there were any."""
        duplicates = [copy for copy in copies if not copy.is_only()]
        for copy in duplicates:
            self.drop(copy)
            if copy.form is None:
                copy.value = None  # The move that evicted it may refer to it for a little longer.
        return bool(duplicates)

    def fault(self, message: str, cause: BaseException | None = None) -> MoveError:
        error = MoveError(message if cause is None else f"{message}: {cause!r}")
        error.memory, error.__cause__ = self, cause
        return error

    def _copies(self) -> list[Copy]:
        return [copy for reference in self._sizes if (copy := reference()) is not None]

    def __repr__(self) -> str:
        return f"<memory of {self.name!r}>"


# Each holds its space, whose `id` therefore cannot be reused while it is listed.
_memories: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


def memory_of(space: MemorySpace) -> Memory:
    """The one `Memory` of `space`, which lasts while a policy or a copy refers to it."""
    memory = _memories.get(id(space))
    if memory is None:
        _check(space)
        with lock:
            memory = _memories.setdefault(id(space), Memory(space))
    return memory


def _check(space: object) -> None:
    if not isinstance(space, MemorySpace):
        raise TypeError(f"memory_space gave {space!r}: give an instance of a MemorySpace subclass, or None")
    capacity: object = space.capacity_bytes
    if capacity is not None and not (isinstance(capacity, int | float | np.integer) and capacity >= 0):
        raise ValueError(
            f"capacity_bytes of {type(space).__name__} is {capacity!r}: give a number of bytes, or None"
        )


def _forget_other_threads() -> None:
    lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
