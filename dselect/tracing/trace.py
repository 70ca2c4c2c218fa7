"""Records tasks and moves as they end. All the arranging and formatting waits until `save`."""

from __future__ import annotations

import os
import threading
from collections import deque
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from dselect.core.context import local
from dselect.core.policy import PolicyBase
from dselect.core.selection import Outcome, Request
from dselect.core.staging import Memory, MoveReport
from dselect.tracing.records import MoveRecord, TaskRecord, keeps_real_time

# About 35 MB of memory, and a page of 7 MB.
DEFAULT_LIMIT = 100_000

_ARRAYS = ("ndarray", "Resident")  # By name, as a trace needs no NumPy.


class Trace:
    """Records the tasks that the given policies finish, and their moves, until the `with` block ends.

    Args:
        policies: The policies to follow. `add` follows more.
        limit: The most tasks to keep, and the most moves. Past it, the oldest are dropped, and the saved
            file says how many.
    """

    def __init__(self, *policies: PolicyBase, limit: int = DEFAULT_LIMIT) -> None:
        if not isinstance(limit, int) or limit < 1:
            raise ValueError(f"limit must be a whole number of tasks from 1, not {limit!r}")
        for policy in policies:
            _check_policy(policy)
        self._lock = threading.Lock()
        self._records: deque[TaskRecord] = deque(maxlen=limit)
        self._moves: deque[MoveRecord] = deque(maxlen=limit)
        self._tasks_seen = self._moves_seen = 0
        self._followers: list[_Follower] = []
        self._is_closed = False
        for policy in policies:
            self.add(policy)

    def add(self, policy: PolicyBase, name: str | None = None) -> None:
        """Follow one more policy. `name` labels its lanes; the default is the name of its class."""
        _check_policy(policy)
        with self._lock:
            if self._is_closed:
                raise RuntimeError("this Trace has ended: make a new one")
            if all(follower.policy is not policy for follower in self._followers):
                label = type(policy).__name__ if name is None else str(name)
                memories = {each.memory for each in policy.candidates if each.memory is not None}
                memories.difference_update(*(other.memories for other in self._followers))
                follower = _Follower(self, len(self._followers), policy, label, memories)
                self._followers.append(follower)
                PolicyBase._watchers_of(policy).append(follower)
                for memory in memories:
                    memory.watchers.append(follower.other_move_ended)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tasks so far: in Chrome's trace format to a `.json` file, or as a page to `.html`."""
        from dselect.tracing import chrome, layout, page

        render = chrome.render if check_path(path) == ".json" else page.render
        with self._lock:
            records, moves = list(self._records), list(self._moves)
            dropped = {"tasks": self._tasks_seen - len(records), "moves": self._moves_seen - len(moves)}
            policies = [(follower.name, follower.policy.candidates) for follower in self._followers]
        text = render(layout.arrange(policies, records, moves), dropped)
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)

    def close(self) -> None:
        """Stop recording now, without waiting for tasks in flight. `save` still works."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                for follower in self._followers:
                    PolicyBase._watchers_of(follower.policy).remove(follower)
                    for memory in follower.memories:
                        memory.watchers.remove(follower.other_move_ended)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if kind is None:  # What was submitted in the block belongs in its trace.
                for follower in self._followers:
                    _wait_for_tasks(follower.policy)
        finally:
            self.close()


def _wait_for_tasks(policy: PolicyBase) -> None:
    busy = [each for each in policy.candidates if each.in_flight]
    if any(map(keeps_real_time, busy or policy.candidates)):  # Waiting would not move a simulation's clock.
        group = policy.submission_group()
        if group._has_unfinished_tasks():
            group.wait()


@dataclass(frozen=True, eq=False, slots=True)
class _Follower:
    """The watchers that one trace has put on one policy and its memories."""

    trace: Trace
    policy_index: int
    policy: PolicyBase
    name: str
    memories: set[Memory]
    """Those that no earlier policy of the trace has, so that each move is recorded once."""

    def task_ended(self, outcome: Outcome) -> None:
        request = outcome.request
        record = TaskRecord(
            self.policy_index,
            outcome.candidate.index,
            request.name,
            tuple([value.shape for value in request.args[:4] if type(value).__name__ in _ARRAYS]),
            outcome.submitted_at,
            outcome.ended_at,
            outcome.seconds or 0.0,
            request.predicted_seconds,
            outcome.transfer_seconds,
            None if outcome.error is None else type(outcome.error),
            request.order,
            request.waited_for,
        )
        with self.trace._lock:
            self.trace._records.append(record)
            self.trace._tasks_seen += 1

    def move_ended(self, request: Request, move: MoveReport) -> None:
        self._record_move(move, request.name, request.order)

    def other_move_ended(self, move: MoveReport) -> None:
        """One that this thread has asked for itself, in a task or outside any."""
        if (submission := local.parent) is None:
            self._record_move(move, "the program", -1)
        else:
            self._record_move(move, submission._name, submission._order)

    def _record_move(self, move: MoveReport, task: str, order: int) -> None:
        record = MoveRecord(
            self.policy_index,
            self._name_of(move.source),
            self._name_of(move.target),
            move.nbytes,
            move.started_at,
            move.ended_at,
            move.is_eviction,
            None if move.error is None else type(move.error),
            task,
            order,
        )
        with self.trace._lock:
            self.trace._moves.append(record)
            self.trace._moves_seen += 1

    def _name_of(self, memory: Memory | None) -> str | None:
        """Another policy may know the same memory by another name."""
        if memory is None:
            return None
        names = (each.name for each in self.policy.candidates if each.memory is memory)
        return str(next(names, memory.name))


def check_path(path: str | os.PathLike[str]) -> str:
    """The extension of a path that a trace can be saved to. A command asks before it does the work."""
    path = os.fspath(path)
    extension = os.path.splitext(path)[1].lower()
    if extension not in (".json", ".html", ".htm"):
        raise ValueError(f"cannot save a trace as {path!r}: end the name in .json (for Perfetto) or .html")
    if not os.path.isdir(folder := os.path.dirname(path) or os.curdir):
        raise FileNotFoundError(f"cannot save a trace as {path!r}: there is no folder {folder!r}")
    if os.path.isdir(path):
        raise IsADirectoryError(f"cannot save a trace as {path!r}: that is a folder")
    return extension


def _check_policy(policy: object) -> None:
    if not isinstance(policy, PolicyBase):
        raise TypeError(f"a Trace follows policies, not {policy!r}: write Trace(policy), then save(path)")
