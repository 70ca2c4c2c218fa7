"""Compare the policies on this machine's devices, with a burst and a graph of matrix products.

Every result is checked against NumPy in double precision. The exit status is 1 if any is wrong.
"""

import argparse
import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import dselect as ds
from dselect.backends.discovery import survey
from dselect.cli import demo_work, devices, output
from dselect.cli.demo_work import Problem, Waves, Workloads
from dselect.gemm import gemm
from dselect.tracing.trace import check_path

POLICIES: dict[str, type[ds.PolicyBase]] = {
    "Fixed": ds.FixedResourcePolicy,
    "Round robin": ds.RoundRobinPolicy,
    "Dynamic load": ds.DynamicLoadPolicy,
    "Auto-tune": ds.AutoTunePolicy,
    "Earliest finish": ds.EarliestFinishPolicy,
}

# On a slow or busy machine a policy stops at the end of a wave, so that the demo stays short.
POLICY_SECONDS = 2.5
# Relative to the largest element. Rounding in float32 gives about 1e-6; one dropped term, about 1e-2.
TOLERANCE = 1e-4
# OpenBLAS's threads spin for a while after a call, which would be charged to the next policy.
SETTLE_SECONDS = 0.15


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


@dataclass(frozen=True)
class Ran:
    """One workload under one policy."""

    seconds: float
    shares: dict[str, int]
    """How many products each device ran."""


@dataclass(frozen=True)
class PolicyRun:
    policy: str
    total: Tally
    devices: dict[str, Tally]
    """These two are of the burst."""
    wrong: list[str]
    graph: Ran


@dataclass(frozen=True)
class Comparison:
    policy: str
    burst: Ran
    graph: Ran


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
    workloads = demo_work.make_workloads()
    warm_up(resources, workloads)
    runs = []
    with ds.Trace() as trace, output.progress("Running each policy", len(POLICIES)) as advance:
        for name, policy_class in POLICIES.items():
            time.sleep(SETTLE_SECONDS)
            with policy_class(resources) as policy:
                if args.trace is not None:
                    trace.add(policy, name)
                runs.append(measure(name, policy, workloads))
                processors = {candidate.silicon for candidate in policy.candidates}
            advance(name)
    if args.trace is not None:
        trace.save(args.trace)
    simulated = [simulate(name, workloads) for name in POLICIES] if len(processors) == 1 else []

    correct = not any(each.wrong for each in runs)
    advice = devices.opencl_advice(found)
    if args.json:
        output.print_json({
            "devices": described, "policies": [asdict(each) for each in runs], "correct": correct,
            "advice": advice, "simulation": [asdict(each) for each in simulated],
        })  # fmt: skip
        return 0 if correct else 1
    show_measured(runs, len(workloads.graph[0]))
    if simulated:
        show_simulated(simulated)
    if args.trace is not None:
        output.say(f"\nThe trace is in {output.printable(args.trace)}.")
    if advice:
        output.say(f"\nThis ran on the CPU alone. {advice}")
    return 0 if correct else 1


def warm_up(resources: Mapping[str, Any], workloads: Workloads) -> None:
    """Builds every kernel now, so that the first policy does not pay for all the others."""
    problems = [problem for waves in workloads for wave in waves for problem in wave]
    operands = {(each.a.shape, id(factor)): (each.a, factor) for each in problems for factor in each.factors}
    with output.progress("Building kernels", len(resources) * len(operands)) as advance:
        for name, resource in resources.items():
            for a, b in operands.values():
                with contextlib.suppress(Exception):  # A device that fails here fails again, and is reported.
                    gemm.run(resource, a, b)
                advance(name)


