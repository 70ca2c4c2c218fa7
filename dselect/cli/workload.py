"""The random products that `dselect compare` measures, and how one would write each in NumPy alone."""

from __future__ import annotations

import argparse
import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from dselect.cli import output
from dselect.cli.sizes import Shape
from dselect.data import Resident, resident
from dselect.fusion.views import Array
from dselect.operations.dtypes import named, widened
from dselect.operations.masks import Mask, mask_shape
from dselect.operations.memory import memory_bytes

# The operands, and the results and temporaries of the ways that are compared, in copies of each.
OPERAND_COPIES = 3
RESULT_COPIES = 6


def _silu(x: Any) -> Any:
    return x / (1 + np.exp(-x))


def _swiglu(x: Any) -> Any:
    gate, up = np.split(x, 2, axis=-1)
    return _silu(gate) * up


EPILOGUES = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "silu": _silu,
    "swiglu": _swiglu,
}


@dataclass(frozen=True)
class Workload:
    shape_in_words: str
    a: Array
    b: Array | Resident
    options: dict[str, Any] = field(default_factory=dict)  # of gemm
    options_in_words: tuple[str, ...] = ()
    masked_a: Array | None = None
    live_results: Mask | None = None

    @property
    def title(self) -> str:
        return ", ".join((self.shape_in_words, *self.options_in_words))

    @property
    def flops(self) -> int:
        return 2 * self.a.size * self.b.shape[-1]

    @property
    def is_plain(self) -> bool:
        return not self.options

    @property
    def is_numpys_own(self) -> bool:
        """Whether gemm on the CPU would only call `numpy.matmul`."""
        return self.is_plain and self.a.itemsize > 2

    @property
    def tolerance(self) -> float:
        """Rounding grows with the root of the depth of the sum, except in float16, which sums in float32."""
        growth = 1.0 if self.a.dtype == np.float16 else math.sqrt(self.a.shape[-1])
        return 16 * growth * float(np.finfo(widened(self.a.dtype)).eps)

    def plain(self) -> Workload:
        return Workload(self.shape_in_words, self.a, self.b)

    def in_numpy(self) -> Array:
        """NumPy at its best: float16 goes through float32, and masks are expanded beforehand."""
        wide = np.promote_types(self.a.dtype, np.float32)
        a = self.a if self.masked_a is None else self.masked_a
        z: Array = np.asarray(a, wide) @ np.asarray(self.b, wide)
        if "epilogue" in self.options:
            z = self.options["epilogue"](z)
        if self.live_results is not None:
            z *= self.live_results
        return z.astype(widened(self.a.dtype), copy=False)


def make_workload(shape: Shape, args: argparse.Namespace) -> Workload:
    (m, n, k, batch, _), dtype, block = shape, named(shape.dtype), args.mask_block
    _check(shape, args.epilogue)
    generator = np.random.default_rng(0)

    def normal(rows: int, columns: int, scale: float, transposed: bool) -> Array:
        shape = (batch,) * (batch > 1) + ((columns, rows) if transposed else (rows, columns))
        array: Array = (generator.standard_normal(shape, np.promote_types(dtype, "f4")) * scale).astype(dtype)
        return array.mT if transposed else array

    def blocks(rows: int, columns: int, live: float) -> tuple[Mask, Mask]:
        shape = mask_shape(rows, columns, block)
        mask = generator.permutation(math.prod(shape)).reshape(shape) < math.ceil(live * math.prod(shape))
        return mask, mask[np.ix_(np.arange(rows) // block, np.arange(columns) // block)]

    a, b = normal(m, k, 1, args.transpose_a), normal(k, n, k**-0.5, args.transpose_b)
    words = f"{batch} of " * (batch > 1) + f"({m} x {k}) @ ({k} x {n}) in {dtype}"
    workload = Workload(words, a, resident(b) if args.resident else b)
    if args.epilogue:
        bias = generator.standard_normal(n).astype(widened(dtype))
        epilogue = partial(_scale_bias_activate, EPILOGUES[args.epilogue], bias)
        workload = _with(workload, f"with scale, bias and {args.epilogue}", epilogue=epilogue)
    if args.a_mask is not None:
        mask, live = blocks(m, k, args.a_mask)
        workload = _with(workload, f"{mask.mean():.0%} of a live", a_mask=mask, mask_block=block)
        workload = replace(workload, masked_a=a * live)
    if args.out_mask is not None:
        mask, live = blocks(m, n // 2 if args.epilogue == "swiglu" else n, args.out_mask)
        workload = _with(workload, f"{mask.mean():.0%} of the result live", out_mask=mask, mask_block=block)
        workload = replace(workload, live_results=live)
    return workload


def _check(shape: Shape, epilogue: str | None) -> None:
    m, n, k, batch, _ = shape
    if epilogue == "swiglu" and n % 2:
        raise ValueError(f"swiglu gates one half of the columns by the other, so N must be even, not {n}")
    elements = OPERAND_COPIES * k * (m + n) + RESULT_COPIES * m * n
    nbytes = batch * elements * np.promote_types(shape.product_dtype, np.float32).itemsize
    if nbytes > memory_bytes():
        raise MemoryError(
            f"comparing at this size takes about {nbytes >> 30:,} GiB, and this machine has "
            f"{output.size(memory_bytes())} of memory; give smaller sizes"
        )


def _scale_bias_activate(activation: Any, bias: Array, z: Any) -> Any:
    return activation(z * 0.5 + bias)


def _with(workload: Workload, words: str, **options: Any) -> Workload:
    return replace(
        workload, options=workload.options | options, options_in_words=(*workload.options_in_words, words)
    )
