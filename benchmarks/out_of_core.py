"""Graphs with ten times more data than their device holds: the peak, bytes moved and makespan. A simulation.

The peak is counted from the arrays that are really alive, not from dselect's own records.
"""

import argparse
import sys
import weakref
from itertools import product
from typing import NamedTuple

import numpy as np
from harness import Figure, print_figures, print_table

import dselect as ds
from dselect.testing import SimulatedDevice, SimulatedMemory, Simulator

TILE_SHAPE = (960, 960)
TILE_BYTES = 4 * 960 * 960
# The proportions of a GPU on PCIe 3: a step takes as long as three moves of a tile.
LINK_BYTES_PER_SECOND = 12e9
STEP_SECONDS = 3 * TILE_BYTES / LINK_BYTES_PER_SECOND
POLICIES = {"earliest finish": ds.EarliestFinishPolicy, "dynamic load": ds.DynamicLoadPolicy}


def tile():
    return np.broadcast_to(np.float32(0), TILE_SHAPE)


class CountedMemory(SimulatedMemory):
    live_bytes = peak_bytes = 0

    def allocate(self):
        array = tile()
        self.live_bytes += TILE_BYTES
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        weakref.finalize(array, self.free)
        return array

    def free(self):
        self.live_bytes -= TILE_BYTES

    def upload(self, array):
        super().upload(array)
        return self.allocate()

    def download(self, value):
        super().download(value)
        return tile()


def step(name):
    return ds.Task(name, staged=True).extend(simulated=lambda device, *tiles: device.memory.allocate())


def cholesky(enqueue):
    """210 tiles, each updated in place many times."""
    side = 20
    tiles = {(i, j): ds.resident(tile()) for i in range(side) for j in range(i + 1)}
    factor, solve, update = step("factor"), step("solve"), step("update")
    for k in range(side):
        tiles[k, k] = enqueue(factor, tiles[k, k])
        for i in range(k + 1, side):
            tiles[i, k] = enqueue(solve, tiles[k, k], tiles[i, k])
        for i in range(k + 1, side):
            for j in range(k + 1, i + 1):
                tiles[i, j] = enqueue(update, tiles[i, j], tiles[i, k], tiles[j, k])
    return list(tiles.values())


def matrix_product(enqueue):
    """Three matrices of 10 x 10 tiles, two of them only read."""
    side = range(10)
    a, b, c = ({at: ds.resident(tile()) for at in product(side, side)} for _ in range(3))
    update = step("update")
    for i, j, k in product(side, side, side):
        c[i, j] = enqueue(update, c[i, j], a[i, k], b[k, j])
    return list(c.values())


def chains(enqueue):
    """200 pipelines of five steps, enqueued step by step."""
    ends = [tile() for _ in range(200)]
    for index in range(5):
        task = step(f"step {index}")
        ends = [enqueue(task, end) for end in ends]
    return ends


TILES = {cholesky: 210, matrix_product: 300, chains: 200}


class Run(NamedTuple):
    peak_bytes: int
    moved_bytes: int
    seconds: float


def run(graph, make_policy, capacity_bytes):
    memory = CountedMemory(LINK_BYTES_PER_SECOND, 10e-6, capacity_bytes)
    simulator = Simulator([SimulatedDevice("gpu", STEP_SECONDS, memory=memory)])
    with make_policy(simulator.resources, backend=simulator) as policy, simulator:
        results = graph(policy.enqueue)
    for submission in results:
        submission.result().get()
    return Run(memory.peak_bytes, memory.moved_bytes, simulator.now())


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows, figures = [], []
    for (graph, tiles), (name, make_policy) in product(TILES.items(), POLICIES.items()):
        capacity_bytes = tiles * TILE_BYTES // 10
        free, bound = run(graph, make_policy, None), run(graph, make_policy, capacity_bytes)
        moved = (f"{each.moved_bytes / 2**30:.2f} GiB" for each in (free, bound))
        rows.append((graph.__name__, name, *moved, f"{bound.seconds / free.seconds:.2f}x"))
        figures.append(
            Figure(
                f"{graph.__name__}, {name}: peak over capacity", bound.peak_bytes / capacity_bytes, at_most=1
            )
        )
    print_table(("Graph", "Policy", "Moved, no limit", "Moved, a tenth", "Makespan over no limit"), rows)
    sys.exit(not print_figures(figures))


if __name__ == "__main__":
    main()
