"""The small, exact products that a launch's program must get right before it serves a user."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from dselect.data import Resident
from dselect.fusion import IDENTITY
from dselect.fusion.views import Array
from dselect.gemm.config import GemmConfig
from dselect.gemm.device import cpu, gpu
from dselect.gemm.product import Product
from dselect.opencl import checks
from dselect.opencl.integers import ceil_div
from dselect.operations.masks import Mask

Launch = cpu.Launch | gpu.Launch
Prepare = Callable[[cl.CommandQueue, Product, GemmConfig], Launch]


class Traits(NamedTuple):
    """What decides the programs that a product runs and its way through them, besides its sizes."""

    a_dtype: np.dtype[Any]
    b_dtype: np.dtype[Any]
    a_transposed: bool
    b_transposed: bool
    a_resident: bool
    b_resident: bool
    a_mask: bool
    out_mask: bool
    has_c: bool
    is_scaled: bool
    is_split: bool


def require(queue: cl.CommandQueue, product: Product, launch: Launch, prepare: Prepare) -> None:
    """Raise `WrongAnswerError` unless `launch`'s program gets products like this one right."""
    a, b, config = product.a, product.b, launch.config
    traits = Traits(
        a_dtype=a.dtype,
        b_dtype=b.dtype,
        a_transposed=a.strides[1] == a.itemsize != a.strides[2],
        b_transposed=b.strides[1] == b.itemsize != b.strides[2],
        a_resident=product.a_resident is not None,
        b_resident=product.b_resident is not None,
        a_mask=product.a_mask is not None,
        out_mask=product.out_mask is not None,
        has_c=product.c is not None,
        is_scaled=product.alpha != 1 or product.epilogue is not None,
        is_split=(config.split_k if isinstance(launch, cpu.Launch) else gpu.splits(product.k, config)) > 1,
    )
    checks.require(
        queue, (launch.source, config.transposed, traits), _check, product, traits, config, prepare
    )


def _check(
    queue: cl.CommandQueue, like: Product, traits: Traits, config: GemmConfig, prepare: Prepare
) -> None:
    config = replace(config, split_k=1 + traits.is_split)
    if config.kernel in cpu.FORMS:  # Its blocks are no part of the program, and are too large for a check.
        config = replace(config, block_m=6 * config.tile_m, block_n=2 * config.tile_n, block_k=96)
    for shape in _shapes(config):
        sample = _sample(like, traits, *shape)
        prepare(queue, sample, config)(queue, sample)
        checks.expect_no(_mismatches(sample))


def _shapes(config: GemmConfig) -> list[tuple[int, int, int, int]]:
    """Batch, m, n and k. All edges are ragged, and the depths end in the main loop's odd and even tails."""
    m, n, k = config.block_m, config.block_n, config.block_k * config.split_k
    if config.kernel in cpu.FORMS:
        m, n = (n, m) if config.transposed else (m, n)
        return [(1, m + 3, n + 5, 2 * k + 75), (2, 1, n + 1, 6)]
    return [(1, m + 1, n + 1, 7 * k - 1), (2, 3, 5, 6 * k)]


def _sample(like: Product, traits: Traits, batch: int, m: int, n: int, k: int) -> Product:
    sides = 1 + like.gated
    n_out = ceil_div(n, sides)
    n = n_out * sides
    a = _operand((batch, m, k), traits.a_dtype, traits.a_transposed, seed=1)
    b = _operand((batch, k, n), traits.b_dtype, traits.b_transposed, seed=2)
    block = max(2, k // 14)
    return Product(
        a,
        b,
        np.full((batch, m, n_out), np.finfo(np.float16).max, like.out.dtype),
        # A power of two that brings the sums near 1, where an epilogue such as tanh hides no error.
        alpha=0.5 ** math.ceil(math.log2(k) / 2 + 1) if traits.is_scaled else 1.0,
        beta=0.5 * traits.has_c,
        c=checks.small_integers((batch, m, n), like.dtype, seed=3) if traits.has_c else None,
        epilogue=like.epilogue and like.epilogue.sample((batch, m, n)),
        a_mask=_mask(m, k, block) if traits.a_mask else None,
        out_mask=_mask(m, n_out, block) if traits.out_mask else None,
        mask_block=block,
        a_resident=Resident.wrap(a) if traits.a_resident else None,
        b_resident=Resident.wrap(b) if traits.b_resident else None,
        threads=like.threads,
    )


def _operand(shape: tuple[int, int, int], dtype: np.dtype[Any], transposed: bool, seed: int) -> Array:
    values = checks.small_integers(shape, dtype, seed)
    return values.mT.copy().mT if transposed else values


def _mask(rows: int, columns: int, block: int) -> Mask:
    """One block in three is dead."""
    return np.asarray(np.add.outer(range(0, rows, block), range(0, columns, block)) // block % 3 != 1)


def _mismatches(sample: Product) -> Mask:
    a = np.where(_live(sample.a_mask, sample.mask_block, sample.a), sample.a.astype(float), 0)
    z = sample.alpha * np.einsum("bmk,bkn->bmn", a, sample.b.astype(float))  # BLAS would wake its threads.
    if sample.c is not None:
        z += sample.beta * sample.c
    wrong = (sample.epilogue or IDENTITY).mismatches(z, sample.out)
    return np.where(_live(sample.out_mask, sample.mask_block, sample.out), wrong, sample.out != 0)


def _live(mask: Mask | None, block: int, array: Array) -> Mask | bool:
    return mask is None or mask[np.ix_(*(np.arange(size) // block for size in array.shape[1:]))]
