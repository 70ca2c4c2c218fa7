"""The enqueued tasks that have no place yet, with their ranks kept up to date at a flat cost per task."""

import heapq
import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from dselect.core.graph import Graph
from dselect.core.selection import Candidate, Request
from dselect.policies.planning.estimates import Estimate, Estimator
from dselect.policies.planning.piles import Piles, Places
from dselect.policies.planning.prices import HEAVIEST_KINDS, log_prices
from dselect.policies.planning.ranking import Rank, rank
from dselect.policies.planning.schedule import workers
from dselect.timing.model import Model

# Ranking visits every pending task. Each task pays for this many visits when it comes and when it goes,
_VISITS_PER_TASK = 2
# and a new graph or a surprise pays for this many.
_FREE_VISITS = 96
# A task that takes long pays for more, at about 1% of its time.
_VISITS_PER_SECOND, _MOST_VISITS_PER_TASK = 1000, 32
# Pricing takes about as long as this many.
_PRICING_VISITS = 32
# So does each estimate that a graph of very many different calls needs made anew.
_ESTIMATE_VISITS, _FREE_ESTIMATES = 32, 200
# A search for work of another kind looks at this many kinds.
_MOST_KINDS = 16

_Kind = tuple[Hashable, Places, frozenset[Places]]


@dataclass(slots=True, eq=False)
class Node:
    """A ready task, once a plan has looked at it."""

    request: Request
    rank: Rank | None
    estimate: Estimate
    prices: Mapping[Candidate, float]
    least_cost: float = 0.0  # At those prices.
    times_passed: int = 0  # By a resource that took a later task, which suited it better.

    @property
    def tail_seconds(self) -> float:
        return self.rank.tail_seconds if self.rank else 0.0

    @property
    def path_seconds(self) -> float:
        return self.tail_seconds + self.estimate.best_seconds

    def excess(self, candidate: Candidate, seconds: float) -> float:
        """The cost of that much time there, over the task's cost where it is cheapest."""
        if not self.least_cost:
            self.least_cost = min([self.prices[c] * run for c, run in self.estimate.seconds.items()])
        return self.prices[candidate] * seconds / self.least_cost