def measure(name: str, policy: ds.PolicyBase, workloads: Workloads) -> PolicyRun:
    jobs, burst = run_waves(policy, gemm, workloads.burst, policy.submission_group().wait, POLICY_SECONDS)
    burst_stats = policy.stats()
    chains, graph = run_waves(policy, gemm, workloads.graph, policy.submission_group().wait, POLICY_SECONDS)

    errors = {job: problem.error(job) for job, problem in (jobs | chains).items()}
    complaints = [
        f"{job.resource_name or 'a chain'}, {problem.a.shape} @ {problem.factors[0].shape}: "
        f"{job.exception() or f'relative error {errors[job]:.1e}, over {TOLERANCE:.0e}'}"
        for job, problem in (jobs | chains).items()
        if errors[job] > TOLERANCE
    ]

    def results(device: str | None) -> list[tuple[Problem, float]]:
        return [
            (problem, errors[job]) for job, problem in jobs.items() if device in (None, job.resource_name)
        ]

    tallies = {device: Tally.of(results(device), each.busy_seconds) for device, each in burst_stats.items()}
    return PolicyRun(name, Tally.of(results(None), burst.seconds), tallies, complaints, graph)


def simulate(name: str, workloads: Workloads) -> Comparison:
    machine = demo_work.made_up_machine()
    with POLICIES[name](machine.resources, backend=machine) as policy:
        burst, graph = (
            run_waves(policy, demo_work.SIMULATED_GEMM, each, machine.drain)[1] for each in workloads
        )
    return Comparison(name, burst, graph)


def run_waves(
    policy: ds.PolicyBase,
    task: ds.Task,
    waves: Waves,
    wait: Callable[[], object],
    most_seconds: float = math.inf,
) -> tuple[dict["ds.Submission[Any]", Problem], Ran]:
    started, before, jobs = policy.now(), policy.stats(), {}
    for wave in waves:
        jobs.update({problem.enqueue(policy, task): problem for problem in wave})
        wait()
        if policy.now() - started > most_seconds:
            break
    shares = {device: each.submitted - before[device].submitted for device, each in policy.stats().items()}
    return jobs, Ran(policy.now() - started, shares)


def show_measured(runs: Sequence[PolicyRun], chains: int) -> None:
    rows = [
        Comparison(
            each.policy, Ran(each.total.seconds, {n: t.tasks for n, t in each.devices.items()}), each.graph
        )
        for each in runs
    ]
    show("Measured on this machine", rows)
    for complaint in dict.fromkeys(complaint for each in runs for complaint in each.wrong):
        output.say(f"WRONG: {complaint}", style="red")
    checked = sum(each.total.tasks + chains for each in runs)
    if wrong := sum(len(each.wrong) for each in runs):
        output.say(f"\n{wrong} of {checked} results are wrong.", style="bold red")
    else:
        output.say(f"\nAll {checked} results match NumPy.", style="bold green")


def show_simulated(rows: Sequence[Comparison]) -> None:
    speeds = ", ".join(f"{name} {gflops}" for name, gflops, _ in demo_work.MADE_UP_DEVICES)
    output.say("\nThis machine has one processor, which leaves a policy little to choose.")
    show(f"A simulation of the same work on made-up devices ({speeds} GFLOP/s)", rows)


def show(title: str, rows: Sequence[Comparison]) -> None:
    """Policies are compared per product, since one may have stopped early."""
    best = [
        min(seconds_per_product(ran) for ran in runs)
        for runs in zip(*[(r.burst, r.graph) for r in rows], strict=True)
    ]

    def cells(ran: Ran, best_seconds: float) -> list[str]:
        slower = f"{seconds_per_product(ran) / best_seconds:.2f}x"
        return [output.duration(ran.seconds), slower, " / ".join(map(str, ran.shares.values()))]

    names = " / ".join(rows[0].burst.shares)
    columns = ["Policy", "Burst", "Over best", names, "Graph", "Over best", names]
    output.say()
    table = [[row.policy, *cells(row.burst, best[0]), *cells(row.graph, best[1])] for row in rows]
    output.table(columns, table, title=title, right=columns[1:])


def seconds_per_product(ran: Ran) -> float:
    return ran.seconds / max(sum(ran.shares.values()), 1)
