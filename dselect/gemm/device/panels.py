"""Streams a product that is too large for a device through it, a panel at a time."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dselect.gemm.config import GemmConfig, GemmDesc
from dselect.gemm.device import gpu
from dselect.gemm.product import Product
from dselect.opencl.integers import round_up
from dselect.operations.masks import zero_dead_blocks

LONGEST_AXIS = 2**30  # Kernels index within a panel in 32 bits, padding included.


class PanelShape(NamedTuple):
    batch: int
    rows: int
    columns: int  # Of the result: half of b's, under a gated epilogue.
    depth: int


def shape_of(product: Product) -> PanelShape:
    batch, rows, columns = product.out.shape
    return PanelShape(batch, rows, columns, product.a.shape[2])


def buffer_bytes(shape: PanelShape, desc: GemmDesc, config: GemmConfig) -> tuple[int, int, int]:
    """The most that a launcher allocates for a, for b and for the sums: padded, and never in float16."""
    on_cpu = config.kernel.startswith("cpu")
    units = (config.tile_m, config.tile_n, 16) if on_cpu else (config.block_m, config.block_n, config.block_k)
    sizes = shape.rows, shape.columns * (1 + desc.gated), shape.depth
    m, n, k = map(round_up, sizes, units)
    item_bytes = shape.batch * desc.accumulator_bytes
    splits = min(config.split_k, k // units[2]) if on_cpu else gpu.splits(k, config)
    return item_bytes * m * k, item_bytes * k * n, item_bytes * splits * sizes[0] * sizes[1]


@functools.lru_cache(maxsize=1024)
def largest_panel(whole: PanelShape, desc: GemmDesc, config: GemmConfig, limit_bytes: int) -> PanelShape:
    """Halve `whole` until every buffer fits. The depth goes last, since its parts must be added up."""
    batch, rows, columns, depth = (min(size, LONGEST_AXIS) for size in whole)
    while True:
        shape = PanelShape(batch, rows, columns, depth)
        a_bytes, b_bytes, sums_bytes = buffer_bytes(shape, desc, config)
        if max(a_bytes, b_bytes, sums_bytes) <= limit_bytes:
            return shape
        a_fits, b_fits = a_bytes <= limit_bytes, b_bytes <= limit_bytes
        if batch > 1:
            batch = _half(batch, 1)
        elif (not a_fits and rows > config.block_m) or (a_fits and b_fits and rows > columns):
            rows = _half(rows, desc.mask_block, config.block_m)
        elif (not b_fits and columns > config.block_n) or (a_fits and b_fits and columns > 1):
            columns = _half(columns, desc.mask_block, config.block_n)
        elif depth > 1:
            depth = _half(depth, desc.mask_block, config.block_k)
        else:
            raise MemoryError(f"no panel of this product fits in {limit_bytes} bytes on {desc.hardware.name}")


def stream(product: Product, panel: PanelShape, multiply: Callable[[Product], object]) -> int:
    """Have `multiply` compute `product` in panels no larger than `panel`. Returns how many there were."""
    cuts = [_cuts(size, step) for size, step in zip(shape_of(product), panel, strict=True)]
    for batches, rows, columns in itertools.product(*cuts[:3]):
        part = product.panel(rows, columns, batches)
        if len(cuts[3]) == 1:
            multiply(part)
        else:
            _sum_over_depth(part, cuts[3], multiply)
    return math.prod(map(len, cuts))


def _sum_over_depth(product: Product, cuts: list[slice], multiply: Callable[[Product], object]) -> None:
    """For a depth so great that one block's rows do not fit. The result is tiny, so NumPy finishes it."""
    real = np.promote_types(product.dtype, np.float32)
    sums = np.zeros((product.batch, product.m, product.n), real)
    for cut in cuts:
        a, b = np.asarray(product.a[..., cut], real), np.asarray(product.b[:, cut], real)
        part = Product(a, b, np.empty_like(sums))
        if product.a_mask is not None:
            block = math.gcd(product.mask_block, cut.start)
            rows, columns = np.arange(0, product.m, block), np.arange(cut.start, cut.stop, block)
            mask = product.a_mask[np.ix_(rows // product.mask_block, columns // product.mask_block)]
            part = replace(part, a_mask=mask, mask_block=block)
        multiply(part)
        with np.errstate(all="ignore"):  # As silent about overflow as the kernels are.
            sums += part.out

    with np.errstate(all="ignore"):
        sums *= product.alpha
        if product.c is not None:
            sums += product.beta * np.asarray(product.c, real)
        result = (product.epilogue(sums) if product.epilogue else sums).astype(product.out.dtype)
    if product.out_mask is not None:
        zero_dead_blocks(result, product.out_mask, product.mask_block)
    product.out[...] = result


def _cuts(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _half(size: int, *units: int) -> int:
    """About half, in whole blocks of the first of `units` that `size` has several of."""
    unit = next((unit for unit in units if 0 < unit < size), 1)
    return round_up(size, 2 * unit) // 2
