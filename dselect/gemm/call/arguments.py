"""The arguments of `gemm`, checked by NumPy's rules."""

from __future__ import annotations

import math
import numbers
import operator
import os
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from dselect.gemm.config import GemmConfig
from dselect.gemm.residency import Resident
from dselect.gemm.views import Array, Mask, broadcasts_to, mask_shape

Epilogue = Callable[[Any], Any]


class Call(NamedTuple):
    """A valid call. Nothing is copied or cast yet, since scheduling reads one several times."""

    a: Array
    b: Array
    out: Array | None
    alpha: complex
    beta: complex
    c: Array | None  # None when beta is 0
    epilogue: Epilogue | None
    out_mask: Mask | None  # under an epilogue, its shape is checked once the result's is known
    a_mask: Mask | None
    mask_block: int
    config: GemmConfig | None
    a_resident: Resident | None
    b_resident: Resident | None
    dtype: np.dtype[Any]  # of the product, before the epilogue
    batch_shape: tuple[int, ...]
    m: int
    n: int
    k: int

    @property
    def lost_axes(self) -> tuple[int, ...]:
        """The matrix axes that vector operands leave out of the result."""
        return (-2,) * (self.a.ndim == 1) + (-1,) * (self.b.ndim == 1)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the product, before the epilogue."""
        return self.shape_with(self.n)

    @property
    def size(self) -> int:
        return math.prod(self.batch_shape) * self.m * self.n

    @property
    def is_dense(self) -> bool:
        return self.out_mask is None and self.a_mask is None

    @property
    def is_plain(self) -> bool:
        """Whether `numpy.matmul(a, b, out)` is all that is asked."""
        return self.is_dense and self.epilogue is None and self.c is None and _is_one(self.alpha)

    def shape_with(self, columns: int) -> tuple[int, ...]:
        return self.batch_shape + (self.m,) * (self.a.ndim > 1) + (columns,) * (self.b.ndim > 1)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What to submit with `gemm`, for this call."""
        operands = self.a_resident or self.a, self.b_resident or self.b, self.out
        if self.is_plain and self.config is None:
            return operands, {}
        return operands, {name: getattr(self, name) for name in parse.__kwdefaults__ or ()}


def parse(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    c: Any = None,
    epilogue: Any = None,
    out_mask: Any = None,
    a_mask: Any = None,
    mask_block: Any = 128,
    config: Any = None,
) -> Call:
    """Check the arguments of `gemm`. Whatever `numpy.matmul` rejects raises NumPy's own error."""
    a, a_resident = (a.array, a) if isinstance(a, Resident) else (np.asarray(a), None)
    b, b_resident = (b.array, b) if isinstance(b, Resident) else (np.asarray(b), None)
    dtype = _product_dtype(a.dtype, b.dtype)
    if out is not None:
        out = _writable(out)
        if epilogue is None and out.dtype != dtype:
            np.matmul.resolve_dtypes((a.dtype, b.dtype, out.dtype))  # NumPy checks dtypes before shapes
    batch_shape, m, n, k = _dimensions(a, b)

    alpha, beta = _coefficient("alpha", alpha), _coefficient("beta", beta)
    if not _is_one(alpha):
        dtype = np.result_type(dtype, alpha)
    if beta == 0:
        c = None
    elif c is None:
        raise ValueError(f"beta={beta} needs an array to scale; pass c=..., or leave beta at 0")
    else:
        c = np.asarray(c, np.result_type(dtype, c) if type(c) in (int, float, complex) else None)
        dtype = np.result_type(dtype, c.dtype, beta)

    if epilogue is not None and not callable(epilogue):
        raise TypeError(f"epilogue is a {type(epilogue).__name__}; pass a function of the product")
    if config is not None and not isinstance(config, GemmConfig):
        raise TypeError(f"config is a {type(config).__name__}; pass a GemmConfig, as from get_best_config")
    mask_block = _block_size(mask_block)
    if a_mask is not None:
        a_mask = fit_mask("a_mask", _boolean("a_mask", a_mask), a.shape, (-2,) * (a.ndim == 1), mask_block)
    if out_mask is not None:
        out_mask = _boolean("out_mask", out_mask)

    call = Call(
        *(a, b, out, alpha, beta, c, epilogue, out_mask, a_mask, mask_block, config),
        *(a_resident, b_resident, dtype, batch_shape, m, n, k),
    )
    if c is not None and not broadcasts_to(c.shape, call.shape):
        raise ValueError(f"c has shape {c.shape}, which does not broadcast to the product's {call.shape}")
    if out_mask is not None and epilogue is None:
        fit_mask("out_mask", out_mask, call.shape, call.lost_axes, mask_block)
    if out is None:
        _check_memory(call)
    elif epilogue is None:  # which would decide the result's shape and dtype
        _check_out(call, out)
    return call


parse.__qualname__ = "gemm"  # the name in Python's own errors about missing or unknown arguments


