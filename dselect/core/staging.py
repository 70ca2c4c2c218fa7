"""How the core, which knows nothing of arrays, has `dselect.data` move them.

A `Memory` of `None` is the host's. Every method here may be called under a policy's lock, unless it says
otherwise, and no callback is made while `dselect.data` holds a lock of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from dselect.core.errors import DeviceError


class Memory(Protocol):
    """One memory space with its contents. Resources that share a space have the same object."""

    watchers: list[Callable[[MoveReport], None]]
    """They hear, on any thread, of the moves to and from it that no call's `on_move` does."""

    @property
    def name(self) -> str:
        """That of the resource that a policy last named with it."""

    @property
    def is_shared(self) -> bool:
        """Whether it is the host's memory, seen as another kind of array."""

    @property
    def used_bytes(self) -> int: ...

    @property
    def capacity_bytes(self) -> float: ...

    def queued_bytes(self, inward: bool) -> int:
        """The size of the unfinished moves on one direction of its link."""


class Move(NamedTuple):
    """One array crossing one link. Between two devices there are two, by way of the host, as a rule."""

    source: Memory | None
    target: Memory | None
    nbytes: int
    is_queued: bool = False
    """Whether it has been asked for already, and so counts in `queued_bytes`."""


class MoveReport(NamedTuple):
    """A move that has ended. The times leave out its wait for the link."""

    source: Memory | None
    target: Memory | None
    nbytes: int
    started_at: float
    ended_at: float
    is_eviction: bool = False
    error: BaseException | None = None


class MoveError(DeviceError):
    """An array could not be moved. The fault is `memory`'s, which need not be where the task was placed."""

    memory: Memory | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceError, self.args


class CallArrays(Protocol):
    """The arrays among one call's arguments, from when it is ready until its last attempt has ended."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """What to call the implementation with, once `bring` has succeeded."""
    result_bytes: int
    """The size of what `keep` kept."""
    on_move: Callable[[MoveReport], None] | None

    @property
    def lacks_room(self) -> bool:
        """Whether `bring` is waiting for room."""

    def refusal(self, memory: Memory | None) -> str | None:
        """Why the arrays cannot all be in `memory`."""

    def moves(self, memory: Memory | None) -> list[Move]:
        """What must still cross which link before the call can start there, each array's in order."""

    def missing_bytes(self, memory: Memory | None) -> int:
        """The size of the arrays that are not there, each counted once however many links it must cross."""

    def prefetch(self, memory: Memory | None) -> None:
        """Start those moves, as the links and the room allow, in place of any earlier prefetch."""

    def bring(
        self,
        memory: Memory | None,
        resource: Any,
        then: Callable[[BaseException | None], None],
        *,
        can_wait: bool = True,
    ) -> bool:
        """Get the arrays there, for the adapted `resource`, and hold them. Not under a policy's lock.

        True if they are there now. Otherwise `then(error)` is called once, from any thread, unless `release`
        comes first. Without `can_wait` it overfills the memory rather than wait for other tasks to end.
        """

    def bring_now(self, memory: Memory | None, resource: Any) -> None:
        """The same in this thread, outside any policy."""

    def keep(self, result: Any, resource_name: str) -> Any:
        """`result`, with the arrays that a staged task returned as residents. Not under a policy's lock."""

    def hold(self, copy: Any) -> None:
        """Keep a copy that the running task has asked for from being evicted, until `release`."""

    def release(self) -> None:
        """Undo `prefetch` and `bring`, which may be called again."""


class ResidentBase:
    """Lets the core tell a `Resident` from other arguments."""

    __slots__ = ()


class _Data(Protocol):
    def resource_memory(self, space: Any, resource: Any, resource_name: str) -> Memory: ...

    def make_room(self, space: Any, nbytes: int) -> None: ...

    def evict_unused(self, space: Any) -> bool: ...

    def call_arrays(
        self,
        task: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        on_move: Callable[[MoveReport], None] | None,
    ) -> CallArrays: ...


@cache
def _data() -> _Data:
    """Loaded on first need, since programs that move no arrays should not wait for NumPy."""
    return import_module("dselect.data.calls")


def memory_of(space: Any, resource: Any, resource_name: str = "") -> Memory | None:
    """The contents of what a back end's `memory_space` returned for the user's own `resource`."""
    return None if space is None else _data().resource_memory(space, resource, resource_name)


def make_room(space: Any, nbytes: int) -> None:
    """Not under a policy's lock."""
    _data().make_room(space, nbytes)


def evict_unused(space: Any) -> bool:
    """Not under a policy's lock."""
    return _data().evict_unused(space)


def has_arrays(task: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether a `Task`'s call needs `call_arrays`. Most do not, and cost nothing more."""
    if task.staged:
        return True
    for value in (*args, *kwargs.values()) if kwargs else args:  # noqa: SIM110  # `any` is slower.
        if isinstance(value, ResidentBase):
            return True
    return False


def call_arrays(
    task: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    on_move: Callable[[MoveReport], None] | None = None,
) -> CallArrays:
    """`on_move` hears, on any thread, of each move made for this call, evictions included."""
    return _data().call_arrays(task, args, kwargs, on_move)
