"""The task graphs that the graph benchmark runs: recorded ones, generated ones, and their lower bound."""

from __future__ import annotations

import json
import random
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.optimize import linprog

HOST = "host"


@dataclass(frozen=True)
class Device:
    name: str
    kind: str
    memory: str


@dataclass(frozen=True)
class Link:
    bytes_per_second: float
    latency: float

    def seconds(self, nbytes: int) -> float:
        return self.latency + nbytes / self.bytes_per_second


@dataclass(frozen=True)
class Step:
    id: int
    kind: str
    work: float
    seconds: dict[str, float]  # By kind of device.
    inputs: list[int | str]  # Steps by number, and data that starts on the host by name.
    output_bytes: int
    priority: float = 0  # Made by hand, for dmdas alone.

    @property
    def parents(self) -> list[int]:
        return [each for each in self.inputs if isinstance(each, int)]


@dataclass(frozen=True)
class Graph:
    name: str
    devices: list[Device]
    links: dict[str, Link]  # By memory. A simulated link is as fast in both directions.
    data_bytes: dict[str, int]
    steps: list[Step]

    @property
    def is_tiled(self) -> bool:
        return self.name.startswith(("chol", "lu"))

    @cached_property
    def bound_seconds(self) -> float:
        """The larger of the critical path and the area bound. It ignores transfers, so nothing reaches it."""
        ends: list[float] = []
        for step in self.steps:
            ends.append(min(step.seconds.values()) + max((ends[each] for each in step.parents), default=0))
        return max(*ends, self._area_seconds())

    def _area_seconds(self) -> float:
        counts = Counter(device.kind for device in self.devices)
        groups = Counter(tuple(step.seconds[kind] for kind in counts) for step in self.steps)
        # One variable per kind of device and group of like steps for their number, then the makespan.
        loads = np.zeros((len(counts), len(counts) * len(groups) + 1))
        for row, count in enumerate(counts.values()):
            loads[row, row * len(groups) : (row + 1) * len(groups)] = [seconds[row] for seconds in groups]
            loads[row, -1] = -count
        totals = np.hstack([np.eye(len(groups))] * len(counts) + [np.zeros((len(groups), 1))])
        objective = np.eye(1, loads.shape[1], loads.shape[1] - 1)[0]
        return linprog(objective, loads, np.zeros(len(counts)), totals, list(groups.values())).fun


def read_graph(path: Path) -> Graph:
    graph = json.loads(path.read_text())
    return Graph(
        graph["name"],
        [Device(**each) for each in graph["devices"]],
        {memory: Link(**link["to_device"]) for memory, link in graph["links"].items()},
        {each["id"]: each["bytes"] for each in graph["data"]},
        [Step(**each) for each in graph["tasks"]],
    )


def generate_graph(seed: int) -> Graph:
    """A random shape, on a random machine whose devices suit some kinds of step better than others."""
    rng = random.Random(seed)
    speeds = {"cpu": 1.0} | {f"gpu{index}": 2 ** rng.uniform(0.5, 4.5) for index in range(rng.randint(1, 2))}
    devices = [Device(f"cpu{index}", "cpu", HOST) for index in range(rng.choice([1, 2, 4, 8]))]
    for kind in list(speeds)[1:]:
        devices += [Device(f"{kind}-{index}", kind, f"{kind}-{index}") for index in range(rng.randint(1, 2))]
    rng.shuffle(devices)
    links = {each.memory: Link(8e9, 1e-5) for each in devices if each.memory != HOST}

    kinds = [
        {kind: 0.02 * size / speed * rng.lognormvariate(0, 0.6) for kind, speed in speeds.items()}
        for size in [rng.lognormvariate(0, 0.8) for _ in range(rng.randint(2, 6))]
    ]
    shape = [_layers, _stencil, _forks, _chains, _tree][seed % 5]
    nbytes, spread = round(10 ** rng.uniform(5, 7.3)), rng.choice([0, 0.7])
    steps, data_bytes = [], {}
    for number, (level, parents) in enumerate(shape(rng)):
        kind, work = level % len(kinds), rng.lognormvariate(0, spread)
        if not parents:
            data_bytes[f"data{number}"] = nbytes
        seconds = {device: each * work for device, each in kinds[kind].items()}
        steps.append(Step(number, f"kind{kind}", work, seconds, parents or [f"data{number}"], nbytes))
    return Graph(f"{shape.__name__[1:]} {seed}", devices, links, data_bytes, steps)


# Each shape gives every step's level, which decides its kind, and the numbers of its parents.


def _layers(rng):
    count, previous = 0, []
    for level in range(rng.randint(8, 16)):
        width = rng.randint(2, 30)
        for _ in range(width):
            yield rng.choice([level, level + 1]), rng.sample(previous, min(len(previous), rng.randint(1, 3)))
        count, previous = count + width, list(range(count, count + width))


def _stencil(rng):
    width = rng.randint(6, 24)
    for level in range(240 // width):
        for column in range(width):
            near = range(max(column - 1, 0), min(column + 2, width))
            yield level, [(level - 1) * width + each for each in near] if level else []


def _forks(rng):
    join = 0
    yield 0, []
    for level in range(1, 17, 2):
        width = rng.randint(8, 40)
        yield from [(level, [join])] * width
        yield level + 1, list(range(join + 1, join + 1 + width))
        join += width + 1


def _chains(rng):
    length = rng.randint(4, 30)
    for number in range(240 // length * length):
        yield number % length, [number - 1] if number % length else []


def _tree(rng):
    leaves = rng.randint(60, 140)
    yield from [(0, [])] * leaves
    for number in range(leaves - 1):
        yield 1 + (leaves - number).bit_length(), [2 * number, 2 * number + 1]
