"""Which ready tasks to put off, so that few intermediate results are alive at once."""

from collections import deque
from collections.abc import Collection, Hashable, Iterator
from itertools import chain, groupby, islice
from operator import attrgetter

from dselect.core.graph import Graph
from dselect.core.selection import Candidate, Request
from dselect.policies.planning.pending import Pending
from dselect.policies.planning.timeline import Timeline

# How far down the ready queue a plan may look, besides the tasks that it places.
DEEPEST_SEARCH = 256
# No new chain is opened while this many per worker wait to go on.
OPEN_CHAINS_PER_WORKER = 8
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
    if not on:
        return ready
    here = set(on)
    elsewhere = islice(graph.ready([each for each in timeline.waits if each not in here]), depth)
    piled_up = _piled_up(elsewhere, here, most_open)
    firsts = pending.firsts_of_each_task(timeline.workers)
    others = (each for each in firsts if each.is_ready and not here.isdisjoint(each.eligible))
    return _not_leading_to(piled_up, ready, others) if piled_up else ready


def _with_few_open(ready: Iterator[Request], most_open: int) -> Iterator[Request]:
    inputs: set[int] = set()
    open_chains = 0
    for request in ready:
        open_chains += _holds_more(request, inputs)
        yield request
        if open_chains >= most_open:
            break
    for inputs_of_all, siblings in groupby(ready, attrgetter("waited_for")):
        firsts = list(islice(siblings, WIDEST_FORK + 1))
        goes_on = inputs_of_all and len(firsts) <= WIDEST_FORK
        yield from (each for each in chain(firsts, siblings) if goes_on or not each.dependents)


def _not_leading_to(
    steps: set[Hashable], ready: Iterator[Request], others: Iterator[Request]
) -> Iterator[Request]:
    """Thousands may follow the first that leads there, so work of other kinds then comes from `others`."""
    given = set()
    for request in ready:
        if _leads_to(request, steps):
            yield from (each for each in others if each not in given and not _leads_to(each, steps))
            return
        given.add(request)
        yield request


def _holds_more(request: Request, inputs: set[int]) -> bool:
    """Whether it keeps a result alive besides `inputs`, which it joins. Tasks behind one gate do not."""
    known = len(inputs)
    inputs.update(request.waited_for)
    return len(inputs) > known


def _piled_up(ready: Iterator[Request], here: set[Candidate], most_open: int) -> set[Hashable]:
    """The steps at which chains wait for other resources, once there are enough of them."""
    inputs: set[int] = set()
    waiting = (each for each in ready if here.isdisjoint(each.eligible) and _holds_more(each, inputs))
    firsts = list(islice(waiting, most_open))
    return set(map(_step, firsts)) if len(firsts) == most_open else set()


def _leads_to(request: Request, steps: set[Hashable]) -> bool:
    followers = deque([request])
    for _ in range(NEAREST_FOLLOWERS):
        nearest = followers.popleft().dependents[:NEAREST_FOLLOWERS] if followers else ()
        if not steps.isdisjoint(map(_step, nearest)):
            return True
        followers += nearest
    return False


def _step(request: Request) -> Hashable:
    return request.family, request.eligible, request.priority
