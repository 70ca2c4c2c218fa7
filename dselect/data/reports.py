"""Who hears of a move: the call that it was made for, or else whoever watches the memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from dselect.core.context import local
from dselect.core.failures import ask
from dselect.core.staging import MoveReport
from dselect.data.memory import Observer, memory_of

_is_in_move = ContextVar("is_in_move", default=False)


def running_observer() -> Observer | None:
    """Whom the task that this thread is running reports its moves to."""
    scope = local.scope
    return None if scope is None or scope.arrays is None else scope.arrays.on_move


def report(move: MoveReport, on_move: Observer | None) -> None:
    memory = move.target or move.source
    assert memory is not None
    for observer in tuple(memory.watchers) if on_move is None else (on_move,):
        ask(observer, move)


@contextmanager
def own_copy(nbytes: int, *, is_inward: bool) -> Iterator[None]:
    """A copy that the running task makes itself. It is part of its run time, so only watchers hear of it."""
    scope = local.scope
    space = scope.backend.memory_space(scope.target) if scope is not None and scope.backend else None
    if space is None or space.shares_host_memory or _is_in_move.get():
        yield
        return
    memory, started_at = memory_of(space), space.read_clock()
    yield
    source, target = (None, memory) if is_inward else (memory, None)
    report(MoveReport(source, target, nbytes, started_at, space.read_clock()), None)


@contextmanager
def as_one_move() -> Iterator[None]:
    """For work that is reported as a whole, and so not copy by copy."""
    token = _is_in_move.set(True)
    try:
        yield
    finally:
        _is_in_move.reset(token)
