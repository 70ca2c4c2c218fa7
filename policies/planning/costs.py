"""What it would cost to run a ready task on a resource, at this point of one plan."""

import math
from typing import NamedTuple

from dselect.core.selection import Candidate
from dselect.core.staging import Memory
from dselect.policies.planning.pending import Node
from dselect.policies.planning.timeline import Timeline
from dselect.policies.planning.window import Window
from dselect.timing.transfers import Links

# A task that has never run, and has no more calls than there are workers, may be this much longer than most.
RARE_DOUBT = 8.0
# With other work for this many of its run times, a task need not wait for a model's first timing: of any
# task, and of this one.
BLIND_RUNS = 4.0
UNTRIED_RUNS = 8.0
# That second wait is only for a model that other tasks have shown to be this much slower.
SLOWER = 5.0
# A move over a link that has not been timed is taken to cost this share of the task.
UNTIMED_MOVE_SHARE = 0.5


class Moves(NamedTuple):
    seconds: float  # Until a task's arguments could be there.
    new_seconds: float  # The part that has not been asked for yet, which would hold up other moves too.

    @property
    def cost_seconds(self) -> float:
        return self.seconds + self.new_seconds


_NO_MOVES = Moves(0.0, 0.0)


class Costs:
    def __init__(self, window: Window, timeline: Timeline, links: Links) -> None:
        self._window, self._timeline, self._links = window, timeline, links
        self._moves: dict[tuple[Node, Memory | None], Moves] = {}

    def soonest(self, node: Node) -> tuple[Candidate | None, float]:
        """Where the task costs least, allowing for doubt and for moves, and when it would end there."""
        waits, doubt = self._timeline.waits, node.estimate.doubt * self.rare_doubt(node)
        runs = node.estimate.seconds.items()
        best, least_cost, best_finish = None, math.inf, math.inf
        for bound, _, candidate, run in sorted(
            [(waits[c] + run * doubt, c.index, c, run) for c, run in runs]
        ):
            if bound >= least_cost:
                break
            if not self.is_allowed(node, candidate):
                continue
            moves = self.moves(node, candidate)
            finish = max(waits[candidate], moves.seconds) + run
            cost = finish + run * (doubt - 1) + moves.new_seconds
            if node.tail_seconds and node.request.arrays is not None:
                cost += self._cost_to_dependents(node, candidate)
            if cost < least_cost:
                best, least_cost, best_finish = candidate, cost, finish
        return best, best_finish

    def is_allowed(self, node: Node, candidate: Candidate) -> bool:
        """Of a model that may be far slower, one resource tries first, unless there is work to spare."""
        timeline, estimate = self._timeline, node.estimate
        if timeline.refused and (node.request, candidate) in timeline.refused:
            return False
        if candidate not in estimate.seconds:
            return False
        is_leap = estimate.is_distant and estimate.blind
        if not (timeline.has_models and (is_leap or candidate in estimate.untried)):
            return True
        spare_runs = self._window.work_ahead_seconds(node) / estimate.seconds[candidate]
        if candidate in estimate.blind:
            return spare_runs > BLIND_RUNS or not timeline.is_probing(candidate.identity)
        if candidate not in estimate.untried:  # Its own timing does not say how it compares.
            return spare_runs > BLIND_RUNS or not timeline.is_probing()
        if spare_runs > UNTRIED_RUNS or estimate.seconds[candidate] < SLOWER * estimate.best_seconds:
            return True
        return not timeline.is_running(node.request.family, candidate.identity)

    def rare_doubt(self, node: Node) -> float:
        is_rare = node.rank is None or node.rank.peers <= self._timeline.workers
        return RARE_DOUBT if is_rare and not node.estimate.is_known else 1.0

    def moves(self, node: Node, candidate: Candidate) -> Moves:
        if node.request.arrays is None:
            return _NO_MOVES
        moves = self._moves.get((node, candidate.memory))
        if moves is None:
            seconds = new_seconds = 0.0
            untimed_seconds = UNTIMED_MOVE_SHARE * node.estimate.best_seconds
            for source, target, nbytes, is_queued in node.request.moves(candidate):
                hop = self._links.seconds(source, target, nbytes) or untimed_seconds
                seconds += hop
                new_seconds += 0.0 if is_queued else hop
            moves = self._moves[node, candidate.memory] = Moves(seconds, new_seconds)
        return moves

    def forget_moves(self) -> None:
        """Some have been asked for, and other tasks may need the same arrays."""
        self._moves.clear()

    def _cost_to_dependents(self, node: Node, candidate: Candidate) -> float:
        """What follows must either be as slow, and wait as long, or else make a move after all."""
        seconds, other = node.estimate.seconds, node.estimate.fastest
        step_seconds, wait = seconds[candidate], self._timeline.waits[candidate]
        if wait:
            idle = [c for c in self._timeline.idle if c.memory is not candidate.memory and c in seconds]
            if idle and seconds[fastest := min(idle, key=seconds.__getitem__)] < step_seconds + wait:
                other, step_seconds = fastest, step_seconds + wait
        if other.memory is candidate.memory:
            return 0.0
        steps = node.tail_seconds / node.estimate.best_seconds
        lost_seconds = steps * step_seconds - max(steps * seconds[other], self._window.work_seconds)
        return min(lost_seconds, self.moves(node, other).cost_seconds) if lost_seconds > 0 else 0.0
