"""Checks and times the GPU kernel on a real device, beside CLBlast where `pyclblast` is installed.

    python benchmarks/gpu_gemm.py [M,N,K ...] [--device TEXT] [--dtype T] [--arch NAME] [--mfma]

With `--arch`, that architecture's plan runs on any device, a processor too; the times then say nothing about
a GPU. For the vendor's library, see check_gpu.py.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
from harness import Figure, describe_machine, interleaved, print_figures, print_table

import dselect as ds
from dselect.gemm import GemmConfig, GemmDesc, gemm, get_best_config, hardware
from dselect.gemm.arch import cdna_mfma
from dselect.gemm.device import gpu

SHAPES = ("1024,1024,1024", "4096,4096,4096", "1000,3001,777", "16,4096,4096", "64,64,65536")
Array = np.ndarray


@dataclass(frozen=True)
class Contestant:
    host_to_host: Callable[[], Array]
    on_device: Callable[[], object] | None = None  # With operands and result on the device; waits.


def ours(queue: cl.CommandQueue, a: Array, b: Array, config: GemmConfig) -> Contestant:
    return Contestant(lambda: gemm.run(queue, a, b, config=config))


def our_device_seconds(contestant: Contestant) -> float:
    """The profiled time of all our kernels, packing included, for the product in one slice."""
    events, enqueue = [], cl.enqueue_nd_range_kernel

    def record(*args, **kwargs):
        events.append(enqueue(*args, **kwargs))
        return events[-1]

    times = []
    with mock.patch.object(cl, "enqueue_nd_range_kernel", record), mock.patch.object(gpu, "MOST_SLICES", 1):
        for _ in range(3):
            events.clear()
            contestant.host_to_host()
            times.append(1e-9 * sum(event.profile.end - event.profile.start for event in events))
    return statistics.median(times)


def clblast(queue: cl.CommandQueue, a: Array, b: Array) -> Contestant:
    import pyclblast

    (m, k), n = a.shape, b.shape[1]
    on_a, on_b = cl_array.to_device(queue, a), cl_array.to_device(queue, b)
    on_out = cl_array.zeros(queue, (m, n), a.dtype)

    def on_device() -> None:
        pyclblast.gemm(queue, m, n, k, on_a, on_b, on_out, a_ld=k, b_ld=n, c_ld=n)
        queue.finish()

    def host_to_host() -> Array:
        on_a.set(a)
        on_b.set(b)
        on_device()
        return on_out.get()

    return Contestant(host_to_host, on_device)


def has_clblast(device: cl.Device, dtype: str) -> bool:
    is_installed = importlib.util.find_spec("pyclblast") is not None
    return is_installed and (dtype != "float16" or "cl_khr_fp16" in device.extensions)


def error(result: Array, a: Array, b: Array) -> float:
    """The worst error against float64, in units of what rounding may explain. Above 1 is wrong."""
    exact = a.astype("float64") @ b.astype("float64")
    summing = np.finfo(np.promote_types(a.dtype, "float32")).eps * np.sqrt(a.shape[1])
    allowed = 4 * (summing + np.finfo(a.dtype).eps) * max(abs(exact).max(), np.sqrt(a.shape[1]))
    return float(np.nan_to_num(abs(result - exact).max() / allowed, nan=np.inf))


def operands(m: int, n: int, k: int, dtype: str) -> tuple[Array, Array]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((m, k)).astype(dtype), rng.standard_normal((k, n)).astype(dtype)


def worst_edge_error(queue: cl.CommandQueue, config: GemmConfig, dtype: str) -> float:
    """Over one to seven k-tiles with ragged edges, which reach every path of the pipeline."""
    shapes = [
        (config.block_m + 3, config.block_n + 5, tiles * config.block_k - 1 or 1) for tiles in range(1, 8)
    ]
    pairs = [operands(*shape, dtype) for shape in shapes]
    return max(error(gemm.run(queue, a, b, config=config), a, b) for a, b in pairs)


def choose_queue(args: argparse.Namespace) -> cl.CommandQueue:
    queues = [resource for resource in ds.discover().values() if isinstance(resource, cl.CommandQueue)]
    queues = [queue for queue in queues if args.device.lower() in queue.device.name.lower()]
    gpus = [queue for queue in queues if hardware(queue.device).family != "cpu"]
    if not (gpus or (args.arch and queues)):
        sys.exit("no such GPU: see `dselect devices`, or pass --arch sm_90 to run that plan on a processor")
    return (gpus or queues)[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="M,N,K")
    parser.add_argument("--device", default="", help="part of the device's name")
    parser.add_argument("--dtype", default="float32", choices=("float16", "float32", "float64"))
    parser.add_argument("--arch", help="plan for this architecture, not for the device")
    parser.add_argument("--mfma", action="store_true", help="use CDNA's matrix instructions")
    args = parser.parse_args()
    queue = choose_queue(args)
    print(f"{describe_machine()}\n{queue.device.name}, driver {queue.device.driver_version}\n")

    rows, worst = [], 0.0
    for shape in args.shapes:
        m, n, k = map(int, shape.split(","))
        desc = GemmDesc(m, n, k, args.dtype, args.arch or queue.device)
        config = get_best_config(desc, cdna_mfma if args.mfma else None)
        a, b = operands(m, n, k, args.dtype)
        field = {"ours": ours(queue, a, b, config)}
        if has_clblast(queue.device, args.dtype):
            field["CLBlast"] = clblast(queue, a, b)

        errors = {name: error(contestant.host_to_host(), a, b) for name, contestant in field.items()}
        worst = max(worst, errors["ours"], worst_edge_error(queue, config, args.dtype))
        host = interleaved({name: contestant.host_to_host for name, contestant in field.items()})
        device = interleaved({name: c.on_device for name, c in field.items() if c.on_device})
        device["ours"] = our_device_seconds(field["ours"])
        for name in field:
            plan = f" ({config.kernel} {config.block_m}x{config.block_n}x{config.block_k})" * (name == "ours")
            speeds = [
                f"{2e-9 * m * n * k / seconds[name]:.0f} ({seconds['ours'] / seconds[name]:.2f}x)"
                for seconds in (device, host)
            ]
            rows.append((f"{m}x{n}x{k}", name + plan, *speeds, f"{errors[name]:.2f}"))

    print_table(("Product", "Library", "GFLOP/s on the device", "GFLOP/s host to host", "Error"), rows)
    right = print_figures([Figure("Our worst error, over what rounding may explain", worst, at_most=1)])
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
