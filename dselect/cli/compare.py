"""Measure every way to run an (M x K) @ (K x N) product on this machine, and say which wins.

Times run from host array to host array, once warm, and each result is checked against NumPy's. With
--epilogue, --out-mask or --a-mask the plain product is measured too, to show what the option changes.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from dselect import backends
from dselect.backends.remote import Elsewhere
from dselect.cli import output
from dselect.cli.product_options import add_product_options, add_shape_argument, given_shape, opencl_queues
from dselect.cli.workload import EPILOGUES, Workload, make_workload
from dselect.core.errors import DeviceError, NoResourceError
from dselect.gemm import gemm

BASELINE = "NumPy"
ROUNDS = 3
TURN_SECONDS = 0.05
# OpenBLAS's threads spin for about a tenth of a second after a call, on cores that the next way needs.
PAUSE_SECONDS = 0.12
TIE = 1.05  # smaller differences do not repeat from one run to the next


@dataclass
class Result:
    name: str
    seconds: float = math.inf
    first_seconds: float = math.inf  # includes building the kernel
    gflops: float = 0.0  # of the dense product, whatever is skipped
    speedup: float = 0.0  # over the baseline
    error: float = math.nan  # the largest, relative to the largest element of the result
    problem: str | None = None


def configure(parser: argparse.ArgumentParser) -> None:
    add_shape_argument(parser)
    add_product_options(parser)
    parser.add_argument("--epilogue", choices=EPILOGUES, help="scale, add a bias, and apply this activation")
    for name, where in (("--out-mask", "the result"), ("--a-mask", "a")):
        parser.add_argument(
            name, type=_share, metavar="LIVE", help=f"keep this share of the blocks of {where}"
        )
    parser.add_argument(
        "--mask-block", type=_positive, default=128, metavar="N", help="the side of a block (default: 128)"
    )
    parser.add_argument("--device", metavar="NAME", help="measure only this one of `dselect devices`")
    parser.add_argument(
        "--torch",
        action="store_true",
        help="also measure PyTorch, and so the vendor's library, on its devices",
    )
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    shape = given_shape(args)
    asked = make_workload(shape, args)
    workloads = [asked] if asked.is_plain else [asked.plain(), asked]
    queues = opencl_queues(args.device)
    devices = {**queues, **(backends.torch.resources() if args.torch else {})}
    with output.progress("Measuring", len(workloads) * (1 + ROUNDS)) as advance:
        tables = [(workload, _measure(workload, devices, advance)) for workload in workloads]

    if args.json:
        cases = [
            {
                "case": workload.title,
                "winner": _ranked(results)[0].name,
                "results": list(map(asdict, results)),
            }
            for workload, results in tables
        ]
        output.print_json({**shape._asdict(), "winner": cases[-1]["winner"], "cases": cases})
    else:
        for workload, results in tables:
            _show(workload, results)
        if not queues:
            output.say("No OpenCL device works here: `dselect devices` says why, and how to get one.")
    return int(any(each.error > workload.tolerance for workload, results in tables for each in results))


def _measure(workload: Workload, devices: dict[str, Any], advance: Callable[[], None]) -> list[Result]:
    ways: dict[str, Callable[[], Any]] = {BASELINE: workload.in_numpy}
    resources = devices if workload.is_numpys_own else {"cpu": Elsewhere(), **devices}
    for name, resource in resources.items():
        ways[name] = partial(gemm.run, resource, workload.a, workload.b, **workload.options)

    expected = workload.in_numpy()
    results = [_check(name, way, expected, workload.tolerance) for name, way in ways.items()]
    advance()
    working = [result for result in results if result.problem is None]
    for _ in range(ROUNDS):
        for result in working:
            time.sleep(PAUSE_SECONDS)
            result.seconds = min(result.seconds, _median_seconds(ways[result.name]))
        advance()
    for result in working:
        result.gflops = workload.flops / result.seconds / 1e9
        result.speedup = results[0].seconds / result.seconds
    return results


def _check(name: str, way: Callable[[], Any], expected: Any, tolerance: float) -> Result:
    started = time.perf_counter()
    try:
        product = way()
    except (DeviceError, NoResourceError) as error:
        return Result(name, problem=str(error).splitlines()[0])
    result = Result(name, first_seconds=time.perf_counter() - started)
    worst = float(np.abs(product - expected).max()) / (float(np.abs(expected).max()) or 1.0)
    result.error = math.inf if math.isnan(worst) else worst
    if result.error > tolerance:
        result.problem = f"its result is wrong, by {result.error:.2g} of the largest element"
    return result


def _median_seconds(way: Callable[[], Any]) -> float:
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        started = time.perf_counter()
        way()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _ranked(results: list[Result]) -> list[Result]:
    return sorted((result for result in results if result.problem is None), key=lambda result: result.seconds)


def _show(workload: Workload, results: list[Result]) -> None:
    columns = "Runs on", "Time", "GFLOP/s", "Over NumPy", "First call", "Error"
    ranked = _ranked(results)
    rows = [
        (
            each.name,
            output.duration(each.seconds),
            f"{each.gflops:.1f}",
            f"{each.speedup:.2f}x",
            output.duration(each.first_seconds),
            f"{each.error:.1e}",
        )
        for each in ranked
    ]
    output.table(columns, rows, title=workload.title, right=columns[1:])
    for each in results:
        if each.problem is not None:
            output.say(f"{each.name} was left out: {each.problem}")
    output.say(_verdict(ranked) + "\n", style="bold")


def _verdict(ranked: list[Result]) -> str:
    winner, *others = ranked
    if not others:
        return f"{winner.name} is the only way to run it here."
    rival = others[0] if winner.name == BASELINE else next(each for each in others if each.name == BASELINE)
    ratio = rival.seconds / winner.seconds
    if ratio < TIE:
        return f"{winner.name} and {rival.name} are level ({ratio:.2f}x)."
    return f"{winner.name} wins: {ratio:.2f}x as fast as {rival.name}."


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 1, such as 0.2 or 20%")
    return share
