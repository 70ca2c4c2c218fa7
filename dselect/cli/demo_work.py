"""The demo's two workloads, a burst and a graph, and the made-up machine on which it simulates them."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import dselect as ds
from dselect.testing import SimulatedDevice, SimulatedMemory, Simulator

# (m, n, k): tiny, skinny, ragged, deep and square. Few, because each may cost a device a kernel build.
SHAPES = (
    (64, 64, 64),
    (16, 2048, 1024),
    (300, 500, 700),
    (256, 256, 4096),
    (512, 512, 512),
    (1024, 1024, 1024),
)
# Enough for a learning policy to try every device twice, and then to use what it has learned.
REPEATS = 16
# The burst arrives in waves. In one, auto-tune would have to place it all before it had a single timing.
WAVE = 16
# The graph: batches of these many rows each pass through the same square layers.
BATCH_ROWS = (512, 128) * 4
LAYERS = 4
WIDTH = 512

# Name, GFLOP/s, and bytes a second over the link to its own memory. They resemble no real card.
MADE_UP_DEVICES = (("cpu", 50, None), ("small", 150, 8e9), ("large", 600, 16e9))
MADE_UP_LAUNCH_SECONDS = 2e-5


@dataclass(frozen=True)
class Problem:
    """`a` times each of `factors` in turn."""

    a: NDArray[np.float32]
    factors: tuple[Any, ...]
    expected: NDArray[np.float64]

    @classmethod
    def of(cls, a: NDArray[np.float32], *factors: Any) -> "Problem":
        expected = a.astype(np.float64)
        for factor in factors:
            expected = expected @ np.asarray(factor, np.float64)
        return cls(a, factors, expected)

    @property
    def flops(self) -> int:
        return sum(2 * len(self.a) * math.prod(factor.shape) for factor in self.factors)

    def enqueue(self, policy: ds.PolicyBase, task: ds.Task) -> "ds.Submission[Any]":
        """Each product but the last stays where it was computed."""
        value: Any = self.a
        for factor in self.factors[:-1]:
            value = policy.enqueue(task, value, factor, keep=True)
        return policy.enqueue(task, value, self.factors[-1])

    def error(self, job: "ds.Submission[Any]") -> float:
        """The job's worst relative error; infinite for a failure, a wrong shape or a NaN."""
        if job.exception() is not None or job.result().shape != self.expected.shape:
            return math.inf
        error = float(np.abs(job.result() - self.expected).max() / np.abs(self.expected).max())
        return math.inf if math.isnan(error) else error


Waves = list[list[Problem]]
"""Each is waited for before the next is enqueued."""


class Workloads(NamedTuple):
    burst: Waves
    graph: Waves


def make_workloads() -> Workloads:
    generator = np.random.default_rng(0)

    def normal(rows: int, columns: int) -> NDArray[np.float32]:
        return generator.standard_normal((rows, columns), dtype=np.float32)

    burst = [Problem.of(normal(m, k), normal(k, n)) for m, n, k in SHAPES] * REPEATS
    random.Random(0).shuffle(burst)
    layers = [ds.resident(normal(WIDTH, WIDTH) / np.float32(WIDTH**0.5)) for _ in range(LAYERS)]
    chains = [Problem.of(normal(rows, WIDTH), *layers) for rows in BATCH_ROWS]
    return Workloads([burst[first : first + WAVE] for first in range(0, len(burst), WAVE)], [chains])


def _flops(a: Any, b: Any, **options: Any) -> int:
    return 2 * math.prod(a.shape) * int(b.shape[1])


def _pretend(device: SimulatedDevice, a: Any, b: Any, **options: Any) -> NDArray[np.float32]:
    return np.broadcast_to(np.float32(0), (a.shape[0], b.shape[1]))


SIMULATED_GEMM = ds.Task("gemm", work=_flops, staged=True).extend(simulated=_pretend)


def made_up_machine() -> Simulator:
    def timing(gflops: float) -> Callable[..., float]:
        return lambda a, b, **options: MADE_UP_LAUNCH_SECONDS + _flops(a, b) / (gflops * 1e9)

    devices = [
        SimulatedDevice(name, timing(gflops), memory=None if link is None else SimulatedMemory(link))
        for name, gflops, link in MADE_UP_DEVICES
    ]
    return Simulator(devices, noise=0.03)
