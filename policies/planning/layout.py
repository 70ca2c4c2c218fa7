"""One plan: lays the first ready tasks out by earliest finish, and keeps only what starts now."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from dselect.core.selection import Candidate
from dselect.policies.planning.costs import Costs
from dselect.policies.planning.pending import Node
from dselect.policies.planning.timeline import Timeline
from dselect.policies.planning.window import Window
from dselect.timing.transfers import Links

# A plan lays out about this many tasks per worker, and prefetches for each resource's first few.
ROUNDS = 4.0
MOST_LAID_OUT = 48
PREFETCHES = 3
# An idle resource looks at this many tasks for one that suits it, and further if none would end in time.
CHOICE = 64
# It passes over the next task only for a gain beyond noise, and if that one can wait this many turns.
WORTHWHILE = 0.97
SPARE_TURNS = 3.0
# If all of those cost this many times more there than elsewhere, it looks for calls of other tasks.
POOR_FIT = 1.5

_MOST_PRICED = 8
_MOST_PASSES = 4 * CHOICE

SOONEST = "it should finish the work soonest"
SUITED = "this task suits it best of those that are ready, and is not needed before it ends there"
HELD = "its arguments are there, and would take longer to move than it takes to run"
UNTIMED = "too little is known of it yet, and this task has the least to lose"


class Choice(NamedTuple):
    node: Node
    candidate: Candidate
    reason: str


class Layout:
    """Whoever takes a choice from it tries to place the task, and tells the timeline how that went."""

    def __init__(self, window: Window, timeline: Timeline, links: Links) -> None:
        self._window, self._timeline, self._costs = window, timeline, Costs(window, timeline, links)

    def choices(self) -> Iterator[Choice]:
        timeline, costs, rounds = self._timeline, self._costs, 0.0
        laid_out: Counter[Candidate | None] = Counter()
        for node in self._window:
            request, estimate = node.request, node.estimate
            while request.is_ready:
                candidate, finish = costs.soonest(node)
                if candidate is None or not timeline.has_room(candidate, request.priority):
                    laid_out[candidate] += 1
                    rounds += estimate.machine_seconds / estimate.best_seconds
                    if candidate is not None:
                        self._lay_out(node, candidate, finish, is_next=laid_out[candidate] <= PREFETCHES)
                    break
                yield self._choice_for(candidate, node, finish)
                costs.forget_moves()
            if request.arrays is None and not timeline.is_any_open():
                return
            if rounds >= ROUNDS or laid_out.total() >= MOST_LAID_OUT:
                return

    def choices_for_idle(self) -> Iterator[Choice]:
        """A resource that is soonest for nothing can still take on what nobody needs for a while."""
        first = next(iter(self._window), None)
        if first is None:
            return
        without_work = set()
        for candidate in list(self._timeline.idle):
            # Twins need only one search, unless they have turned out to differ.
            seconds = first.estimate.seconds.get(candidate)
            kind = (candidate.identity, candidate.memory, round(math.log2(seconds))) if seconds else candidate
            while candidate in self._timeline.idle and kind not in without_work:
                node = self._best_suited(candidate)
                if node is None:
                    without_work.add(kind)
                    break
                yield Choice(node, candidate, SUITED)
                self._costs.forget_moves()
                if node.request.is_ready:  # The resource was not on offer.
                    break

    def _lay_out(self, node: Node, candidate: Candidate, finish: float, *, is_next: bool) -> None:
        self._timeline.lay_out(candidate, node.estimate.seconds[candidate], finish)
        if is_next and self._costs.moves(node, candidate).new_seconds:
            node.request.prefetch(candidate)
            self._costs.forget_moves()

    def _choice_for(self, candidate: Candidate, node: Node, finish: float) -> Choice:
        """`node` would end soonest there, but another task may be the better one to start."""
        if other := self._least_to_lose(candidate, node):
            return Choice(other, candidate, UNTIMED)
        if other := self._held_chain(candidate, node):
            return Choice(other, candidate, HELD)
        turn_seconds = (self._window.due_seconds(node) - finish) / SPARE_TURNS
        # The time that its arguments take to get there is free for a task whose own are there already.
        free_seconds = max(
            turn_seconds if turn_seconds > node.estimate.best_seconds else 0.0,
            self._costs.moves(node, candidate).seconds,
        )
        if free_seconds and node.times_passed < _MOST_PASSES:
            to_beat = WORTHWHILE * self._excess(node, candidate)
            if to_beat > 1 and (other := self._best_suited(candidate, node, to_beat, free_seconds)):
                node.times_passed += 1
                return Choice(other, candidate, SUITED)
        return Choice(node, candidate, SOONEST)

    def _least_to_lose(self, candidate: Candidate, node: Node) -> Node | None:
        """Until models can be compared: the smallest call, of a known task or else of the least urgent."""
        estimate, timeline = node.estimate, self._timeline
        is_guess = estimate.blind and (estimate.is_distant or not estimate.is_known)
        if not (is_guess and timeline.has_models and timeline.is_probing()):
            return None
        if node.rank is not None and node.rank.peers == 1:
            return None  # Tasks that are each one of a kind would be passed over for good.
        others = [
            each for each in islice(self._as_urgent(node), CHOICE) if self._costs.is_allowed(each, candidate)
        ]
        if not others:
            return None
        if estimate.is_distant:
            return min(others, key=lambda each: each.estimate.seconds[candidate])
        last = others[-1].estimate
        alike = [each for each in reversed(others) if each.estimate.family is last.family]
        return min(alike, key=lambda each: each.estimate.size)

    def _held_chain(self, candidate: Candidate, node: Node) -> Node | None:
        """If `node` would open a chain there: one that is too costly to move, and so should end first."""
        opens_chain = node.tail_seconds and not node.request.waited_for and node.request.arrays is not None
        if not opens_chain or node.path_seconds > self._window.work_seconds:
            return None
        costs = self._costs
        for other in islice(self._as_urgent(node), CHOICE):
            is_held = other.request.waited_for and not costs.moves(other, candidate).seconds
            if is_held and costs.is_allowed(other, candidate):
                moves = [costs.moves(other, c).seconds for c in other.estimate.seconds if c is not candidate]
                return other if min(moves, default=0.0) >= other.estimate.best_seconds else None
        return None

    def _best_suited(
        self,
        candidate: Candidate,
        rival: Node | None = None,
        to_beat: float = math.inf,
        longest_seconds: float = math.inf,
    ) -> Node | None:
        """The task with the least excess there, of those that would end before they are needed."""
        fitting: list[tuple[float, int, Node, float]] = []
        for position, node in enumerate(self._as_urgent(rival) if rival else self._window):
            if (fitting or rival) and position >= CHOICE:
                break
            if fitting and node.request.priority < fitting[0][2].request.priority:
                break
            run = node.estimate.seconds.get(candidate, math.inf)
            excess = node.excess(candidate, run)
            if excess >= to_beat or run > longest_seconds:
                continue
            if (spare := self._spare_seconds(node, candidate)) >= 0:
                if excess * WORTHWHILE <= 1 and not self._costs.moves(node, candidate).seconds:
                    return node
                fitting.append((excess, position, node, spare))
        if fitting and not rival and min(fitting)[0] > POOR_FIT:
            first = fitting[0][2].request
            for position, node in enumerate(self._window.other_kinds(candidate), start=fitting[-1][1] + 1):
                excess = node.excess(candidate, node.estimate.seconds.get(candidate, math.inf))
                is_better = excess < POOR_FIT and node.request.priority >= first.priority
                if is_better and (spare := self._spare_seconds(node, candidate)) >= 0:
                    fitting.append((excess, position, node, spare))
        best = None
        for least, _, node, spare in sorted(fitting)[:_MOST_PRICED]:
            if least >= to_beat:
                break
            excess = self._excess(node, candidate)
            # Its result may have as far to go as its arguments.
            if excess < to_beat and 2 * self._costs.moves(node, candidate).seconds <= spare:
                best, to_beat = node, excess
        return best

    def _spare_seconds(self, node: Node, candidate: Candidate) -> float:
        """How long before it is needed it would end there, if it took longer than expected."""
        estimate, due = node.estimate, self._window.due_seconds(node)
        run = estimate.seconds[candidate]
        spare = due - run * estimate.doubt * self._costs.rare_doubt(node)
        return spare if spare >= 0 and self._costs.is_allowed(node, candidate) else -math.inf

    def _excess(self, node: Node, candidate: Candidate) -> float:
        seconds = node.estimate.seconds[candidate] + self._costs.moves(node, candidate).cost_seconds
        return node.excess(candidate, seconds)

    def _as_urgent(self, node: Node) -> Iterator[Node]:
        priority = node.request.priority
        return takewhile(lambda each: each.request.priority >= priority, self._window)
