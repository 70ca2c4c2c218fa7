"""The options that `plan` and `tune` share: what kind of product, and on which device."""

import argparse
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from dselect.backends.discovery import discover
from dselect.gemm.config import GemmConfig, GemmDesc, Hardware, Layout

if TYPE_CHECKING:
    import pyopencl as cl

_DTYPES = {"fp16": "float16", "fp32": "float32", "fp64": "float64", "half": "float16", "double": "float64"}


def add_product_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        type=lambda name: _DTYPES.get(name, name),
        choices=("float16", "float32", "float64"),
        default="float32",
        help="the operands' type (default: float32)",
    )
    parser.add_argument("--batch", type=int, default=1, metavar="N", help="products in one call (default: 1)")
    parser.add_argument("--transpose-a", action="store_true", help="a is a transposed view, as in x.T @ y")
    parser.add_argument("--transpose-b", action="store_true", help="b is a transposed view, as in x @ w.T")
    parser.add_argument("--resident", action="store_true", help="b is resident(w), and so packed only once")


def describe(args: argparse.Namespace, m: int, n: int, k: int, hardware: "Hardware | cl.Device") -> GemmDesc:
    return GemmDesc(
        m,
        n,
        k,
        args.dtype,
        hardware,
        batch=args.batch,
        a_transposed=args.transpose_a,
        b_transposed=args.transpose_b,
        b_resident=args.resident,
    )


def opencl_queues(only: str | None) -> "dict[str, cl.CommandQueue]":
    """This machine's OpenCL queues by name, GPUs first; or just the one called `only`."""
    queues = {}
    for name, resource in sorted(discover().items(), key=lambda item: not item[0].startswith("gpu")):
        if isinstance(resource, Executor):
            resource.shutdown()
        else:
            queues[name] = resource
    if only is None:
        return queues
    if only not in queues:
        choices = f"choose from {', '.join(queues)}" if queues else "`dselect devices` says why none works"
        raise ValueError(f"there is no OpenCL device called {only!r}; {choices}")
    return {only: queues[only]}


def in_words(layout: Layout | GemmConfig) -> str:
    """One line that tells a layout from every other."""
    details = {
        f"k split {layout.split_k} ways": layout.split_k > 1,
        f"panel {layout.panel_n}": layout.panel_n > 0,
        "transposed": layout.transposed,
    }
    block = f"{layout.kernel} {layout.block_m}x{layout.block_n}x{layout.block_k}"
    return ", ".join([block, f"tile {layout.tile_m}x{layout.tile_n}", *filter(details.get, details)])
