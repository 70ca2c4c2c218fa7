"""A chain of steps on two Dask workers: what passes through the client, and the time beside Dask's own.

The workers are real processes on loopback. The scheduler is in the client's process, so its traffic counts.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from distributed import Client, LocalCluster
from distributed.comm import tcp
from harness import Figure, describe_machine, interleaved, print_figures

import dselect as ds
from dselect.backends import dask


def step(x: Any) -> Any:
    return x + 1


def through_dselect(policy: ds.PolicyBase, task: ds.Task, places: Iterable[str | None], x: Any) -> Any:
    for place in places:
        x = policy.enqueue(task.options(on=place), x)
    return np.asarray(x.result())


def through_dask(client: Client, addresses: list[str | None], x: Any) -> Any:
    x = client.scatter(x, workers=addresses[0], hash=False)
    for address in addresses:
        x = client.submit(step, x, workers=address, pure=False)
    return x.result()


def bytes_received(run: Callable[[], Any]) -> int:
    """By this process, from any socket of Dask's."""
    sizes, from_frames = [], tcp.from_frames

    def count(frames: Any, **options: Any) -> Any:
        sizes.extend(memoryview(frame).nbytes for frame in frames)
        return from_frames(frames, **options)

    with mock.patch.object(tcp, "from_frames", count):
        run()
    return sum(sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--mebibytes", type=int, default=16, help="the size of the array")
    options = parser.parse_args()
    print(describe_machine(), end="\n\n")

    x = np.zeros(options.mebibytes << 18, np.float32)
    staged, unstaged = ds.Task("step", cpu=step, staged=True), ds.Task("step by value", cpu=step)
    figures = []
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
    ):
        workers = {name: each for name, each in dask.resources(client).items() if each.kind == "cpu"}
        for title, cycle in ("Placed freely", [None]), ("Changing worker at each step", list(workers)):
            places = list(itertools.islice(itertools.cycle(cycle), options.steps))
            addresses = [place and workers[place].address for place in places]
            with ds.EarliestFinishPolicy(workers) as policy:
                ways = {
                    "kept": partial(through_dselect, policy, staged, places, x),
                    "by value": partial(through_dselect, policy, unstaged, places, x),
                    "Dask": partial(through_dask, client, addresses, x),
                }
                assert all(np.array_equal(way(), x + options.steps) for way in ways.values())
                seconds = interleaved(ways, warm_up=False)
                arrays = {name: bytes_received(way) / x.nbytes for name, way in ways.items()}
            figures += [
                Figure(
                    f"{title}: bytes through the client, over Dask's",
                    arrays["kept"] / arrays["Dask"],
                    at_most=1.05,
                    note=", ".join(f"{name} {count:.2f} arrays" for name, count in arrays.items()),
                ),
                Figure(
                    f"{title}: time over Dask's",
                    seconds["kept"] / seconds["Dask"],
                    note=", ".join(f"{name} {each * 1000:.0f} ms" for name, each in seconds.items()),
                ),
            ]
    sys.exit(not print_figures(figures))


if __name__ == "__main__":
    main()
