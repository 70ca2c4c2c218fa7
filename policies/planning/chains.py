"""Which ready tasks to put off, so that few intermediate results are alive at once."""

from collections import deque
from collections.abc import Collection, Hashable, Iterator
from itertools import chain, groupby, islice
from operator import attrgetter

from dselect.core.graph import Graph
from dselect.core.selection import Candidate, Request
from dselect.policies.planning.pending import Pending
from dselect.policies.planning.piles import OPEN_CHAINS_PER_WORKER, step_of
from dselect.policies.planning.timeline import Timeline

# How far down the ready queue a plan may look, besides the tasks that it places.
DEEPEST_SEARCH = 256
# More tasks than this with the same inputs open chains of their own, as behind a gate.
WIDEST_FORK = 4
# How many of the tasks that follow one are looked at, to see where its chain leads.
NEAREST_FOLLOWERS = 8


def worth_starting(
    graph: Graph, pending: Pending, timeline: Timeline, on: Collection[Candidate] | None
) -> Iterator[Request]:
    """The first ready tasks, or those that can run `on` these resources, less those that had better wait."""
    depth, most_open = DEEPEST_SEARCH + 2 * timeline.workers, OPEN_CHAINS_PER_WORKER * timeline.workers
    ready = _with_few_open(islice(graph.ready(on), depth), most_open)
    if on and (full_steps := pending.piles.full_steps(here := set(on), timeline.is_working)):
        return _not_leading_to(full_steps, ready, pending.firsts_of_each_kind(timeline.workers, here))
    return ready


def worth_starting_early(pending: Pending, timeline: Timeline, candidate: Candidate) -> Iterator[Request]:
    """The first calls of each kind, but none that would add to another step at which chains are waiting."""
    firsts = pending.firsts_of_each_kind(OPEN_CHAINS_PER_WORKER, set(timeline.waits))
    waiting = {step_of(each) for each in firsts if each.waited_for}
    for each in firsts:
        other_steps = waiting - {step_of(each)} if each.waited_for else waiting
        if candidate in each.eligible and not _leads_to(each, other_steps):
            yield each


def _with_few_open(ready: Iterator[Request], most_open: int) -> Iterator[Request]:
    inputs: set[int] = set()
    open_chains = 0
    for request in ready:
        open_chains += not inputs.issuperset(request.waited_for)  # Tasks behind one gate count once.
        inputs.update(request.waited_for)
        yield request
        if open_chains >= most_open:
            break
    for inputs_of_all, siblings in groupby(ready, attrgetter("waited_for")):
        firsts = list(islice(siblings, WIDEST_FORK + 1))
        goes_on = inputs_of_all and len(firsts) <= WIDEST_FORK
        yield from (each for each in chain(firsts, siblings) if goes_on or not each.dependents)


def _not_leading_to(
    steps: set[Hashable], ready: Iterator[Request], others: list[Request]
) -> Iterator[Request]:
    """Thousands may follow the first that leads there, so work of other kinds then comes from `others`."""
    given = set()
    for request in ready:
        if _leads_to(request, steps):
            yield from (each for each in others if each not in given and not _leads_to(each, steps))
            return
        given.add(request)
        yield request


def _leads_to(request: Request, steps: set[Hashable]) -> bool:
    followers = deque([request])
    for _ in range(NEAREST_FOLLOWERS):
        nearest = followers.popleft().dependents[:NEAREST_FOLLOWERS] if followers else ()
        if not steps.isdisjoint(map(step_of, nearest)):
            return True
        followers += nearest
    return False
