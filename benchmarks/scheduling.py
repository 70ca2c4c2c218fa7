"""Makespan over the linear-programming lower bound, for cold bursts of DeepBench products. A simulation.

Devices take their recorded times, with noise: on a virtual clock, or with `--threads` by really sleeping.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import scheduling_cases as cases
from harness import Figure, describe_machine, print_figures, print_table
from scheduling_cases import KNL, M40, MI25, NOISE, P100, T4, V100, Burst, Case

import dselect as ds
from dselect.testing import SimulatedDevice, Simulator

OURS = "earliest finish"
DYNAMIC_LOAD = "dynamic load, capacity 2"
# Long enough for a sleep's overshoot of about 0.1 ms to be small beside the mean task.
THREADS_BOUND_SECONDS = 9.0
SHORT_BURST_SEEDS_FACTOR = 5

FOUR = [V100, P100, T4, M40]
EIGHT = [*FOUR, MI25, KNL, cases.GTX1080TI, cases.TITAN_X]
UNEQUAL = [
    Case("V100, P100, T4, M40", FOUR),
    Case("V100, MI25, KNL", [V100, MI25, KNL]),
    Case("T4, V100", [T4, V100]),
]
MANY = Case("Eight devices", EIGHT)
SHORT = Case("200 tasks: V100, P100, one 20x slower", [V100, P100, (V100, 20)], tasks=200)
TARGETS = {
    **dict.fromkeys(UNEQUAL, 1.04),
    Case("The first four, V100 5x slower from halfway", FOUR, slowdown=5): 1.05,
    MANY: 1.09,
    SHORT: 1.10,
    Case("The same, with the slow one listed first", [(V100, 20), V100, P100], tasks=200): 1.10,
    Case("The same, with the slow one listed second", [V100, (V100, 20), P100], tasks=200): 1.10,
    Case("The same, with it last and without `work`", SHORT.devices, tasks=200, has_work=False): None,
    Case("The first four, without `work`", FOUR, has_work=False): None,
}
ENQUEUED_TARGETS = {**dict.fromkeys(UNEQUAL, 1.025), MANY: 1.05}


def on_virtual_clock(make_policy, burst: Burst, seed: int, is_enqueued: bool = False) -> float:
    def seconds(device, shape):
        return burst.run_seconds(device, shape, simulator.now())

    devices = [SimulatedDevice(name, partial(seconds, index)) for index, name in enumerate(burst.names)]
    simulator = Simulator(devices, noise=NOISE, seed=seed)
    task = burst.task(simulated=lambda device, shape: None)
    with make_policy(simulator.resources, backend=simulator) as policy, simulator:
        for shape in burst.shapes:
            policy.enqueue(task, shape) if is_enqueued else simulator.place(policy, task, shape)
    return simulator.now() / burst.bound_seconds


def on_threads(make_policy, burst: Burst, seed: int) -> float:
    scale, rng = THREADS_BOUND_SECONDS / burst.bound_seconds, random.Random(seed)

    def sleep(shape):
        now = (time.perf_counter() - start) / scale
        seconds = burst.run_seconds(pools.index(ds.current_resource()), shape, now)
        time.sleep(seconds * scale * rng.gauss(1, NOISE))

    task = burst.task(cpu=sleep)
    with ExitStack() as stack:
        pools = [stack.enter_context(ThreadPoolExecutor(1)) for _ in burst.names]
        start = time.perf_counter()
        with make_policy(pools) as policy:
            for shape in burst.shapes:
                policy.submit(task, shape)
        return (time.perf_counter() - start) / THREADS_BOUND_SECONDS


def measure(run, case: Case, seeds: range, names: list[str] | None) -> dict[str, list[float]]:
    ratios = {}
    for seed in seeds:
        burst = case.draw(seed)
        for name, make_policy in cases.contestants(burst).items():
            if names is None or name in names:
                ratios.setdefault(name, []).append(run(make_policy, burst, seed))
    return ratios


def random_cases(count: int, seed: int) -> dict[Case, float]:
    rng, models = random.Random(seed), sorted(cases.recorded_seconds())
    sets = [rng.sample(models, 2 + index % 3) for index in range(count)]
    return {Case(", ".join(each).replace("NV_", ""), each): 1.04 for each in sets}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, help="bursts per case: 5, or 1 with --threads")
    parser.add_argument(
        "--first-seed", type=int, default=1000, help="constants were chosen on seeds under 100"
    )
    parser.add_argument("--threads", action="store_true", help="sleep for real: 20 s per case and seed")
    parser.add_argument("--enqueue", action="store_true", help="earliest finish alone, through `enqueue`")
    parser.add_argument("--random-sets", type=int, metavar="N", help="draw N sets of two to four devices")
    parser.add_argument("--case", type=int, help="run only the case at this index")
    args = parser.parse_args()

    targets = random_cases(args.random_sets, args.first_seed) if args.random_sets else TARGETS
    run, names, seeds = on_virtual_clock, None, args.seeds or 5
    if args.enqueue:
        targets = dict.fromkeys(targets, 1.025) if args.random_sets else targets | ENQUEUED_TARGETS
        run, names = partial(on_virtual_clock, is_enqueued=True), [OURS]
    elif args.threads:
        targets = dict.fromkeys(targets if args.random_sets else UNEQUAL, 1.06)
        run, names, seeds = on_threads, [OURS, DYNAMIC_LOAD], args.seeds or 1
        print(describe_machine())

    rows, figures = [], []
    for case in targets if args.case is None else [list(targets)[args.case]]:
        is_short = case.tasks == SHORT.tasks
        count = seeds * (SHORT_BURST_SEEDS_FACTOR if is_short else 1)
        ratios = measure(run, case, range(args.first_seed, args.first_seed + count), names)
        means = {name: statistics.mean(each) for name, each in ratios.items()}
        rows.append([case.title, *(f"{mean:.3f}" for mean in means.values())])
        note = f"mean of {count}; worst {max(ratios[OURS]):.3f}"
        figures.append(Figure(case.title, means[OURS], at_most=targets[case], note=note))
        if is_short and case.has_work:
            figures.append(Figure("  its worst", max(ratios[OURS]), at_most=1.3))
        if args.threads:
            figures.append(Figure("  over dynamic load", means[OURS] / means[DYNAMIC_LOAD], at_most=1))
    print_table(["Devices", *means], rows)
    print_figures(figures)


if __name__ == "__main__":
    main()
