"""The workloads, lower bound and baseline policies that the scheduling benchmarks share."""

from __future__ import annotations

import functools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from harness import read_rows
from scipy.optimize import linprog

import dselect as ds

NOISE = 0.03

Shape = tuple[int, int, int, int, int]  # m, n, k, and whether a and b are transposed.

V100, P100, T4, M40 = "NV_V100", "NV_P100", "NV_T4", "NV_M40"
MI25, VEGA, KNL = "AMD_MI25", "AMD_VegaFE", "IA_KNL7250"
GTX1080TI, TITAN_X, TITAN_X_PASCAL, TITAN_XP = "NV_1080Ti", "NV_TitanX", "NV_TitanX_Pascal", "NV_TitanXp"


@functools.cache
def recorded_seconds() -> dict[str, dict[Shape, float]]:
    """DeepBench's fp32 times by device, for the shapes that all devices ran."""
    times = defaultdict(dict)
    for row in read_rows("deepbench_gemm_times.csv"):
        if row["precision"] == "fp32":
            shape = tuple(int(row[column]) for column in ("m", "n", "k", "a_t", "b_t"))
            times[row["device"]][shape] = float(row["time_ms"]) / 1000
    common = sorted(set.intersection(*map(set, times.values())))
    return {device: {shape: times[device][shape] for shape in common} for device in times}


def flops_and_bytes(shape: Shape) -> tuple[int, int]:
    m, n, k, _, _ = shape
    return 2 * m * n * k, 4 * (m * k + k * n + m * n)


@dataclass(frozen=True)
class Case:
    """A burst on a set of devices. Each device is a DeepBench model, or a model and how much slower it is."""

    title: str
    devices: Sequence[str | tuple[str, float]] = field(hash=False)
    tasks: int = 2000
    slowdown: float = 1.0  # Of the first device, from half of the time that the burst would take without it.
    has_work: bool = True

    def draw(self, seed: int) -> Burst:
        models = [(each, 1.0) if isinstance(each, str) else each for each in self.devices]
        seconds = [
            {shape: time * factor for shape, time in recorded_seconds()[model].items()}
            for model, factor in models
        ]
        return Burst(self, random.Random(seed).choices(list(seconds[0]), k=self.tasks), seconds)


class Burst:
    def __init__(self, case: Case, shapes: list[Shape], seconds: list[dict[Shape, float]]) -> None:
        self.case, self.shapes, self.seconds = case, shapes, seconds
        self.names = [f"device{index}" for index in range(len(seconds))]
        self.slows_at = math.inf
        self.bound_seconds = self._lower_bound()
        if case.slowdown != 1:
            self.slows_at = self.bound_seconds / 2
            self.bound_seconds = self._lower_bound()

    def run_seconds(self, device: int, shape: Shape, now: float) -> float:
        """The noiseless time of a task that starts at `now`. A slowdown stretches a running one too."""
        seconds = self.seconds[device][shape]
        slowed = min(max(now + seconds - self.slows_at, 0.0), seconds) if device == 0 else 0.0
        return seconds + slowed * (self.case.slowdown - 1)

    def task(self, **implementations: Callable[..., object]) -> ds.Task:
        work = flops_and_bytes if self.case.has_work else None
        return ds.Task("deepbench", work=work, key=lambda shape: shape).extend(**implementations)

    def _lower_bound(self) -> float:
        """The least makespan if tasks could be cut up at will and all were known beforehand."""
        counts = Counter(self.shapes)
        devices = len(self.seconds)
        # One variable per device and shape for the number of tasks, then the makespan.
        loads = np.zeros((devices, devices * len(counts) + 1))
        for device, seconds in enumerate(self.seconds):
            loads[device, device * len(counts) : (device + 1) * len(counts)] = [seconds[s] for s in counts]
        loads[:, -1] = -1
        limits = np.zeros(devices)
        if self.slows_at < math.inf:
            loads[0, -1] = -1 / self.case.slowdown
            limits[0] = self.slows_at * (1 - 1 / self.case.slowdown)
        totals = np.hstack([np.eye(len(counts))] * devices + [np.zeros((len(counts), 1))])
        objective = np.eye(1, loads.shape[1], loads.shape[1] - 1)[0]
        return linprog(objective, A_ub=loads, b_ub=limits, A_eq=totals, b_eq=list(counts.values())).fun


class OneDplAutoTune(ds.PolicyBase):
    """A re-implementation of oneDPL's auto-tune rule: two rounds per key, then the best time ever seen."""

    reports = ds.Report.TIME

    def initialize_impl(self) -> None:
        self.calls = Counter()
        self.timings = defaultdict(list)
        self.best = {}

    def try_select_impl(self, request):
        call = self.calls[request.key]
        self.calls[request.key] += 1
        if call < 2 * len(self.candidates):
            return self.candidates[call % len(self.candidates)]
        return self.best.get(request.key, (math.inf, self.candidates[0]))[1]

    def report_impl(self, report) -> None:
        key = report.request.key
        timings = self.timings[key, report.candidate]
        timings.append(int(report.seconds * 1000))
        if (mean := sum(timings) / len(timings)) < self.best.get(key, (math.inf,))[0]:
            self.best[key] = mean, report.candidate


class CalibratedDmda(ds.PolicyBase):
    """A re-implementation of StarPU's dmda rule: the earliest expected end, knowing the true mean times."""

    def __init__(self, resources, *, seconds: Sequence[dict[Shape, float]], **options) -> None:
        self.seconds = seconds
        self.ends = [0.0] * len(seconds)
        super().__init__(resources, **options)

    def try_select_impl(self, request):
        now = self.now()
        ends = {
            c: max(self.ends[c.index], now) + self.seconds[c.index][request.key] for c in request.candidates
        }
        chosen = min(ends, key=ends.get)
        self.ends[chosen.index] = ends[chosen]
        return chosen


def contestants(burst: Burst) -> dict[str, Callable[..., ds.PolicyBase]]:
    return {
        "earliest finish": ds.EarliestFinishPolicy,
        "round robin": ds.RoundRobinPolicy,
        "dynamic load, capacity 2": functools.partial(ds.DynamicLoadPolicy, capacity=2),
        "oneDPL auto-tune (re-implemented)": OneDplAutoTune,
        "calibrated dmda (re-implemented)": functools.partial(CalibratedDmda, seconds=burst.seconds),
    }
