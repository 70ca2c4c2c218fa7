"""Records tasks as they end. All the arranging and formatting waits until `save`."""

from __future__ import annotations

import os
import threading
from collections import deque
from dataclasses import dataclass
from types import TracebackType
from typing import NamedTuple, Self

from dselect.core.backend import BackendBase
from dselect.core.policy import PolicyBase
from dselect.core.selection import Candidate, Outcome

# About 35 MB of memory, and a page of 7 MB.
DEFAULT_LIMIT = 100_000


class Record(NamedTuple):
    """One attempt at a task. It holds no argument, result or exception."""

    policy_index: int
    resource_index: int
    task: str
    shapes: tuple[tuple[int, ...], ...]
    submitted_at: float
    ended_at: float
    seconds: float
    predicted_seconds: float | None
    transfer_seconds: float
    error_type: type[BaseException] | None


class Trace:
    """Records every task that the given policies finish, from now until the `with` block ends.

    Args:
        policies: The policies to follow. `add` follows more.
        limit: The most tasks to keep. Past it, the oldest are dropped, and the saved file says how many.
    """

    def __init__(self, *policies: PolicyBase, limit: int = DEFAULT_LIMIT) -> None:
        if not isinstance(limit, int) or limit < 1:
            raise ValueError(f"limit must be a whole number of tasks from 1, not {limit!r}")
        for policy in policies:
            _check_policy(policy)
        self._lock = threading.Lock()
        self._records: deque[Record] = deque(maxlen=limit)
        self._seen = 0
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
                self._followers.append(_Follower(self, len(self._followers), policy, label))
                policy._watchers.append(self._followers[-1])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tasks so far: in Chrome's trace format to a `.json` file, or as a page to `.html`."""
        from dselect.tracing import chrome, layout, page

        render = chrome.render if check_path(path) == ".json" else page.render
        with self._lock:
            records, dropped = list(self._records), self._seen - len(self._records)
            policies = [(follower.name, follower.policy.candidates) for follower in self._followers]
        text = render(layout.arrange(policies, records), dropped)
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)

    def close(self) -> None:
        """Stop recording now, without waiting for tasks in flight. `save` still works."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                for follower in self._followers:
                    follower.policy._watchers.remove(follower)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if kind is None:  # What was submitted in the block belongs in its trace.
                for follower in self._followers:
                    # Waiting would not move a simulation's clock.
                    if any(each.in_flight and keeps_real_time(each) for each in follower.policy.candidates):
                        follower.policy.submission_group().wait()
        finally:
            self.close()


@dataclass(frozen=True, eq=False, slots=True)
class _Follower:
    """The watcher that one trace has put on one policy, which calls it under its lock."""

    trace: Trace
    policy_index: int
    policy: PolicyBase
    name: str

    def __call__(self, outcome: Outcome) -> None:
        request = outcome.request
        record = Record(
            self.policy_index,
            outcome.candidate.index,
            request.name,
            tuple([value.shape for value in request.args[:4] if type(value).__name__ == "ndarray"]),
            outcome.submitted_at,
            outcome.ended_at,
            outcome.seconds or 0.0,
            request.predicted_seconds,
            outcome.transfer_seconds,
            None if outcome.error is None else type(outcome.error),
        )
        with self.trace._lock:
            self.trace._records.append(record)
            self.trace._seen += 1


def keeps_real_time(candidate: Candidate) -> bool:
    return type(candidate.backend).read_clock is BackendBase.read_clock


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