def fit_mask(name: str, mask: Mask, shape: tuple[int, ...], lost_axes: tuple[int, ...], block: int) -> Mask:
    """The mask for an array of this shape, with both matrix axes. It may have a batch of its own."""
    sizes = list(shape)
    for axis in reversed(lost_axes):
        sizes.insert(len(sizes) + axis + 1, 1)
    expected = mask_shape(sizes[-2], sizes[-1], block)
    if lost_axes and mask.shape == (math.prod(expected),):
        return mask.reshape(expected)
    if mask.shape[-2:] != expected or not broadcasts_to(mask.shape[:-2], tuple(sizes[:-2])):
        raise ValueError(
            f"{name} has shape {mask.shape}, but an array of shape {shape} in blocks of "
            f"mask_block={block} needs one of shape {expected}"
        )
    return mask


def _is_one(alpha: complex) -> bool:
    return alpha == 1 and type(alpha) is int  # 1.0 makes a product of integers floating-point


@lru_cache(maxsize=256)
def _product_dtype(a: np.dtype[Any], b: np.dtype[Any]) -> np.dtype[Any]:
    return np.matmul.resolve_dtypes((a, b, None))[2]


def _dimensions(a: Array, b: Array) -> tuple[tuple[int, ...], int, int, int]:
    """The batch shape, m, n and k."""
    if a.ndim and b.ndim and a.shape[-1] == b.shape[-min(b.ndim, 2)]:
        m = a.shape[-2] if a.ndim > 1 else 1
        n = b.shape[-1] if b.ndim > 1 else 1
        a_batch, b_batch = a.shape[:-2], b.shape[:-2]
        if a_batch == b_batch or not a_batch or not b_batch:
            return a_batch or b_batch, m, n, a.shape[-1]
        pairs = zip(reversed(a_batch), reversed(b_batch), strict=False)
        if all(x == y or 1 in (x, y) for x, y in pairs):
            return np.broadcast_shapes(a_batch, b_batch), m, n, a.shape[-1]
    np.matmul(_hollow(a.shape, bool), _hollow(b.shape, bool))  # raises, in NumPy's words
    raise ValueError(f"matmul: shapes {a.shape} and {b.shape} do not match")


def _hollow(shape: tuple[int, ...], dtype: Any) -> Array:
    """A writable array of any shape that takes one element of memory."""
    return np.ndarray(shape, dtype, np.zeros(1, dtype), strides=(0,) * len(shape))


def _writable(out: Any) -> Array:
    array = out[0] if isinstance(out, tuple) and len(out) == 1 else out
    if isinstance(array, np.ndarray) and array.flags.writeable:
        return array
    np.matmul(np.ones((1, 1)), np.ones((1, 1)), out=out)  # raises, in NumPy's words
    raise TypeError(f"out is a {type(out).__name__}; pass a writable NumPy array")


def _check_out(call: Call, out: Array) -> None:
    if out.dtype != call.dtype:
        np.matmul.resolve_dtypes((call.dtype, call.dtype, out.dtype))
    if out.shape != call.shape:
        # NumPy lets a few other shapes pass. Ask it, with next to nothing to multiply.
        k = min(call.k, 2)
        a_shape = (*call.a.shape[:-1], k)
        b_shape = (*call.b.shape[:-2], k, call.n) if call.b.ndim > 1 else (k,)
        np.matmul(_hollow(a_shape, bool), _hollow(b_shape, bool), out=_hollow(out.shape, bool))


def _check_memory(call: Call) -> None:
    """Linux may grant an allocation that it cannot back, and kill the process minutes later."""
    nbytes = call.size * call.dtype.itemsize
    smallest_bytes = nbytes if call.epilogue is None else nbytes // 2  # a gated one needs only half
    if smallest_bytes > memory_bytes():
        raise MemoryError(
            f"the {call.dtype} product of shape {call.shape} takes {nbytes / 2**30:,.1f} GiB "
            f"({nbytes:,} bytes), and this machine has {memory_bytes() / 2**30:,.1f} GiB of memory; "
            "multiply it in parts, or pass a numpy.memmap as out"
        )


@cache
def memory_bytes() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, OSError, ValueError):  # Windows, where a failed allocation says so at once
        return math.inf


def _coefficient(name: str, value: Any) -> complex:
    """A Python number, so that a NumPy float64 such as `1 / np.sqrt(d)` does not widen the product."""
    if type(value) in (int, float):
        return value  # type: ignore[no-any-return]
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Complex):
        return float(value) if isinstance(value, numbers.Real) else complex(value)
    raise TypeError(f"{name} is a {type(value).__name__}; pass one number, or scale by arrays in an epilogue")


def _block_size(value: Any) -> int:
    try:
        block = operator.index(value)
    except TypeError:
        raise TypeError(f"mask_block is {value!r}; pass a whole number of elements") from None
    if block < 1:
        raise ValueError(f"mask_block is {block}; it must be at least 1")
    return block


def _boolean(name: str, value: Any) -> Mask:
    mask = np.asarray(value)
    if mask.dtype != bool:
        raise TypeError(f"{name} has dtype {mask.dtype}; pass a boolean array with one entry per block")
    return mask
