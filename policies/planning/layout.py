"""One plan: lays the first ready tasks out by earliest finish, and keeps only what starts now."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from dselect.core.graph import Graph
from dselect.core.selection import Candidate, Request
from dselect.core.staging import Memory
from dselect.policies.planning.estimates import Estimator
from dselect.policies.planning.pending import Node, Pending
from dselect.policies.planning.timeline import Timeline
from dselect.timing.transfers import Links

# A plan lays out about this many tasks per worker, and prefetches for each resource's first few.
ROUNDS = 4.0
MOST_LAID_OUT = 48
PREFETCHES = 3
# An idle resource looks this far for a task that suits it, and further if none will end in time.
WINDOW = 64
DEEPEST_SEARCH = 256
# It passes over the next task only for a gain beyond noise, and if that one can wait this many turns.
WORTHWHILE = 0.97
SPARE_TURNS = 3.0
# No new chain is opened while this many per worker wait to go on.
OPEN_CHAINS_PER_WORKER = 8
# A task that has never run, and has no more calls than there are workers, may be this much longer than most.
RARE_DOUBT = 8.0
# With this many of its own run times to spare, a task is no risk on a resource that has never run it.
SAFE_TURNS = 8.0
# With this many to spare, it need not wait for a first timing.
WIDE_TURNS = 4.0

# A move over a link that has not been timed is taken to cost this share of the task.
UNTIMED_MOVE_SHARE = 0.5

_MOST_PRICED = 8
_MOST_PASSES = 4 * WINDOW

SOONEST = "it should finish the work soonest"
SUITED = "this task suits it best of those that are ready, and is not needed before it ends there"
HELD = "its arguments are there, and would take longer to move than it takes to run"
UNTIMED = "too little is known of it yet, and this task has the least to lose"


class Choice(NamedTuple):
    node: Node
    candidate: Candidate
    reason: str


class _Moves(NamedTuple):
    seconds: float  # Until a task's arguments could be there.
    new_seconds: float  # The part that has not been asked for yet, which would hold up other moves too.


class Layout:
    """Whoever takes a choice from it places the task and tells the timeline, or else calls `rule_out`."""

    def __init__(
        self, graph: Graph, pending: Pending, timeline: Timeline, estimator: Estimator, links: Links
    ) -> None:
        self._best_ratios = estimator.best_ratios
        self._graph, self._pending, self._timeline, self._links = graph, pending, timeline, links
        self._window: list[Node] = []
        self._unseen: Iterator[Node] = iter(())
        self._path_seconds = timeline.path_seconds
        self._moves: dict[tuple[Node, Memory | None], _Moves] = {}
        self._ruled_out: set[tuple[Node, Candidate]] = set()

    def choices(self) -> Iterator[Choice]:
        yield from self._choices_among(self._graph.ready())
        # The first tasks may all be for busy resources, with some for the idle ones far behind.
        unserved = self._unserved(self._timeline.idle) if self._window else []
        while unserved:
            yield from self._choices_among(self._graph.ready(on=unserved))
            rest = self._unserved([each for each in unserved if each in self._timeline.idle])
            unserved = rest if self._window and len(rest) < len(unserved) else []

    def rule_out(self, choice: Choice) -> None:
        self._ruled_out.add((choice.node, choice.candidate))

    def soonest(self, node: Node) -> tuple[Candidate | None, float]:
        """Where the task costs least, allowing for doubt and for moves, and when it would end there."""
        waits, estimate = self._timeline.waits, node.estimate
        doubt = self._doubt(node)
        bounds = [
            (waits[each] + run * doubt, each.index, each, run) for each, run in estimate.seconds.items()
        ]
        best, least_cost, best_finish = None, math.inf, math.inf
        for bound, _, candidate, run in sorted(bounds):
            if bound >= least_cost:
                break
            if not self._is_allowed(node, candidate):
                continue
            moves = self._moves_to(node, candidate)
            finish = max(waits[candidate], moves.seconds) + run
            cost = finish + run * (doubt - 1) + moves.new_seconds
            if node.tail_seconds and node.request.arrays is not None:
                cost += self._cost_of_staying(node, candidate)
            if cost < least_cost:
                best, least_cost, best_finish = candidate, cost, finish
        return best, best_finish

    def _cost_of_staying(self, node: Node, candidate: Candidate) -> float:
        """What follows the task must either go at this resource's pace too, or make a move after all."""
        estimate, step_seconds = node.estimate, node.estimate.seconds[candidate]
        idle = (each for each in self._timeline.idle if each.memory is not candidate.memory)
        other = min(
            filter(estimate.seconds.__contains__, idle), key=estimate.seconds.__getitem__, default=None
        )
        if other is not None and estimate.seconds[other] < step_seconds + self._timeline.waits[candidate]:
            step_seconds += self._timeline.waits[candidate]
        else:
            other = estimate.fastest
        if other.memory is candidate.memory:
            return 0.0
        there_seconds = node.tail_seconds * estimate.seconds[other] / estimate.best_seconds
        anyway_seconds = max(there_seconds, self._pending.work_seconds(self._graph, 0.0))
        lost_seconds = node.tail_seconds * step_seconds / estimate.best_seconds - anyway_seconds
        return min(lost_seconds, sum(self._moves_to(node, other))) if lost_seconds > 0 else 0.0

    def _choices_among(self, ready: Iterator[Request]) -> Iterator[Choice]:
        self._window, self._unseen = [], self._look_through(ready)
        timeline, rounds = self._timeline, 0.0
        laid_out: Counter[Candidate | None] = Counter()
        for node in self._nodes():
            candidate, finish = self.soonest(node)
            while candidate is not None and timeline.has_room(candidate, node.request.priority):
                yield self._choice_for(candidate, node, finish)
                self._moves.clear()
                if not node.request.is_ready:
                    break
                candidate, finish = self.soonest(node)
            else:
                laid_out[candidate] += 1
                if candidate is not None:
                    timeline.lay_out(candidate, node.estimate.seconds[candidate], finish)
                    if laid_out[candidate] <= PREFETCHES and self._moves_to(node, candidate).new_seconds:
                        node.request.prefetch(candidate)
                        self._moves.clear()
                rounds += node.estimate.machine_seconds / node.estimate.best_seconds
            if rounds >= ROUNDS or laid_out.total() >= MOST_LAID_OUT:
                break
            if not timeline.is_any_open() and node.request.arrays is None:
                return
        yield from self._fill_idle()

    def _choice_for(self, candidate: Candidate, node: Node, finish: float) -> Choice:
        """`node` would end soonest there, but another task may be the better one to start."""
        estimate = node.estimate
        if self._timeline.has_models and estimate.blind:
            others = [each for each in self._nodes() if self._may_run(each, candidate, node.request.priority)]
            if estimate.is_distant and self._timeline.is_probing():
                least = min(others, key=lambda each: each.estimate.seconds[candidate])
                return Choice(least, candidate, UNTIMED)
            if not estimate.is_known and self._timeline.is_probing():
                return Choice(others[:WINDOW][-1], candidate, UNTIMED)
        is_root = node.tail_seconds and not node.request.waited_for and node.request.arrays is not None
        if is_root and (other := self._chain_held(candidate, node)):
            return Choice(other, candidate, HELD)
        turn_seconds = (self._due_seconds(node) - finish) / SPARE_TURNS
        if turn_seconds < estimate.best_seconds:
            turn_seconds = 0.0
        # The time that its arguments take to get there is free for a task whose own are there already.
        turn_seconds = max(turn_seconds, self._moves_to(node, candidate).seconds)
        if turn_seconds and node.times_passed < _MOST_PASSES:
            to_beat = WORTHWHILE * self._unsuitability(node, candidate)
            if other := self._best_suited(candidate, to_beat, turn_seconds, node.request.priority):
                node.times_passed += 1
                return Choice(other, candidate, SUITED)
        return Choice(node, candidate, SOONEST)

    def _chain_held(self, candidate: Candidate, root: Node) -> Node | None:
        """A chain that is too costly to move, and that should go on before `root` ties another to this place."""
        path_seconds = root.tail_seconds + root.estimate.best_seconds
        if path_seconds > self._pending.work_seconds(self._graph, 0.0):
            return None
        for node in itertools.islice(self._nodes(), WINDOW):
            if node.request.arrays is None or not node.request.waited_for:
                continue
            if (
                self._may_run(node, candidate, root.request.priority)
                and not self._moves_to(node, candidate).seconds
            ):
                seconds = node.estimate.seconds
                elsewhere = [self._moves_to(node, each).seconds for each in seconds if each is not candidate]
                return node if min(elsewhere, default=0.0) >= node.estimate.best_seconds else None
        return None

    def _fill_idle(self) -> Iterator[Choice]:
        """A resource that is soonest for nothing can still take on what nobody needs for a while."""
        spent = set()
        for candidate in list(self._timeline.idle):
            kind = candidate.identity, candidate.memory, self._speed_class(candidate)
            while candidate in self._timeline.idle and kind not in spent:
                node = self._best_suited(candidate)
                if node is None:
                    spent.add(kind)
                    break
                yield Choice(node, candidate, SUITED)
                self._moves.clear()
                if node.request.is_ready:  # The resource was not on offer.
                    break

    def _speed_class(self, candidate: Candidate) -> int:
        """Tells twins apart if they have turned out to differ."""
        seconds = self._window[0].estimate.seconds.get(candidate) if self._window else None
        return round(math.log2(seconds)) if seconds else candidate.index

    def _best_suited(
        self,
        candidate: Candidate,
        to_beat: float = math.inf,
        longest_seconds: float = math.inf,
        priority: float = -math.inf,
    ) -> Node | None:
        """The task that is least unsuitable there, of those that would end before they are needed."""
        if to_beat <= self._best_ratios.get(candidate, 0.0):
            return None
        ratios = []
        fitting: list[tuple[float, int, Node, float]] = []
        for position, node in enumerate(self._nodes()):
            if node.request.priority < priority or (position >= WINDOW and (fitting or to_beat < math.inf)):
                break
            estimate = node.estimate
            run = estimate.seconds.get(candidate, math.inf)
            ratios.append(run / estimate.machine_seconds)
            if ratios[-1] >= to_beat or run > longest_seconds:
                continue
            due = self._due_seconds(node)
            spare = due - run * estimate.doubt_on(candidate) * self._rare_doubt(node)
            if spare < 0 or not self._is_allowed(node, candidate):
                continue
            is_risky = candidate in estimate.untried and due < SAFE_TURNS * run
            if not (is_risky and self._timeline.is_running(node.request.family, candidate.identity)):
                fitting.append((ratios[-1], position, node, spare))
                priority = node.request.priority
        self._best_ratios[candidate] = min(ratios, default=0.0)
        best = None
        for least, _, node, spare in sorted(fitting)[:_MOST_PRICED]:
            if least >= to_beat:
                break
            unsuitability = self._unsuitability(node, candidate)
            # Its result may have as far to go as its arguments.
            if unsuitability < to_beat and 2 * self._moves_to(node, candidate).seconds <= spare:
                best, to_beat = node, unsuitability
        return best

    def _unsuitability(self, node: Node, candidate: Candidate) -> float:
        """Its cost there, over its cost to the whole machine."""
        seconds = node.estimate.seconds[candidate] + sum(self._moves_to(node, candidate))
        return seconds / node.estimate.machine_seconds

    def _due_seconds(self, node: Node) -> float:
        """How long until it is needed, going by the other work or by the longest path."""
        due = self._pending.due_seconds(node, self._graph)
        if node.rank is None or self._pending.is_urgent(node.rank):
            return due
        return max(due, self._path_seconds - node.rank.tail_seconds)

    def _doubt(self, node: Node) -> float:
        return node.estimate.doubt * self._rare_doubt(node)

    def _rare_doubt(self, node: Node) -> float:
        is_rare = node.rank is None or node.rank.peers <= self._timeline.workers
        return RARE_DOUBT if is_rare and not node.estimate.is_known else 1.0

    def _may_run(self, node: Node, candidate: Candidate, priority: float) -> bool:
        is_eligible = node.request.priority >= priority and candidate in node.estimate.seconds
        return is_eligible and self._is_allowed(node, candidate)

    def _is_allowed(self, node: Node, candidate: Candidate) -> bool:
        """Of a model that nothing is known about, one resource tries first, unless there is work to spare."""
        if self._ruled_out and (node, candidate) in self._ruled_out:
            return False
        if candidate not in node.estimate.blind or not self._timeline.has_models:
            return True
        is_wide = self._pending.due_seconds(node, self._graph) > WIDE_TURNS * node.estimate.best_seconds
        return is_wide or not self._timeline.is_probing(candidate.identity)

    def _moves_to(self, node: Node, candidate: Candidate) -> _Moves:
        if node.request.arrays is None:
            return _NO_MOVES
        moves = self._moves.get((node, candidate.memory))
        if moves is None:
            seconds = new_seconds = 0.0
            for source, target, nbytes, is_queued in node.request.moves(candidate):
                hop = (
                    self._links.seconds(source, target, nbytes)
                    or UNTIMED_MOVE_SHARE * node.estimate.best_seconds
                )
                seconds += hop
                new_seconds += 0.0 if is_queued else hop
            moves = self._moves[node, candidate.memory] = _Moves(seconds, new_seconds)
        return moves

    def _unserved(self, idle: Collection[Candidate]) -> list[Candidate]:
        firsts = [node.request for node in self._window[:1] if node.request.is_ready]
        return [each for each in idle if not firsts or each not in firsts[0].eligible]

    def _nodes(self) -> Iterator[Node]:
        """The tasks that are still ready, in order. The queue is read only as far as any search goes."""
        window = self._window
        for position in itertools.count():
            if position == len(window) and next(self._unseen, None) is None:
                return
            if window[position].request.is_ready:
                yield window[position]

    def _look_through(self, ready: Iterator[Request]) -> Iterator[Node]:
        workers, open_chains = self._timeline.workers, 0
        for request in itertools.islice(ready, DEEPEST_SEARCH + 2 * workers):
            if request.waited_for:
                open_chains += 1
            elif open_chains >= OPEN_CHAINS_PER_WORKER * workers and request.dependents:
                continue
            node = self._pending.node(request)
            self._path_seconds = max(self._path_seconds, node.tail_seconds + node.estimate.best_seconds)
            self._window.append(node)
            yield node


_NO_MOVES = _Moves(0.0, 0.0)
