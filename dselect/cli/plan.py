"""Show the kernel configuration that the heuristic picks for an (M x K) @ (K x N) product, and why.

Nothing is run. Without --arch, the plan is for this machine's first GPU, or else its first OpenCL device.
"""

import argparse
import itertools
from dataclasses import asdict, replace
from typing import Any

from dselect.cli import output
from dselect.cli.product_options import (
    add_product_options,
    add_shape_argument,
    describe,
    given_shape,
    in_words,
    opencl_queues,
)
from dselect.gemm import heuristic
from dselect.gemm.arch import arch_for, cdna_mfma, gpu_cost
from dselect.gemm.arch.criteria import why_lost
from dselect.gemm.config import ArchSpec, GemmConfig, GemmDesc, LayoutInfo
from dselect.gemm.tuning import winners
from dselect.opencl import limits
from dselect.opencl.occupancy import calculate_occupancy

RUNNERS_UP = 5
MFMA_CAVEAT = "The MFMA form is compile-checked only: it has not run on a card with these instructions."


def configure(parser: argparse.ArgumentParser) -> None:
    add_shape_argument(parser)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--arch", metavar="NAME", help=f"plan for one of: {', '.join(limits.KNOWN)}")
    target.add_argument("--device", metavar="NAME", help="plan for this one of `dselect devices`")
    parser.add_argument(
        "--compute-units", type=int, metavar="N", help="in place of the hardware's own number"
    )
    add_product_options(parser)
    parser.add_argument(
        "--mfma", action="store_true", help="use CDNA's matrix instructions (compile-checked)"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--source", action="store_true", help="print the OpenCL C, ready to compile")
    form.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(args: argparse.Namespace) -> int:
    shape = given_shape(args)
    device = None if args.arch is not None else _live_device(args.device)
    hardware = limits.hardware(args.arch if args.arch is not None else device or "generic")
    if args.compute_units is not None:
        hardware = replace(hardware, compute_units=args.compute_units)
    desc = describe(shape, args, hardware)
    arch: ArchSpec = cdna_mfma if args.mfma else arch_for(hardware)

    if args.source:
        from dselect.gemm.device.runner import kernel_source

        print(kernel_source(desc, heuristic.get_best_config(desc, arch)))
        return 0

    ranking = list(itertools.islice(heuristic.ranked_layouts(desc, arch), 1 + RUNNERS_UP))
    stored = winners.stored_config(device, desc) if device else None
    plan = shape._asdict() | _plan(desc, arch, ranking, stored)
    if args.json:
        output.print_json(plan)
    else:
        _show(plan, ranking, stored)
    return 0


def _live_device(name: str | None) -> Any:
    for queue in opencl_queues(name).values():
        return queue.device
    output.say("No OpenCL device works here, so this plan is for a generic GPU; see --arch.", stderr=True)
    return None


def _plan(
    desc: GemmDesc, arch: ArchSpec, ranking: list[LayoutInfo], stored: GemmConfig | None
) -> dict[str, Any]:
    hardware, (winner, *losers) = desc.hardware, ranking
    config = heuristic.configure(desc, arch, winner.layout)
    plan = {
        "arch": hardware.name,
        "family": hardware.family,
        "compute_units": hardware.compute_units,
        **asdict(config),
        **_modelled(winner),
        "groups_per_unit": None,
        "limiter": None,
        "instructions": None,
        "tuned": stored and asdict(stored),
        "caveat": MFMA_CAVEAT if config.kernel == "mfma" else None,
        "runners_up": [
            {
                **asdict(heuristic.configure(desc, arch, loser.layout)),
                **_modelled(loser),
                "why_lost": _why_lost(arch, winner, loser),
            }
            for loser in losers
        ],
    }
    if config.kernel in gpu_cost.STAGES:
        threads = config.threads_m * config.threads_n
        resident = calculate_occupancy(hardware, threads, config.local_bytes, config.registers)
        instructions = gpu_cost.hot_loop(desc, config)._asdict()
        plan.update(groups_per_unit=resident.groups, limiter=resident.limiter, instructions=instructions)
    return plan


def _modelled(info: LayoutInfo) -> dict[str, Any]:
    return {
        "cycles": info.cycles,
        "bound": info.bound,
        "waves": info.waves,
        "last_wave_fill": info.last_wave_fill,
    }


def _why_lost(arch: ArchSpec, winner: LayoutInfo, loser: LayoutInfo) -> str:
    words = "more modelled cycles" + (f", bound by {loser.bound}" if loser.bound else "")
    return why_lost(getattr(arch, "CRITERIA", {words: lambda info: info.cycles}), winner, loser)


def _show(plan: dict[str, Any], ranking: list[LayoutInfo], stored: GemmConfig | None) -> None:
    heading = "{m} x {n} x {k} {dtype} on {arch} ({compute_units} compute units), by the {family} model"
    output.say(heading.format_map(plan), style="bold")
    for label, text in _facts(plan).items():
        output.say(f"  {label:<13} {text}")
    if plan["caveat"]:
        output.say(plan["caveat"], style="yellow")
    if stored:
        output.say(f"`dselect tune` has stored {in_words(stored)}, which gemm tries first.")
    if not plan["runners_up"]:
        return

    output.say()
    rows = [
        (
            in_words(info.layout),
            f"{loser['threads_m']}x{loser['threads_n']}",
            f"{loser['occupancy']:.0%}",
            info.waves,
            f"{info.cycles / plan['cycles'] - 1:+.1%}",
            loser["why_lost"],
        )
        for info, loser in zip(ranking[1:], plan["runners_up"], strict=True)
    ]
    columns = ("runner-up", "threads", "occupancy", "waves", "cycles", "lost for")
    output.table(columns, rows, right=columns[1:-1])


def _facts(plan: dict[str, Any]) -> dict[str, str]:
    is_gpu = plan["instructions"] is not None
    templates = (
        ("kernel", "{kernel}" + (", computing (b.T @ a.T).T" if plan["transposed"] else ""), True),
        ("block", "{block_m} x {block_n}, {block_k} of k at a time", True),
        ("panel", "{panel_n} columns of b packed at a time", plan["panel_n"]),
        ("split", "k is shared among {split_k} work-groups, to fill the device", plan["split_k"] > 1),
        ("threads", "{threads_m} x {threads_n}", is_gpu),
        ("thread tile", "{tile_m} x {tile_n}, in vectors of {vector_width}", True),
        ("registers", "about {registers}", True),
        ("local memory", "{local_bytes} bytes, stages: {stages}", is_gpu),
        (
            "occupancy",
            "{occupancy:.0%}; work-groups per unit: {groups_per_unit}, limited by {limiter}",
            is_gpu,
        ),
        ("waves", "{waves}, the last {last_wave_fill:.0%} full", True),
        ("model", "{cycles:.3g} cycles" + (", bound by {bound}" if plan["bound"] else ""), True),
    )
    facts = {label: template.format_map(plan) for label, template, applies in templates if applies}
    if is_gpu:
        multiply = "matrix instructions" if plan["kernel"] == "mfma" else "multiply-adds"
        facts["hot loop"] = (
            "per thread and k-tile: {global_loads} global loads, {local_writes} local writes, "
            "{local_reads} local reads, {multiply_adds} {multiply}"
        ).format(**plan["instructions"], multiply=multiply)
    return facts
