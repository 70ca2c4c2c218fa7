"""Who hears of a move: the call that it was made for, or else whoever watches the memory."""

from __future__ import annotations

from dselect.core.context import local
from dselect.core.failures import ask
from dselect.core.staging import MoveReport
from dselect.data.memory import Observer


def running_observer() -> Observer | None:
    """Whom the task that this thread is running reports its moves to."""
    scope = local.scope
    return None if scope is None or scope.arrays is None else scope.arrays.on_move


def report(move: MoveReport, on_move: Observer | None) -> None:
    memory = move.target or move.source
    assert memory is not None
    for observer in tuple(memory.watchers) if on_move is None else (on_move,):
        ask(observer, move)
