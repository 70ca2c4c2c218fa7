"""Makespan of task graphs over a lower bound, on devices with memories and links of their own. A simulation.

Earliest finish is told only each task's `work`. It runs a graph twice: cold, and then with what it learned.
"""

import argparse
import statistics
from functools import partial

import numpy as np
from graph_baselines import Baseline, Dmda, Dmdas, Heft
from graph_cases import Graph, generate_graph, read_graph
from harness import Figure, data_folder, print_figures, print_table

import dselect as ds
from dselect.testing import SimulatedDevice, SimulatedMemory, Simulator

NOISE = 0.03
COLD, WARM = "cold", "second run"
BASELINES = {"dmda (re-implemented)": Dmda, "dmdas (re-implemented)": Dmdas, "HEFT (re-implemented)": Heft}
TARGETS = {"Tiled": {COLD: 1.47, WARM: 1.30}, "Workflows": {COLD: 1.17, WARM: 1.11}, "Generated": {}}


def array_of(nbytes: int) -> np.ndarray:
    """It counts as that large, and takes no memory."""
    return np.broadcast_to(np.uint8(0), (nbytes,))


def makespans(graph: Graph, make_policy, runs: int, seed: int) -> list[float]:
    steps = graph.steps
    memories = {
        name: SimulatedMemory(link.bytes_per_second, link.latency) for name, link in graph.links.items()
    }
    devices = [
        SimulatedDevice(
            each.name,
            lambda number, *inputs, kind=each.kind: steps[number].seconds[kind],
            identity=each.kind,
            memory=memories.get(each.memory),
        )
        for each in graph.devices
    ]
    tasks = {
        kind: ds.Task(kind, work=lambda number, *inputs: steps[number].work, staged=True).extend(
            simulated=lambda device, number, *inputs: array_of(steps[number].output_bytes)
        )
        for kind in {step.kind for step in steps}
    }
    simulator, ratios = Simulator(devices, noise=NOISE, seed=seed), []
    with make_policy(simulator.resources, backend=simulator) as policy, simulator:
        for _ in range(runs):
            start = simulator.now()
            values = {name: ds.resident(array_of(nbytes)) for name, nbytes in graph.data_bytes.items()}
            for step in steps:
                priority = policy.priority(step) if isinstance(policy, Baseline) else 0
                task = tasks[step.kind].options(work=step.work, priority=priority)
                values[step.id] = policy.enqueue(task, step.id, *(values[each] for each in step.inputs))
            simulator.drain()
            for step in steps:
                values[step.id].result()
            ratios.append((simulator.now() - start) / graph.bound_seconds)
    return ratios


def measure(graph: Graph, seeds: range, has_baselines: bool) -> dict[str, float]:
    ours = [makespans(graph, ds.EarliestFinishPolicy, 2, seed) for seed in seeds]
    ratios = dict(zip((COLD, WARM), zip(*ours, strict=True), strict=True))
    for name, baseline in BASELINES.items() if has_baselines else ():
        ratios[name] = [makespans(graph, partial(baseline, graph=graph), 1, seed)[0] for seed in seeds]
    return {name: statistics.geometric_mean(each) for name, each in ratios.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the graphs whose names start with one of these")
    parser.add_argument("--generated", type=int, metavar="N", help="draw N graphs and machines instead")
    parser.add_argument("--seeds", type=int, default=1, help="runs of each graph, with different noise")
    parser.add_argument(
        "--first-seed", type=int, default=1000, help="constants were chosen on seeds under 100"
    )
    parser.add_argument("--no-baselines", action="store_true")
    args = parser.parse_args()

    if args.generated:
        groups = {"Generated": [generate_graph(args.first_seed + index) for index in range(args.generated)]}
    else:
        paths = sorted((data_folder() / "graphs").glob("*.json"))
        graphs = [read_graph(path) for path in paths if path.stem.startswith(tuple(args.names) or "")]
        groups = {
            "Tiled": [graph for graph in graphs if graph.is_tiled],
            "Workflows": [graph for graph in graphs if not graph.is_tiled],
        }

    seeds, figures = range(args.first_seed, args.first_seed + args.seeds), []
    for title, graphs in groups.items():
        if not graphs:
            continue
        results = {graph.name: measure(graph, seeds, not args.no_baselines) for graph in graphs}
        columns = list(results[graphs[0].name])
        means = {name: statistics.geometric_mean(each[name] for each in results.values()) for name in columns}
        rows = [*results.items(), ("geometric mean", means)]
        print_table([title, *columns], [[name, *(f"{x:.3f}" for x in row.values())] for name, row in rows])
        figures += [
            Figure(f"{title}, {run}", means[run], at_most=TARGETS[title].get(run)) for run in (COLD, WARM)
        ]
    print_figures(figures)


if __name__ == "__main__":
    main()
