"""Two Dask workers, one four times slower: dselect's placement beside Dask's own, over the ideal time.

The workers are real processes on loopback. The tasks sleep, so that the figure does not depend on free cores.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Sequence

from distributed import Client, LocalCluster, get_worker
from harness import Figure, describe_machine, interleaved, print_figures

import dselect as ds
from dselect.backends import dask

SLOWDOWN = 4
TASK_SECONDS = 0.1


def nap(seconds: float) -> None:
    time.sleep(seconds * (SLOWDOWN if get_worker().name == 0 else 1))


def timed(run: Callable[[Sequence[float]], None], durations: Sequence[float]) -> float:
    started = time.perf_counter()
    run(durations)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=60, help="tasks in a burst")
    parser.add_argument("--rounds", type=int, default=3, help="bursts for each contestant")
    options = parser.parse_args()
    print(describe_machine(), end="\n\n")

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
    ):
        workers = {name: each for name, each in dask.resources(client).items() if each.kind == "cpu"}

        def through(make_policy: Callable[[], ds.PolicyBase]) -> Callable[[Sequence[float]], None]:
            def run(durations: Sequence[float]) -> None:
                with make_policy() as policy:  # A new one, so every burst is a cold start.
                    task = ds.Task("nap", cpu=nap, work=lambda seconds: seconds)
                    for job in [policy.submit(task, seconds) for seconds in durations]:
                        job.result()

            return run

        contestants = {
            "Earliest finish": through(lambda: ds.EarliestFinishPolicy(workers)),
            "Dynamic load, capacity 2": through(lambda: ds.DynamicLoadPolicy(workers, capacity=2)),
            "Dask's own scheduler": lambda durations: client.gather(client.map(nap, durations, pure=False)),
        }
        ratios: dict[str, list[float]] = {name: [] for name in contestants}
        for seed in range(options.rounds):
            draw = random.Random(seed)
            durations = [TASK_SECONDS * draw.uniform(0.8, 1.2) for _ in range(options.tasks)]
            ideal_seconds = sum(durations) / (1 + 1 / SLOWDOWN)
            for name, run in contestants.items():
                ratios[name].append(timed(run, durations) / ideal_seconds)

        with ds.FixedResourcePolicy(workers) as policy:
            empty = ds.Task("empty", cpu=int)
            round_trips = interleaved(
                {
                    "dselect": lambda: policy.submit_and_wait(empty),
                    "Dask": lambda: client.submit(int, pure=False).result(),
                },
                rounds=5,
                turn_seconds=0.3,
            )

    figures = [
        Figure(
            f"{name}, over the ideal",
            statistics.mean(values),
            at_most=1.15 if name == "Earliest finish" else None,
            note=f"worst {max(values):.3f} of {len(values)} bursts of {options.tasks} tasks",
        )
        for name, values in ratios.items()
    ]
    note = f"Dask's takes {round_trips['Dask'] * 1000:.1f} ms"
    figures.append(
        Figure("Empty round trip, over Dask's", round_trips["dselect"] / round_trips["Dask"], note=note)
    )
    print_figures(figures)


if __name__ == "__main__":
    main()
