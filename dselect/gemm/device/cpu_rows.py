"""Runs a prologue, the product and a reducing epilogue in one pass of the CPU kernel.

A unit of work then has whole rows, so each one reads all of `b`. Where that costs more than separate passes
do, as with few rows beside a large `b`, rowwise.py runs the product instead.
"""

import math
from dataclasses import replace

import numpy as np
import pyopencl as cl

from dselect.core.context import note
from dselect.fusion import IDENTITY
from dselect.fusion.known_answer import Adjust, mismatches
from dselect.fusion.views import Array
from dselect.gemm.arch import cpu as arch
from dselect.gemm.config import GemmConfig
from dselect.gemm.device import cpu, runner
from dselect.gemm.heuristic import configure
from dselect.gemm.product import Product
from dselect.opencl import checks
from dselect.opencl.integers import MAX_SIZE
from dselect.opencl.programs import BuildError
from dselect.opencl.workspace import workspace
from dselect.operations.dtypes import FLOAT32, is_bfloat16


def multiply(queue: cl.CommandQueue, product: Product) -> cpu.Launch | None:
    """Fill `product.out` and return the launch that did, or else do nothing."""
    if (config := config_for(queue, product)) is None:
        return None
    launch, suspensions = cpu.prepare(queue, product, config), workspace(queue).suspensions
    if reason := suspensions.sit_out(launch.source):
        note(f"passed over the kernel for whole rows: {reason}")
        return None
    try:
        checks.require(queue, launch.source, _check, product, config)
        launch(queue, product)
    except (BuildError, cl.Error, MemoryError) as error:  # Separate passes have more ways to recover.
        reason = str(error).partition("\n")[0]
        suspensions.suspend(launch.source, reason)
        note(f"passed over the kernel for whole rows: {reason}")
        return None
    suspensions.lift(launch.source)
    note(f"ran {runner.summary(config)}")
    return launch


def config_for(queue: cl.CommandQueue, product: Product) -> GemmConfig | None:
    space, dtype = workspace(queue), product.dtype
    has_prologue, reduces = product.prologue is not None, (product.epilogue or IDENTITY).reduces
    if space.hardware.family != "cpu" or not (has_prologue or reduces) or max(product.b.shape) > MAX_SIZE:
        return None
    reads_a = product.a.dtype == dtype or (is_bfloat16(product.a.dtype) and dtype == FLOAT32)
    if not reads_a or product.out.dtype not in (np.float16, np.promote_types(dtype, FLOAT32)):
        return None
    desc = runner.describe(space.device, product)
    layout = arch.whole_row_layout(desc, cpu.workers(space, product), has_prologue, reduces)
    return None if layout is None else configure(desc, arch, layout)


def _check(queue: cl.CommandQueue, like: Product, config: GemmConfig) -> None:
    """Several units, passes and panels, all ragged."""
    m, n, k = 4 * config.tile_m + 3, max(2 * config.tile_n, 172) + 6, 171
    config = replace(config, block_m=3 * config.tile_m, block_n=n, block_k=96, panel_n=config.tile_n)
    prologue = like.prologue and like.prologue.sample((1, m, k))
    epilogue = like.epilogue and like.epilogue.sample((1, m, n))
    a, b = (
        checks.small_integers((1, m, k), like.a.dtype, 1),
        checks.small_integers((1, k, n), like.b.dtype, 2),
    )
    alpha = 0.5 ** math.ceil(math.log2(k) / 2 + 1)  # Sums near 1, where an epilogue hides no error.
    if prologue:
        # Its values are not exact, so each column of b picks just one. They come from positive numbers, which
        # leave a root or a logarithm more than NaN.
        a = (np.random.default_rng(1).integers(1, 48, a.shape) / 16).astype(a.dtype)
        b[0, np.arange(k)[:, None] != np.arange(n) % k], alpha = 0, 1.0
    out = np.full((1, m, (epilogue or IDENTITY).result_columns(n)), np.finfo(np.float16).max, like.out.dtype)
    sample = Product(a, b, out, alpha, epilogue=epilogue, prologue=prologue, threads=like.threads)
    cpu.prepare(queue, sample, config)(queue, sample)

    def answer(adjust: Adjust) -> Array:
        rows = prologue.run_adjusted(a, adjust) if prologue else a
        z = alpha * np.einsum("bmk,bkn->bmn", rows.astype(float), b.astype(float))
        return (epilogue or IDENTITY).run_adjusted(z, adjust)

    checks.expect_no(mismatches(answer, out))
