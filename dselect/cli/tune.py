"""Measure the heuristic's best few kernel configurations for each product, and store the fastest.

Every result is checked. Programs that start afterwards use the winner in gemm and matmul, for products of
that shape and type on that device. A shape is M N K or M,N,K. A file has a header with columns m, n and k,
and may have batch and dtype.
"""

import argparse
import itertools
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from dselect.cli import output
from dselect.cli.product_options import add_product_options, describe, in_words, opencl_queues, with_options
from dselect.cli.shapes import read_shapes
from dselect.gemm import heuristic
from dselect.gemm.config import GemmConfig, GemmDesc
from dselect.gemm.device import runner
from dselect.gemm.tuning import winners
from dselect.gemm.tuning.trials import check_memory, measure, sample_product
from dselect.opencl.integers import whole_number

if TYPE_CHECKING:
    import pyopencl as cl

# Square products, then a small and a large batch through a dense layer.
DEFAULT_SHAPES = ("512,512,512", "1024,1024,1024", "2048,2048,2048", "64,1024,1024", "256,4096,1024")
DEFAULT_CANDIDATES = 6
EXIT_NO_WINNER = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        metavar="SHAPE|FILE",
        help=f"shapes or CSV files (default: {' '.join(DEFAULT_SHAPES)})",
    )
    parser.add_argument("--device", metavar="NAME", help="only this one of `dselect devices` (default: all)")
    parser.add_argument(
        "--candidates",
        type=int,
        default=DEFAULT_CANDIDATES,
        metavar="N",
        help=f"configurations to measure for each shape (default: {DEFAULT_CANDIDATES})",
    )
    add_product_options(parser)
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    overridden = [column for column in ("batch", "dtype") if getattr(args, column) is not None]
    shapes = [with_options(shape, args) for shape in read_shapes(args.shapes or DEFAULT_SHAPES, overridden)]
    whole_number("--candidates", args.candidates)
    jobs = [
        (name, queue, shape, describe(shape, args, queue.device))
        for name, queue, dtypes in _capable_queues(args.device, {shape.product_dtype for shape in shapes})
        for shape in shapes
        if shape.product_dtype in dtypes
    ]
    for *_, desc in jobs:  # Before hours are spent on the others.
        check_memory(desc)

    results = []
    for number, (name, queue, shape, desc) in enumerate(jobs, 1):
        words = f"{_batch_of(shape.batch)}{shape.m} x {shape.n} x {shape.k} {shape.dtype}"
        title = f"[{number}/{len(jobs)}] {words} on {name}"
        results.append({"device": name, **shape._asdict(), **_tune(title, queue, desc, args.candidates)})

    if args.json:
        output.print_json(results)
    else:
        _show(results)
    return 0 if all(result["config"] for result in results) else EXIT_NO_WINNER


def _capable_queues(only: str | None, dtypes: set[str]) -> "list[tuple[str, cl.CommandQueue, set[str]]]":
    """Each device, with those of the dtypes that it can multiply."""
    queues = [(name, queue, set(dtypes)) for name, queue in opencl_queues(only).items()]
    if not queues:
        raise ValueError("there is no OpenCL device to tune; `dselect devices` says why")
    for dtype in sorted(dtypes):
        for name, queue, possible in queues:
            if reason := runner.refusal(queue.device, np.dtype(dtype), None):
                output.say(f"leaving out {name} for {dtype}: {reason}", stderr=True)
                possible.remove(dtype)
        if not any(dtype in possible for *_, possible in queues):
            raise ValueError(f"no OpenCL device here can multiply {dtype}")
    return queues


def _tune(title: str, queue: "cl.CommandQueue", desc: GemmDesc, candidates: int) -> dict[str, Any]:
    """Measure one product and store its winner at once, so that Ctrl-C loses nothing that was finished."""
    product = sample_product(desc)
    desc = runner.describe(queue.device, product)  # As gemm will see it: a single row is never "transposed".
    configs = list(itertools.islice(heuristic.ranked_configs(desc), candidates))
    with output.progress(title, len(configs)) as advance:
        trials = measure(queue, product, configs, advance)
    for trial in trials:
        if trial.discarded:
            output.say(f"  discarded {in_words(trial.config)}: {trial.discarded}", stderr=True)

    result: dict[str, Any] = {"config": None}
    if sound := [trial for trial in trials if not trial.discarded]:
        winner = min(sound, key=lambda trial: trial.seconds)
        result.update(
            config=asdict(winner.config),
            seconds=winner.seconds,
            gflops=2e-9 * desc.batch * desc.m * desc.n * desc.k / winner.seconds,
            speedup=sound[0].seconds / winner.seconds,
            store=str(winners.save_config(queue.device, desc, winner.config, winner.seconds)),
        )
    return {**result, "trials": [asdict(trial) for trial in trials]}


def _show(results: list[dict[str, Any]]) -> None:
    rows = []
    for result in results:
        outcome = ["none was right; nothing stored", "", "", ""]
        if result["config"]:
            outcome = [
                in_words(GemmConfig(**result["config"])),
                output.duration(result["seconds"]),
                f"{result['gflops']:.1f}",
                f"{result['speedup']:.2f}x",
            ]
        shape = _batch_of(result["batch"]) + "{m}x{n}x{k} {dtype}".format_map(result)
        rows.append([result["device"], shape, *outcome])
    columns = ("device", "shape", "winner", "time", "GFLOP/s", "over the plan")
    output.table(columns, rows, right=columns[3:])
    for path in {result["store"] for result in results if result["config"]}:
        output.say(f"Stored in {path}")


def _batch_of(batch: int) -> str:
    return f"{batch} of " if batch > 1 else ""