class Pending:
    """Work is counted in seconds of the whole machine."""

    def __init__(self, model: Model, estimator: Estimator, candidates: Sequence[Candidate]) -> None:
        self._model, self._estimator = model, estimator
        self._candidates = tuple(candidates)
        self.piles = Piles()
        self._ranks: dict[Request, Rank] = {}
        self._by_kind: dict[_Kind, OrderedDict[Request, None]] | None = None  # Made on first need.
        self._kinds: dict[Request, _Kind] = {}
        self._nodes: dict[Request, Node] = {}
        self._prices = dict.fromkeys(candidates, 1.0)
        self._credit = self._ranked_count = 0
        self._ranked_surprises = -1
        self._ranked_seconds = self._placed_seconds = 0.0
        self._lowest_priority: float = 0

    def add(self, request: Request, graph: Graph) -> None:
        if len(graph) == 1:
            self._credit, self._ranked_count = _FREE_VISITS, 0
            self._ranked_seconds = self._placed_seconds = 0.0
            self._lowest_priority = request.priority
        self._credit += _VISITS_PER_TASK
        self._lowest_priority = min(self._lowest_priority, request.priority)
        if self._ranks and (inputs := request.inputs):  # Until it is ranked, it follows on from them.
            graph.set_rank(request, min([each.rank for each in inputs]))

    def remove(self, request: Request) -> Rank | None:
        self.piles.discard(request)
        node = self._nodes.pop(request, None)
        visits = int(_VISITS_PER_SECOND * node.estimate.machine_seconds) if node else 0
        self._credit += min(_VISITS_PER_TASK + visits, _MOST_VISITS_PER_TASK)
        if rank := self._ranks.pop(request, None):
            self._placed_seconds += rank.work_seconds
            if self._by_kind is not None:
                calls = self._by_kind[kind := self._kinds.pop(request)]
                del calls[request]
                if not calls:
                    del self._by_kind[kind]
        return rank

    def firsts_of_each_kind(self, count: int, on: set[Candidate]) -> list[Request]:
        """Ready calls for these resources, in order. A kind is a task, and where it and its chain run."""
        if self._by_kind is None:
            self._by_kind, self._kinds = {}, {}
            for request in reversed(self._ranks):
                followers = [self._kinds[each] for each in request.dependents if each in self._kinds]
                places = frozenset().union(*[{eligible, *later} for _, eligible, later in followers])
                self._kinds[request] = request.family, request.eligible, places
            for request in self._ranks:
                self._by_kind.setdefault(self._kinds[request], OrderedDict())[request] = None
        kinds = (calls for (_, eligible, _), calls in self._by_kind.items() if not on.isdisjoint(eligible))
        firsts = [each for calls in islice(kinds, _MOST_KINDS) for each in islice(calls, count)]
        ready = [each for each in firsts if each.is_ready and not on.isdisjoint(each.eligible)]
        return sorted(ready, key=lambda each: (-each.priority, not each.waited_for, -each.rank))

    def node(self, request: Request) -> Node:
        node = self._nodes.get(request)
        if node is None:
            node = Node(request, self._ranks.get(request), self._estimate(request), self._prices)
            self._nodes[request] = node
        elif not self._estimator.is_current(node.estimate):
            node.estimate, node.least_cost = self._estimate(request), 0.0
        return node

    def work_seconds(self, graph: Graph, usual_seconds: float = 0.0) -> float:
        """How long all of it will take, at `usual_seconds` a task if none has been ranked."""
        if self._ranked_count:
            usual_seconds = self._ranked_seconds / self._ranked_count
        return self._ranked_seconds - self._placed_seconds + (len(graph) - len(self._ranks)) * usual_seconds

    def due_seconds(self, node: Node, graph: Graph) -> float:
        """How long the machine has other things to do, before anything needs this task's result."""
        if node.rank is not None and node.rank.due_seconds is not None:
            return node.rank.due_seconds - self._placed_seconds
        if self.is_urgent(node.rank or node.request) or (node.rank is None and node.request.dependents):
            return 0.0
        return self.work_seconds(graph)

    def is_urgent(self, task: Rank | Request) -> bool:
        return task.priority > self._lowest_priority

    def refresh(self, graph: Graph, *, is_growing: bool) -> None:
        """Rank again if that is due and paid for. While tasks arrive, more are likely on their way."""
        count = len(graph)
        is_surprised = self._ranked_surprises != self._estimator.surprises
        if not count or (count == len(self._ranks) and not is_surprised):
            return
        if is_growing:
            if count < 2 * self._ranked_count:
                return
        elif (credit := self._credit - count - _PRICING_VISITS) + is_surprised * _FREE_VISITS < 0:
            return
        else:
            self._credit = max(credit, 0)
        made = self._estimator.made
        estimates = {request: self._estimate(request) for request in graph.unplaced()}
        self._credit -= _ESTIMATE_VISITS * max(self._estimator.made - made - _FREE_ESTIMATES, 0)
        self._ranks = ranks = rank(estimates, sum(map(workers, self._candidates)))
        self._by_kind, self._kinds = None, {}
        if count > 1 and len(self._candidates) > 1:
            self._reprice(Counter(estimates.values()))
        for position, request in enumerate(ranks):
            graph.set_rank(request, count - position)
        for request, node in self._nodes.items():
            node.rank, node.least_cost = ranks.get(request), 0.0
        self._ranked_count, self._ranked_surprises = count, self._estimator.surprises
        self._ranked_seconds, self._placed_seconds = sum([each.work_seconds for each in ranks.values()]), 0.0
        self._lowest_priority = min([each.priority for each in ranks.values()])

    def _reprice(self, counts: Counter[Estimate]) -> None:
        heaviest = heapq.nlargest(
            HEAVIEST_KINDS, counts, key=lambda each: counts[each] * each.machine_seconds
        )
        candidates = self._candidates
        times = [[counts[each] * each.seconds.get(c, math.inf) for c in candidates] for each in heaviest]
        prices = log_prices(times, list(map(workers, candidates)))
        self._prices.update(zip(candidates, map(math.exp, prices), strict=True))

    def _estimate(self, request: Request) -> Estimate:
        eligible = request.eligible if request.is_ready else self._candidates
        return self._estimator.estimate(self._model.look_up(request), request, eligible)
