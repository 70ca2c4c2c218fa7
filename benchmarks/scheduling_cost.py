"""How the cost of a learning policy's decision grows with resources, keys and waiting tasks.

The figure is a task's whole way through the policy and the simulator, with nothing to run. A chain runs on
real threads, beside Dask's threaded scheduler.
"""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import dask.threaded
from harness import Figure, describe_machine, interleaved, print_figures

import dselect as ds
from dselect.testing import SimulatedDevice, Simulator

WARM_UP_CALLS = 3000
TURN_CALLS = 300
TURNS = 11
PLAIN = ds.Task("no work").extend(simulated=lambda device, size: None)
SIZED = ds.Task("work", work=lambda size: size).extend(simulated=lambda device, size: None)


@contextmanager
def warmed_up(policy_class, task, resources: int, keys: int):
    """Gives a function that runs one turn and returns the processor time per task."""
    devices = [
        SimulatedDevice(f"device{index}", lambda size, index=index: (1e-3 + size * 1e-8) * (1 + index / 8))
        for index in range(resources)
    ]
    simulator, rng = Simulator(devices, noise=0.03), random.Random(0)
    with policy_class(simulator.resources, backend=simulator) as policy, simulator:

        def run(sizes):
            start = time.thread_time()
            for size in sizes:
                simulator.place(policy, task, size)
                if policy_class is ds.AutoTunePolicy:  # One task at a time; earliest finish gets a burst.
                    simulator.step()
            return (time.thread_time() - start) / len(sizes)

        sizes = rng.sample(range(2, 200_000), keys)
        run(sizes + rng.choices(sizes, k=WARM_UP_CALLS))
        yield lambda: run(rng.choices(sizes, k=TURN_CALLS))


def growth(measure: str, few, many, at_most: float) -> Figure:
    with few as run_few, many as run_many:
        turns = [(run_few(), run_many()) for _ in range(TURNS)]
    before, after = (statistics.median(each) * 1e6 for each in zip(*turns, strict=True))
    return Figure(measure, after / before, at_most=at_most, note=f"{before:.0f} us to {after:.0f} us")


def growth_of(measure: str, seconds_per_task, few: int, many: int, at_most: float) -> Figure:
    before, after = (seconds_per_task(count) * 1e6 for count in (few, many))
    return Figure(measure, after / before, at_most=at_most, note=f"{before:.0f} us to {after:.0f} us")


def with_waiting(count: int) -> float:
    """Enqueues that many, in chains of two, and runs them all."""
    simulator = Simulator([SimulatedDevice(f"device{index}", 1 + index) for index in range(4)], noise=0.03)
    task = ds.Task("step").extend(simulated=lambda device, *inputs: None)
    start = time.thread_time()
    with ds.EarliestFinishPolicy(simulator.resources, backend=simulator) as policy, simulator:
        for _ in range(count // 2):
            policy.enqueue(task, policy.enqueue(task))
    return (time.thread_time() - start) / count


def with_resources(count: int, is_enqueued: bool) -> float:
    simulator = Simulator([SimulatedDevice(f"device{index}", 1e-3) for index in range(count)])
    with ds.EarliestFinishPolicy(simulator.resources, backend=simulator, capacity=1) as policy, simulator:
        simulator.place(policy, PLAIN, 0)
        start = time.thread_time()
        for _ in range(20):
            policy.enqueue(PLAIN, 0) if is_enqueued else simulator.place(policy, PLAIN, 0)
        simulator.drain()
        return (time.thread_time() - start) / 20


def increment(number):
    return number + 1


def chain() -> Figure:
    task, length = ds.Task("increment", cpu=increment), 2000
    graph = {("x", 0): 0} | {("x", index + 1): (increment, ("x", index)) for index in range(length)}

    def ours():
        value = 0
        for _ in range(length):
            value = policy.enqueue(task, value)
        return value.result()

    with ThreadPoolExecutor(2) as pool, ds.EarliestFinishPolicy([pool]) as policy:
        contestants = {"ours": ours, "Dask": lambda: dask.threaded.get(graph, ("x", length), pool=pool)}
        seconds = interleaved(contestants, rounds=5, pause_seconds=0)
    note = " against ".join(f"{each / length * 1e6:.0f} us" for each in seconds.values())
    measure = "EarliestFinishPolicy, a task on a chain, over Dask's threaded scheduler"
    return Figure(measure, seconds["ours"] / seconds["Dask"], at_most=1.5, note=note)


def main():
    print(describe_machine())
    figures = []
    for policy_class in ds.AutoTunePolicy, ds.EarliestFinishPolicy:
        name = policy_class.__name__
        pair = (warmed_up(policy_class, SIZED, resources, 100) for resources in (4, 64))
        figures.append(growth(f"{name}, 4 to 64 resources (linear is 16)", *pair, 16))
        for task in PLAIN, SIZED:
            pair = (warmed_up(policy_class, task, 4, keys) for keys in (100, 100_000))
            figures.append(growth(f"{name}, 100 to 100,000 keys, {task.name} (flat is 1)", *pair, 1.5))
    for is_enqueued, way in (False, "submit"), (True, "enqueue"):
        measure = f"EarliestFinishPolicy, 256 to 4,096 resources, by {way} (linear is 16)"
        figures.append(growth_of(measure, partial(with_resources, is_enqueued=is_enqueued), 256, 4096, 20))
    measure = "EarliestFinishPolicy, 10,000 to 100,000 waiting (flat is 1)"
    print_figures([*figures, growth_of(measure, with_waiting, 10_000, 100_000, 1.5), chain()])


if __name__ == "__main__":
    main()
