"""Measure the heuristic's best few configurations on a live device, and check what they compute."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from dselect.core.errors import DeviceError
from dselect.data import resident
from dselect.fusion.views import Array
from dselect.gemm.config import GemmConfig, GemmDesc
from dselect.gemm.device import runner
from dselect.gemm.product import Product
from dselect.operations import dtypes
from dselect.operations.memory import memory_bytes

ROUNDS = 3  # The configurations take turns, so that a passing disturbance cannot pick the winner.
TURN_SECONDS = 0.03

# A configuration that much slower than the best gets no further turns, if its call is too long to blame on a
# disturbance, such as OpenBLAS's threads spinning after the reference product.
HOPELESS_RATIO = 2.0
HOPELESS_SECONDS = 0.25


@dataclass
class Trial:
    config: GemmConfig
    seconds: float = math.inf  # Its fastest call, host array to host array.
    discarded: str | None = None  # Why it cannot win.


def check_memory(desc: GemmDesc) -> None:
    """Refuse a product that `measure` could only run by exhausting this machine's memory."""
    # The operands, then the same again for NumPy's reference or the kernel's packed copies.
    elements = desc.batch * (desc.m * desc.k + desc.k * desc.n + desc.m * desc.n)
    needed = elements * (desc.dtype.itemsize + desc.accumulator_bytes)
    if needed > (have := memory_bytes()):
        raise MemoryError(
            f"tuning {desc.m} x {desc.n} x {desc.k} needs {needed / 2**30:,.1f} GiB, "
            f"over the limit of this machine's memory, {have / 2**30:,.1f} GiB"
        )


def sample_product(desc: GemmDesc) -> Product:
    """Operands of small whole numbers. Their sums are exact in any order, so a check needs no tolerance."""
    random = np.random.default_rng(0)
    values = np.array([-2, -1, 1, 2], dtypes.named("bfloat16") if desc.a_bfloat16 else desc.dtype)

    def operand(rows: int, columns: int, transposed: bool) -> Array:
        shape = (desc.batch, columns, rows) if transposed else (desc.batch, rows, columns)
        array: Array = values[random.integers(len(values), size=shape, dtype=np.uint8)]
        return array.swapaxes(1, 2) if transposed else array

    a, b = operand(desc.m, desc.k, desc.a_transposed), operand(desc.k, desc.n, desc.b_transposed)
    out = np.empty((desc.batch, desc.m, desc.n), desc.dtype)
    if desc.b_resident:
        weights = resident(b)
        return Product(a, weights.get(), out, b_resident=weights)
    return Product(a, b, out)


def measure(
    queue: cl.CommandQueue, product: Product, configs: Sequence[GemmConfig], on_checked: Callable[[], object]
) -> list[Trial]:
    """One trial per configuration, in order. `on_checked` is called after each has been built and checked."""
    accumulator = np.promote_types(product.dtype, np.float32)
    expected = np.matmul(product.a, product.b, dtype=accumulator).astype(product.dtype, copy=False)

    trials = [Trial(config) for config in configs]
    for trial in trials:
        _take_turn(queue, product, expected, trial, seconds=0)
        trial.seconds = math.inf  # That was the build.
        on_checked()
    for _ in range(ROUNDS):
        best = min(trial.seconds for trial in trials)
        for trial in trials:
            if not trial.discarded and trial.seconds <= max(HOPELESS_RATIO * best, HOPELESS_SECONDS):
                _take_turn(queue, product, expected, trial, seconds=TURN_SECONDS)
    return trials


def _take_turn(
    queue: cl.CommandQueue, product: Product, expected: Array, trial: Trial, *, seconds: float
) -> None:
    """Call the kernel for `seconds`, and at least once. Each turn is checked: races come and go."""
    product.out.fill(np.nan)  # Or what the last kernel wrote would cover for this one.
    deadline = time.perf_counter() + seconds
    try:
        while True:
            start = time.perf_counter()
            runner.multiply(queue, product, trial.config)
            end = time.perf_counter()
            trial.seconds = min(trial.seconds, end - start)
            if end >= deadline:
                break
    except (cl.Error, DeviceError, MemoryError, RuntimeError, ValueError) as error:
        trial.discarded = f"failed: {error}"
    else:
        if wrong := np.count_nonzero(product.out != expected):
            trial.discarded = f"wrong result in {wrong} of {expected.size} elements"
    if trial.discarded:
        trial.seconds = math.inf
