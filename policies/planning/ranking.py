"""The order in which enqueued tasks should start, and how long each can be put off.

A graph that is long beside its work goes by the longest remaining path. One that is wide gains nothing by
that and would open all its chains at once, so it goes depth first, until the end of its work comes near.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import filterfalse

from dselect.core.selection import Request
from dselect.policies.planning.estimates import Estimate

# A path starts to count once the work that is left takes less than this many times as long. So this is
# about how many chains per worker are open at the end.
PATH_WEIGHT = 8.0

_Edges = dict[Request, list[Request]]


@dataclass(slots=True, eq=False)
class Rank:
    """One task's place in the graph. Work is in seconds of the whole machine."""

    priority: float  # Its own, or that of a more urgent task that waits for it.
    work_seconds: float = 0.0
    tail_seconds: float = 0.0  # The longest path that follows it, on the best resources.
    due_seconds: float | None = None  # The work that starts before anything needs it; None for all there is.
    peers: int = 1  # The calls of the same task in the graph.


def rank(estimates: Mapping[Request, Estimate], workers: int) -> dict[Request, Rank]:
    """Ranks in the order to start in. The tasks are given in the order of their submission."""
    requests = list(estimates)
    ranks = {request: Rank(request.priority) for request in requests}
    best_paths: dict[Request, float] = {}
    mean_paths: dict[Request, float] = {}  # By harmonic means, which count what slow resources would take.
    dependents = {request: [each for each in request.dependents if each in ranks] for request in requests}
    peers = Counter([request.family for request in requests])
    for request in reversed(requests):
        own, estimate, mean_tail = ranks[request], estimates[request], 0.0
        for dependent in dependents[request]:
            own.priority = max(own.priority, ranks[dependent].priority)
            own.tail_seconds = max(own.tail_seconds, best_paths[dependent])
            mean_tail = max(mean_tail, mean_paths[dependent])
        best_paths[request] = own.tail_seconds + estimate.best_seconds
        mean_paths[request] = mean_tail + estimate.machine_seconds * workers
        own.work_seconds, own.peers = estimate.machine_seconds, peers[request.family]

    left = sum(each.work_seconds for each in ranks.values())
    urgency = {}
    for request in _depth_first(dependents):
        own = ranks[request]
        urgency[request] = own.priority, max(left, PATH_WEIGHT * mean_paths[request])
        left -= own.work_seconds
    ordered = {request: ranks[request] for request in sorted(urgency, key=urgency.__getitem__, reverse=True)}
    _set_dues(ordered, dependents)
    return ordered


def _depth_first(dependents: _Edges) -> Iterator[Request]:
    """Each task that nothing waits for, oldest first, straight after whatever it still needs."""
    inputs: _Edges = {request: [] for request in dependents}
    for request, followers in dependents.items():
        for each in followers:
            inputs[each].append(request)
    seen: set[Request] = set()
    for last in [request for request, followers in dependents.items() if not followers]:
        stack = [(last, iter(inputs[last]))]
        while stack:
            needed = next(filterfalse(seen.__contains__, stack[-1][1]), None)
            if needed is None:
                yield stack.pop()[0]
            else:
                seen.add(needed)
                stack.append((needed, iter(inputs[needed])))


def _set_dues(ordered: dict[Request, Rank], dependents: _Edges) -> None:
    starts, ends, work = {}, {}, 0.0
    for request, own in ordered.items():
        starts[request] = work
        ends[own.priority] = work = work + own.work_seconds
    lowest = min(ends, default=0)
    for request, own in ordered.items():
        dues = [starts[each] for each in dependents[request]]
        if own.priority > lowest:
            dues.append(ends[own.priority])
        own.due_seconds = min(dues, default=None)
