"""Re-implementations of StarPU's dmda and dmdas and of HEFT, which are told the true times and link speeds.

All three start a task's moves as soon as it has a place. A step's number is the first argument of its call.
"""

import bisect
import statistics
from collections import defaultdict

from graph_cases import HOST, Device, Graph, Step

import dselect as ds


class Baseline(ds.PolicyBase):
    def __init__(self, resources, *, graph: Graph, **options) -> None:
        self.graph = graph
        super().__init__(resources, **options)

    def priority(self, step: Step) -> float:
        """The order in which a device takes the tasks that it has been given."""
        return 0


class Dmda(Baseline):
    """Each task, as it becomes ready, goes where backlog, transfer and run time add up to least."""

    reports = ds.Report.COMPLETION

    def initialize_impl(self) -> None:
        devices = zip(self.candidates, self.graph.devices, strict=True)
        self.links = {c.memory: self.graph.links[each.memory] for c, each in devices if c.memory}
        self.queues = defaultdict(dict)  # The expected seconds of each task, in the order of placement.
        self.started_at = defaultdict(float)

    def try_select_impl(self, request):
        step = self.graph.steps[request.args[0]]
        seconds = {c: step.seconds[c.identity] for c in request.candidates}
        ends = {c: max(self.backlog(c, request), self.transfer(c, request)) + seconds[c] for c in seconds}
        chosen = min(ends, key=lambda c: ends[c] + self.transfer(c, request))
        if not self.queues[chosen]:
            self.started_at[chosen] = self.now() + self.transfer(chosen, request)
        self.queues[chosen][request] = seconds[chosen]
        request.prefetch(chosen)
        return chosen

    def report_impl(self, report) -> None:
        del self.queues[report.candidate][report.request]
        self.started_at[report.candidate] = self.now()

    def backlog(self, candidate, request) -> float:
        queue = self.queues[candidate].values()
        return max(self.started_at[candidate] + sum(queue) - self.now(), 0) if queue else 0.0

    def transfer(self, candidate, request) -> float:
        moves = [move for move in request.moves(candidate) if not move.is_queued]
        return sum(self.links[move.source or move.target].seconds(move.nbytes) for move in moves)


class Dmdas(Dmda):
    """dmda, with queues sorted by hand-made priorities."""

    def priority(self, step: Step) -> float:
        return step.priority


class Heft(Baseline):
    """Offline: tasks by mean remaining path, each into the gap on any device where it ends earliest."""

    def initialize_impl(self) -> None:
        self.places: dict[int, tuple[int, float, float]] = {}  # Each step's device, start and end.
        busy = [[] for _ in self.graph.devices]
        for step in sorted(self.graph.steps, key=self.by_remaining_path()):
            options = []
            for index, device in enumerate(self.graph.devices):
                seconds = step.seconds[device.kind]
                start = first_gap(busy[index], self.arrival(step, device), seconds)
                options.append((start + seconds, start, index))
            end, start, index = min(options)
            bisect.insort(busy[index], (start, end))
            self.places[step.id] = index, start, end

    def try_select_impl(self, request):
        chosen = self.candidates[self.places[request.args[0]][0]]
        request.prefetch(chosen)
        return chosen

    def priority(self, step: Step) -> float:
        return -self.places[step.id][1]

    def by_remaining_path(self):
        tails, paths = defaultdict(float), {}
        for step in reversed(self.graph.steps):
            mean = statistics.fmean(step.seconds[device.kind] for device in self.graph.devices)
            paths[step.id] = mean + tails[step.id]
            for parent in step.parents:
                nbytes = self.graph.steps[parent].output_bytes
                moving = statistics.fmean(link.seconds(nbytes) for link in self.graph.links.values())
                tails[parent] = max(tails[parent], moving + paths[step.id])
        return lambda step: -paths[step.id]

    def arrival(self, step: Step, device: Device) -> float:
        times = [0.0]
        for each in step.inputs:
            if isinstance(each, str):
                memory, end, nbytes = HOST, 0.0, self.graph.data_bytes[each]
            else:
                index, _, end = self.places[each]
                memory, nbytes = self.graph.devices[index].memory, self.graph.steps[each].output_bytes
            crossed = {memory, device.memory} - {HOST} if memory != device.memory else ()
            times.append(end + sum(self.graph.links[link].seconds(nbytes) for link in crossed))
        return max(times)


def first_gap(busy: list[tuple[float, float]], start: float, seconds: float) -> float:
    for begins, ends in busy[max(bisect.bisect(busy, (start,)) - 1, 0) :]:
        if start + seconds <= begins:
            break
        start = max(start, ends)
    return start
