"""How the cost of a learning policy's decision grows with resources and keys, on simulated devices.

The figure is a task's whole way through the policy and the simulator, with nothing to run.
"""

import random
import time

from harness import Figure, describe_machine, print_figures

import dselect as ds
from dselect.testing import SimulatedDevice, Simulator

CALLS = 3000
ROUNDS = 3
PLAIN = ds.Task("plain").extend(simulated=lambda device, size: None)
SIZED = ds.Task("sized", work=lambda size: size).extend(simulated=lambda device, size: None)


def seconds_per_task(policy_class, task, resources: int, keys: int, *, in_burst: bool) -> float:
    devices = [
        SimulatedDevice(f"device{index}", lambda size, index=index: (1e-3 + size * 1e-8) * (1 + index / 8))
        for index in range(resources)
    ]
    simulator, rng = Simulator(devices, noise=0.03), random.Random(0)
    with policy_class(simulator.resources, backend=simulator) as policy, simulator:

        def run(sizes):
            start = time.perf_counter()
            for size in sizes:
                simulator.place(policy, task, size)
                if not in_burst:
                    simulator.step()
            return (time.perf_counter() - start) / len(sizes)

        sizes = rng.sample(range(2, 200_000), keys)
        run(sizes + rng.choices(sizes, k=CALLS))
        return min(run(rng.choices(sizes, k=CALLS // ROUNDS)) for _ in range(ROUNDS))


def growth(measure: str, few: float, many: float, at_most: float) -> Figure:
    return Figure(measure, many / few, at_most=at_most, note=f"{few * 1e6:.0f} us to {many * 1e6:.0f} us")


def main():
    print(describe_machine())
    figures = []
    for policy_class, in_burst in (ds.AutoTunePolicy, False), (ds.EarliestFinishPolicy, True):
        name = policy_class.__name__
        few, many = (seconds_per_task(policy_class, SIZED, n, 100, in_burst=in_burst) for n in (4, 64))
        figures.append(growth(f"{name}, 4 to 64 resources (linear is 16)", few, many, 16))
        for task in PLAIN, SIZED:
            few, many = (
                seconds_per_task(policy_class, task, 4, n, in_burst=in_burst) for n in (100, 100_000)
            )
            figures.append(growth(f"{name}, 100 to 100,000 keys, {task.name} (flat is 1)", few, many, 1.5))
    print_figures(figures)


if __name__ == "__main__":
    main()
