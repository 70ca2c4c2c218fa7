"""Send one mixed batch of matrix products through each policy, on this machine's devices.

Every result is checked against NumPy in double precision. The exit status is 1 if any is wrong.
"""

import argparse
import contextlib
import math
import random
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import dselect as ds
from dselect.backends.discovery import survey
from dselect.cli import devices, output
from dselect.gemm import gemm
from dselect.tracing.trace import check_path

POLICIES: dict[str, type[ds.PolicyBase]] = {
    "Fixed": ds.FixedResourcePolicy,
    "Round robin": ds.RoundRobinPolicy,
    "Dynamic load": ds.DynamicLoadPolicy,
    "Auto-tune": ds.AutoTunePolicy,
    "Earliest finish": ds.EarliestFinishPolicy,
}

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
# The batch arrives in bursts. In one, auto-tune would have to place it all before it had a single timing.
BURST = 16
# On a slow or busy machine a policy stops at the end of a burst, so that the demo stays short.
POLICY_SECONDS = 2.5
# Relative to the largest element. Rounding in float32 gives about 1e-6; one dropped term, about 1e-2.
TOLERANCE = 1e-4
# OpenBLAS's threads spin for a while after a call, which would be charged to the next policy.
SETTLE_SECONDS = 0.15


@dataclass(frozen=True)
class Problem:
    a: NDArray[np.float32]
    b: NDArray[np.float32]
    expected: NDArray[np.float64]

    @property
    def flops(self) -> int:
        return 2 * self.a.size * int(self.b.shape[1])

    def error(self, job: "ds.Submission[Any]") -> float:
        """The job's worst relative error; infinite for a failure, a wrong shape or a NaN."""
        if job.exception() is not None or job.result().shape != self.expected.shape:
            return math.inf
        error = float(np.abs(job.result() - self.expected).max() / np.abs(self.expected).max())
        return math.inf if math.isnan(error) else error


@dataclass(frozen=True)
class Tally:
    """What one device, or all together, did under one policy."""

    tasks: int
    seconds: float
    gflops: float | None
    worst_error: float | None

    @classmethod
    def of(cls, results: list[tuple[Problem, float]], seconds: float) -> "Tally":
        flops = sum(problem.flops for problem, _ in results)
        worst_error = max((error for _, error in results), default=None)
        return cls(len(results), seconds, flops / seconds / 1e9 if seconds else None, worst_error)

    def cells(self) -> list[str]:
        if not self.tasks:
            return ["0", "", "", ""]
        return [
            str(self.tasks),
            output.duration(self.seconds),
            f"{self.gflops or 0:.1f}",
            f"{self.worst_error:.1e}",
        ]


@dataclass(frozen=True)
class PolicyRun:
    policy: str
    total: Tally
    devices: dict[str, Tally]
    wrong: list[str]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace", metavar="FILE", help="write a timeline (.html) or a Chrome trace (.json)")
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    if args.trace is not None:
        check_path(args.trace)
    found = survey()
    described = devices.describe_devices(found)
    if not args.json:
        devices.show_devices(described)

    resources = ds.discover()
    problems = make_problems()
    batch = problems * REPEATS
    random.Random(0).shuffle(batch)
    warm_up(resources, problems)
    runs = []
    with (
        ds.Trace() as trace,
        output.progress(f"Running up to {len(batch)} products per policy", len(POLICIES)) as advance,
    ):
        for name, policy_class in POLICIES.items():
            time.sleep(SETTLE_SECONDS)
            with policy_class(resources) as policy:
                if args.trace is not None:
                    trace.add(policy, name)
                runs.append(run_batch(name, policy, resources, batch))
            advance(name)
    if args.trace is not None:
        trace.save(args.trace)

    correct = not any(each.wrong for each in runs)
    advice = devices.opencl_advice(found)
    if args.json:
        policies = [asdict(each) for each in runs]
        output.print_json({"devices": described, "policies": policies, "correct": correct, "advice": advice})
    else:
        show(runs)
        if args.trace is not None:
            output.say(f"The trace is in {output.printable(args.trace)}.")
        if advice:
            output.say(f"\nThis ran on the CPU alone. {advice}")
        elif found.host and any(name.startswith("cl-cpu") for name in resources):
            output.say(
                "NumPy and the OpenCL CPU device are one processor, so no choice between them gains much.\n"
                "The policies differ most on separate, unequal devices."
            )
    return 0 if correct else 1


def make_problems() -> list[Problem]:
    generator = np.random.default_rng(0)
    problems = []
    for m, n, k in SHAPES:
        a, b = (generator.standard_normal(shape, dtype=np.float32) for shape in ((m, k), (k, n)))
        problems.append(Problem(a, b, a.astype(np.float64) @ b.astype(np.float64)))
    return problems


def warm_up(resources: Mapping[str, Any], problems: list[Problem]) -> None:
    """Builds every kernel now, so that the first policy does not pay for all the others."""
    with output.progress("Building kernels", len(resources) * len(problems)) as advance:
        for name, resource in resources.items():
            for problem in problems:
                with contextlib.suppress(Exception):  # A device that fails here fails again, and is reported.
                    gemm.run(resource, problem.a, problem.b)
                advance(name)


def run_batch(
    name: str, policy: ds.PolicyBase, resources: Mapping[str, Any], batch: list[Problem]
) -> PolicyRun:
    started = time.perf_counter()
    jobs = []
    for first in range(0, len(batch), BURST):
        jobs += [policy.submit(gemm, problem.a, problem.b) for problem in batch[first : first + BURST]]
        policy.submission_group().wait()
        if time.perf_counter() - started > POLICY_SECONDS:
            break
    seconds = time.perf_counter() - started

    everything, tallies, complaints = [], {}, []
    for device, stats in policy.stats().items():
        results = []
        for problem, job in zip(batch, jobs, strict=False):
            if job.resource is resources[device]:
                error = problem.error(job)
                results.append((problem, error))
                if error > TOLERANCE:
                    cause = job.exception() or f"relative error {error:.1e}, over {TOLERANCE:.0e}"
                    complaints.append(f"{device}, {problem.a.shape} @ {problem.b.shape}: {cause}")
        tallies[device] = Tally.of(results, stats.busy_seconds)
        everything += results
    return PolicyRun(name, Tally.of(everything, seconds), tallies, complaints)


def show(runs: Iterable[PolicyRun]) -> None:
    columns = ["Device", "Tasks", "Time", "GFLOP/s", "Worst error"]
    checked = wrong = 0
    for each in runs:
        output.say()
        rows = [
            [name, *tally.cells()] for name, tally in (*each.devices.items(), ("whole batch", each.total))
        ]
        output.table(columns, rows, title=each.policy, right=columns[1:])
        for complaint in dict.fromkeys(each.wrong):
            output.say(f"WRONG: {complaint}", style="red")
        checked += each.total.tasks
        wrong += len(each.wrong)
    if wrong:
        output.say(f"\n{wrong} of {checked} results are wrong.", style="bold red")
    else:
        output.say(f"\nAll {checked} results match NumPy.", style="bold green")
