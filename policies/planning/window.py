"""The first ready tasks, as one plan sees them, and how long each can be put off."""

import itertools
from collections.abc import Collection, Iterator

from dselect.core.graph import Graph
from dselect.core.selection import Candidate
from dselect.policies.planning.chains import worth_starting, worth_starting_early
from dselect.policies.planning.pending import Node, Pending
from dselect.policies.planning.timeline import Timeline


class Window:
    """The queue is read only as far as any search goes. With `on`, it holds only what those can run."""

    def __init__(
        self, graph: Graph, pending: Pending, timeline: Timeline, on: Collection[Candidate] | None = None
    ) -> None:
        self._graph, self._pending, self._timeline = graph, pending, timeline
        self._path_seconds = timeline.path_seconds
        self._seen: list[Node] = []
        # Left unfinished, a method's generator would keep these tasks and their arguments in a cycle.
        self._unseen = worth_starting(graph, pending, timeline, on)

    def __iter__(self) -> Iterator[Node]:
        """Those that are still ready, in order."""
        seen = self._seen
        for position in itertools.count():
            if position == len(seen):
                if (request := next(self._unseen, None)) is None:
                    return
                seen.append(self._pending.node(request))
                self._path_seconds = max(self._path_seconds, seen[-1].path_seconds)
            if seen[position].request.is_ready:
                yield seen[position]

    def other_kinds(self, candidate: Candidate) -> Iterator[Node]:
        """The first few of each kind of call, however far down the queue they are."""
        return map(self._pending.node, worth_starting_early(self._pending, self._timeline, candidate))

    @property
    def work_seconds(self) -> float:
        """How long the machine needs for all that is pending, in the window or not."""
        return self._pending.work_seconds(self._graph)

    def work_ahead_seconds(self, node: Node) -> float:
        """How long the machine has other things to do, before anything needs this task's result."""
        return self._pending.due_seconds(node, self._graph)

    def due_seconds(self, node: Node) -> float:
        """How long until its result is needed, going by the other work or by the longest path."""
        due = self.work_ahead_seconds(node)
        if node.rank is None or self._pending.is_urgent(node.rank):
            return due
        return max(due, self._path_seconds - node.rank.tail_seconds)
