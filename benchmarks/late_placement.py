"""What earliest finish gains by placing late: moves, priorities, open chains and locality.

All of it is a simulation, except where a row says that its devices are threads that sleep.
"""

import itertools
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import Figure, print_figures

import dselect as ds
from dselect.testing import SimulatedDevice, SimulatedMemory, Simulator

NOISE = 0.03
STEP = ds.Task("step").extend(simulated=lambda device, *inputs: None)


def burst_from_a_callback(is_warm: bool) -> Figure:
    simulator = Simulator([SimulatedDevice("quick", 1.0), SimulatedDevice("slow", 20.0)], noise=NOISE)
    with ds.EarliestFinishPolicy(simulator.resources, backend=simulator) as policy, simulator:
        for _ in range(300 if is_warm else 0):
            simulator.place(policy, STEP)
        simulator.drain()
        start = simulator.now()
        simulator.place(policy, STEP).add_done_callback(lambda _: [policy.submit(STEP) for _ in range(500)])
    ratio = (simulator.now() - start) / (501 / (1 + 1 / 20))
    return Figure(
        f"A burst from a callback, {'warm' if is_warm else 'cold'}, over the bound", ratio, at_most=1.07
    )


def late_slowdown(is_enqueued: bool) -> Figure:
    def makespan(policy_class, slows_at, **options):
        slowing = SimulatedDevice("d", lambda: 50.0 if simulator.now() > slows_at else 1.0)
        simulator = Simulator([*(SimulatedDevice(name, 1.0) for name in "abc"), slowing], noise=NOISE)
        with policy_class(simulator.resources, backend=simulator, **options) as policy, simulator:
            for _ in range(2000):
                policy.enqueue(STEP) if is_enqueued and not options else simulator.place(policy, STEP)
        return simulator.now()

    ratios = [
        makespan(ds.EarliestFinishPolicy, slows_at) / makespan(ds.DynamicLoadPolicy, slows_at, capacity=2)
        for slows_at in (400, 450, 490)
    ]
    measure = f"One of four turns 50x slower, by {'enqueue' if is_enqueued else 'submit'}, over dynamic load"
    return Figure(measure, max(ratios), at_most=1.15, note="the worst of three moments")


def urgent_task() -> Figure:
    batch, urgent = (
        ds.Task("batch", cpu=time.sleep),
        ds.Task("urgent", cpu=time.perf_counter).options(priority=1),
    )
    task_seconds, waits, stop = 0.02, [], threading.Event()

    def keep_submitting():
        while not stop.is_set():
            policy.submit(batch, task_seconds)

    with (
        ThreadPoolExecutor(1) as a,
        ThreadPoolExecutor(1) as b,
        ds.EarliestFinishPolicy([a, b]) as policy,
        ThreadPoolExecutor(16) as callers,
    ):
        for _ in range(16):
            callers.submit(keep_submitting)
        for _ in range(10):
            time.sleep(0.1)
            asked_at = time.perf_counter()
            waits.append((policy.submit_and_wait(urgent) - asked_at) / task_seconds)
        stop.set()
    note = f"threads that sleep; the worst of 10, median {statistics.median(waits):.2f}"
    return Figure("An urgent task behind 16 callers", max(waits), at_most=2, unit=" tasks", note=note)


def intermediates(seconds: list[float]) -> Figure:
    alive = most = 0

    def step(device, level, *inputs):
        nonlocal alive, most
        alive += (level < 2) - len(inputs)
        most = max(most, alive + len(inputs))

    tasks = [ds.Task(f"step {level}").extend(simulated=step) for level in range(3)]
    simulator = Simulator([SimulatedDevice(f"d{i}", each) for i, each in enumerate(seconds)], noise=NOISE)
    with ds.EarliestFinishPolicy(simulator.resources, backend=simulator) as policy, simulator:
        results = [policy.enqueue(tasks[0], 0) for _ in range(2000)]
        for level in (1, 2):
            results = [policy.enqueue(tasks[level], level, each) for each in results]
    measure = f"Intermediates alive in 2,000 chains, on devices of {seconds} s"
    return Figure(measure, most / len(seconds), at_most=16, unit=" a worker")


