"""The options that `plan`, `tune` and `compare` share: what kind of product, and on which device."""

import argparse
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from dselect.backends.discovery import discover
from dselect.cli.sizes import Shape, dtype_name, typed_shapes
from dselect.gemm.config import GemmConfig, GemmDesc, Layout
from dselect.opencl.integers import whole_number
from dselect.opencl.limits import Hardware

if TYPE_CHECKING:
    import pyopencl as cl


def add_shape_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", nargs="+", metavar="SIZE", help="M N K or M,N,K: a is M x K, and b is K x N")


def given_shape(args: argparse.Namespace) -> Shape:
    """The one product that the command line describes."""
    shape, *others = typed_shapes(args.shape)
    if others:
        raise ValueError(f"{1 + len(others)} shapes were given, and this command takes one")
    return with_options(shape, args)


def add_product_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", type=_dtype, metavar="TYPE", help="float16, bfloat16, float32 (the default) or float64"
    )
    parser.add_argument("--batch", type=int, metavar="N", help="products in one call (default: 1)")
    parser.add_argument("--transpose-a", action="store_true", help="a is a transposed view, as in x.T @ y")
    parser.add_argument("--transpose-b", action="store_true", help="b is a transposed view, as in x @ w.T")
    parser.add_argument("--resident", action="store_true", help="b is resident(w), and so packed only once")


def with_options(shape: Shape, args: argparse.Namespace) -> Shape:
    """An option goes before a file's column, and that before the default."""
    batch = shape.batch if args.batch is None else whole_number("--batch", args.batch)
    return shape._replace(batch=batch, dtype=args.dtype or shape.dtype)


def describe(shape: Shape, args: argparse.Namespace, hardware: "Hardware | cl.Device") -> GemmDesc:
    return GemmDesc(
        shape.m,
        shape.n,
        shape.k,
        shape.product_dtype,
        hardware,
        batch=shape.batch,
        a_transposed=args.transpose_a,
        b_transposed=args.transpose_b,
        a_bfloat16=shape.dtype == "bfloat16",
        b_bfloat16=shape.dtype == "bfloat16",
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


def _dtype(text: str) -> str:
    try:
        return dtype_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
