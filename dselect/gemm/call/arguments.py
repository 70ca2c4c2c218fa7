"""The arguments of `gemm`, checked by NumPy's rules."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

from dselect.data import Resident, is_device_array
from dselect.fusion.views import Array, broadcasts_to
from dselect.gemm.call.sizes import Sizes, check_out_shape, sizes_of
from dselect.gemm.config import GemmConfig
from dselect.operations.dtypes import NUMBER_TYPES, product_dtype, widened
from dselect.operations.functions import Function, check_function
from dselect.operations.masks import Mask, as_mask, block_size, fit_mask
from dselect.operations.memory import check_memory
from dselect.operations.operands import Operand, as_operand
from dselect.operations.task import SMALL_COST

_OPERAND_TYPES = np.ndarray, Resident


class GemmCall(NamedTuple):
    """A valid call. Nothing is copied, cast or traced yet, since scheduling reads one several times."""

    a: Operand
    b: Operand
    out: Array | None
    alpha: complex
    beta: complex
    c: Operand | None  # None when beta is 0
    prologue: Function | None
    epilogue: Function | None
    out_mask: Mask | None  # its shape is checked once the result's is known
    a_mask: Mask | None
    mask_block: int
    config: GemmConfig | None
    keep: bool
    dtype: np.dtype[Any]  # of the product, before the epilogue, unless the prologue changes a's
    sizes: Sizes
    number_c: complex | None  # c, if it is a Python number whose dtype the prologue has yet to decide

    @property
    def cost(self) -> int:
        return self.sizes.cost

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a, self.b) if self.c is None else (self.a, self.b, self.c)

    @property
    def functions(self) -> dict[str, Function | None]:
        return {"prologue": self.prologue, "epilogue": self.epilogue}

    @property
    def is_dense(self) -> bool:
        return self.out_mask is None and self.a_mask is None

    @property
    def is_plain(self) -> bool:
        """Whether `numpy.matmul(a, b, out)` is all the arithmetic."""
        is_product_alone = self.prologue is self.epilogue is None and self.c is None
        return is_product_alone and self.out_mask is self.a_mask is None and _is_one(self.alpha)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What to submit with `gemm`, for this call. Options at their defaults are left out."""
        options = zip(_DEFAULTS.items(), self[3:], strict=False)
        given = {name: value for (name, default), value in options if value is not default}
        return self[:3], given if self.number_c is None else {**given, "c": self.number_c}


def parse(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    c: Any = None,
    prologue: Any = None,
    epilogue: Any = None,
    out_mask: Any = None,
    a_mask: Any = None,
    mask_block: Any = 128,
    config: Any = None,
    keep: Any = False,
) -> GemmCall:
    """Check the arguments of `gemm`. Whatever `numpy.matmul` rejects raises NumPy's own error."""
    a = a if type(a) in _OPERAND_TYPES else as_operand("a", a)
    b = b if type(b) in _OPERAND_TYPES else as_operand("b", b)
    dtype = product_dtype(a.dtype, b.dtype)
    is_result_known = prologue is None and epilogue is None
    if out is not None:
        out = _writable(out, keep)
        if is_result_known and out.dtype != dtype:
            np.matmul.resolve_dtypes((a.dtype, b.dtype, out.dtype))  # NumPy checks dtypes before shapes
    sizes = sizes_of(a.shape, b.shape)

    if type(alpha) is not int or alpha != 1:
        alpha = _coefficient("alpha", alpha)
        dtype = dtype if _is_one(alpha) else np.result_type(dtype, alpha)
    beta = beta if type(beta) is int else _coefficient("beta", beta)
    number_c = None
    if beta == 0:
        c = None
    elif prologue is not None and type(c) in NUMBER_TYPES:
        number_c, c, dtype = c, np.asarray(c), np.result_type(dtype, c, beta)
    else:
        c = _addend(c, beta, dtype, sizes)
        dtype = np.result_type(dtype, widened(c.dtype), beta)

    if prologue is not None:
        check_function("prologue", prologue)
    if epilogue is not None:
        check_function("epilogue", epilogue)
    if config is not None and not isinstance(config, GemmConfig):
        raise TypeError(f"config is a {type(config).__name__}; pass a GemmConfig, as from get_best_config")
    if type(mask_block) is not int or mask_block < 1:
        mask_block = block_size(mask_block)
    if a_mask is not None:
        a_mask = fit_mask("a_mask", as_mask("a_mask", a_mask), a.shape, (-2,) * (a.ndim == 1), mask_block)
    if out_mask is not None:
        out_mask = as_mask("out_mask", out_mask)

    if epilogue is None:  # which would decide the result's shape
        if out_mask is not None:
            fit_mask("out_mask", out_mask, sizes.shape, sizes.lost_axes, mask_block)
        if out is None and sizes.cost >= SMALL_COST:
            check_memory(sizes.shape, dtype)
        if out is not None and is_result_known and out.dtype != dtype:
            np.matmul.resolve_dtypes((dtype, dtype, out.dtype))
        if out is not None and out.shape != sizes.shape:
            check_out_shape(a.shape, b.shape, out.shape)
    return tuple.__new__(GemmCall, (  # in half the time of its own constructor
        a, b, out, alpha, beta, c, prologue, epilogue, out_mask, a_mask, mask_block, config, bool(keep),
        dtype, sizes, number_c,
    ))  # fmt: skip


parse.__qualname__ = "gemm"  # the name in Python's own errors about missing or unknown arguments
_DEFAULTS = parse.__kwdefaults__ or {}


def result_dtype(call: GemmCall, a_dtype: np.dtype[Any]) -> np.dtype[Any]:
    """That of the product, for an `a` of another dtype."""
    dtype = np.result_type(product_dtype(a_dtype, call.b.dtype), call.alpha)
    if call.c is None:
        return dtype
    return np.result_type(dtype, widened(call.c.dtype) if call.number_c is None else call.number_c, call.beta)


def _is_one(alpha: Any) -> bool:
    return type(alpha) is int and alpha == 1  # 1.0 makes a product of integers floating-point


def _writable(out: Any, keep: bool) -> Array:
    if keep:
        raise ValueError(
            "keep=True leaves the result where it is computed, so it cannot fill out; pass only one"
        )
    array = out[0] if isinstance(out, tuple) and len(out) == 1 else out
    if isinstance(array, np.ndarray) and array.flags.writeable:
        return array
    if isinstance(array, Resident) or is_device_array(array):
        raise TypeError(
            "out must be a NumPy array; to leave the result on its device, pass keep=True instead"
        )
    np.matmul(np.ones((1, 1)), np.ones((1, 1)), out=out)  # raises, in NumPy's words
    raise TypeError(f"out is a {type(out).__name__}; pass a writable NumPy array")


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


def _addend(c: Any, beta: complex, dtype: np.dtype[Any], sizes: Sizes) -> Operand:
    if c is None:
        raise ValueError(f"beta={beta} needs an array to scale; pass c=..., or leave beta at 0")
    addend = np.asarray(c, np.result_type(dtype, c)) if type(c) in NUMBER_TYPES else as_operand("c", c)
    if addend.shape != sizes.shape and not broadcasts_to(addend.shape, sizes.shape):
        raise ValueError(
            f"c has shape {addend.shape}, which does not broadcast to the product's {sizes.shape}"
        )
    return addend