# Many short chains on two unequal devices, where a move costs more than a step.
CHAINS, CHAIN_STEPS = 40, 6
STEP_UNITS = {"fast": 1, "slow": 2}
MOVE_UNITS, ARRAY_BYTES = 2.5, 1 << 16


class SleepingMemory(ds.MemorySpace):
    def __init__(self, seconds):
        self.seconds = seconds

    def holds(self, value):
        return isinstance(value, np.ndarray)

    def upload(self, array):
        time.sleep(self.seconds)
        return array

    download = upload


class SleepingDevice(ThreadPoolExecutor):
    def __init__(self, name, unit_seconds):
        super().__init__(1)
        self.seconds, self.memory = STEP_UNITS[name] * unit_seconds, SleepingMemory(MOVE_UNITS * unit_seconds)


class SleepingBackend(ds.BackendBase):
    kind = "sleeping"

    def accepts(self, resource):
        return isinstance(resource, SleepingDevice)

    def submit(self, resource, job):
        resource.submit(job.execute)

    def memory_space(self, resource):
        return resource.memory


def short_chains(policy, task, wait, now, unit_seconds: float, where: str) -> list[Figure]:
    start = now()
    chains = [[policy.enqueue(task, np.zeros(ARRAY_BYTES, np.uint8))] for _ in range(CHAINS)]
    for chain in chains:
        for _ in range(CHAIN_STEPS - 1):
            chain.append(policy.enqueue(task, chain[-1]))
    wait()
    ideal = CHAINS * CHAIN_STEPS * unit_seconds / sum(1 / units for units in STEP_UNITS.values())
    moved = [a.resource is not b.resource for chain in chains for a, b in itertools.pairwise(chain)]
    return [
        Figure(f"Short chains, {where}, over the ideal", (now() - start) / ideal, at_most=1.15),
        Figure("  hand-offs that move", 100 * statistics.fmean(moved), at_most=5, unit="%"),
    ]


def short_chains_simulated() -> list[Figure]:
    task = ds.Task("step", staged=True).extend(simulated=lambda device, array: array + 1)
    devices = [
        SimulatedDevice(name, seconds, memory=SimulatedMemory(ARRAY_BYTES / MOVE_UNITS))
        for name, seconds in STEP_UNITS.items()
    ]
    simulator = Simulator(devices, noise=NOISE)
    with ds.EarliestFinishPolicy(simulator.resources, backend=simulator) as policy, simulator:
        return short_chains(policy, task, simulator.drain, simulator.now, 1.0, "simulated")


def short_chains_on_threads(unit_seconds: float) -> list[Figure]:
    def step(device, array):
        time.sleep(device.seconds)
        return array + 1

    task = ds.Task("step", staged=True).extend(sleeping=step)
    with (
        SleepingDevice("fast", unit_seconds) as fast,
        SleepingDevice("slow", unit_seconds) as slow,
        ds.EarliestFinishPolicy([fast, slow], backend=SleepingBackend()) as policy,
    ):
        wait = policy.submission_group().wait
        where = f"on threads that sleep {unit_seconds * 1e3:g} and {unit_seconds * 2e3:g} ms"
        return short_chains(policy, task, wait, time.perf_counter, unit_seconds, where)


def main():
    print_figures(
        [
            *map(burst_from_a_callback, (True, False)),
            *map(late_slowdown, (False, True)),
            urgent_task(),
            *map(intermediates, ([1, 1], [1, 2, 4, 20])),
            *short_chains_simulated(),
            *short_chains_on_threads(0.02),
            *short_chains_on_threads(0.004),
        ]
    )


if __name__ == "__main__":
    main()
