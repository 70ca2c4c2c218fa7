"""How the cost of a learning policy's decision grows with resources and keys, on simulated devices.

The figure is a task's whole way through the policy and the simulator, with nothing to run.
"""

import random
import statistics
import time
from contextlib import contextmanager

from harness import Figure, describe_machine, print_figures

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
    print_figures(figures)


if __name__ == "__main__":
    main()
