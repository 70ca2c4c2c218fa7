"""Runs a call as normalised products, the same way on every kind of resource."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from dselect.core.context import note
from dselect.data import Resident
from dselect.fusion import Fused, NotFusable, trace
from dselect.fusion.views import Array, broadcasts_to
from dselect.gemm.call.arguments import GemmCall, parse, result_dtype
from dselect.gemm.call.normalise import products
from dselect.gemm.product import Product
from dselect.gemm.row_panels import follows_kernel
from dselect.operations.dtypes import KERNEL_CHARS
from dselect.operations.functions import Function, call_function
from dselect.operations.masks import fit_mask, zero_dead_blocks
from dselect.operations.operands import empty_result, kept, on_host

if TYPE_CHECKING:
    import pyopencl as cl

Multiply = Callable[[Product], None]


def resolve_prologue(call: GemmCall) -> GemmCall:
    """The same call with its prologue traced, or else already applied. Either may change its dtype."""
    prologue, a = call.prologue, call.a
    if prologue is None:
        return call
    try:
        fused = _traced(prologue, a.shape, a.dtype, (-2,) * (a.ndim == 1))
        _check_prologue_shape(a.shape, fused.result_shape(a.shape))
        dtype = call.dtype if fused.dtype == a.dtype else result_dtype(call, fused.dtype)
        if dtype.char not in KERNEL_CHARS or (dtype.char == "d" and a.dtype.char != "d"):
            raise NotFusable(f"a is {a.dtype}, and the product is {dtype}")
    except NotFusable as reason:
        note(f"the prologue ran beforehand, not fused, because {reason}")
        return apply_prologue(call, prologue)
    note("the prologue was fused")
    c = call.c if call.number_c is None else np.asarray(call.number_c, dtype)
    return call._replace(prologue=fused, dtype=dtype, c=c, number_c=None)


def apply_prologue(call: GemmCall, prologue: Function) -> GemmCall:
    copy = np.array(on_host(call.a))  # which it may write
    a = np.asarray(call_function("prologue", prologue, copy))
    _check_prologue_shape(call.a.shape, a.shape)
    args, kwargs = call._replace(a=a, prologue=None).arguments()
    return parse(*args, **kwargs)


def execute(call: GemmCall, multiply: Multiply, queue: cl.CommandQueue | None = None) -> Any:
    """The result of a call from `resolve_prologue`. `multiply` does the arithmetic, on `queue` if any."""
    if call.epilogue is None:
        return _execute_fused(call, None, multiply, queue)
    sizes = call.sizes
    lost_axes = sizes.lost_axes if sizes.batch_shape else (-3, *sizes.lost_axes)
    try:
        fused = _traced(call.epilogue, sizes.shape, call.dtype, lost_axes)
    except NotFusable as reason:
        note(f"the epilogue ran afterwards, not fused, because {reason}")
        product = _execute_fused(_in_full(call), None, multiply, queue)
        return deliver(call, call_function("epilogue", call.epilogue, product))
    note("the epilogue was fused" + (", gating one column half by the other" if fused.gated else ""))
    if call.out_mask is not None and follows_kernel(fused):
        return deliver(call, _execute_fused(_in_full(call), fused, multiply, queue))
    return _execute_fused(call, fused, multiply, queue)


def deliver(call: GemmCall, result: Any) -> Any:
    """Mask what an epilogue has returned, which may be the user's own array, and put it in its place."""
    if call.out_mask is not None or call.keep:
        result = np.array(result)
    if call.out_mask is not None:
        shape, lost_axes = call.sizes.shape, call.sizes.lost_axes
        lost_axes = lost_axes if result.ndim == len(shape) else (-2, -1)[: max(0, 2 - result.ndim)]
        mask = fit_mask("out_mask", call.out_mask, result.shape, lost_axes, call.mask_block)
        zero_dead_blocks(np.expand_dims(result, lost_axes), mask, call.mask_block)
    if call.out is None:
        return Resident.wrap(result) if call.keep else result
    result = np.asarray(result)
    _check_fits(call.out, result.shape, result.dtype)
    np.copyto(call.out, result)
    return call.out


def _traced(
    function: Function, shape: tuple[int, ...], dtype: np.dtype[Any], lost_axes: tuple[int, ...]
) -> Fused:
    """It is traced on every call, so that what it captures is never stale. A split's panels come traced."""
    return function if type(function) is Fused else trace(function, shape, dtype, lost_axes)


def _in_full(call: GemmCall) -> GemmCall:
    """With every block computed, for an epilogue that may carry values from a dead one into a live one."""
    return call._replace(out=None, out_mask=None, keep=False)


def _execute_fused(
    call: GemmCall, epilogue: Fused | None, multiply: Multiply, queue: cl.CommandQueue | None
) -> Any:
    shape, dtype, out, prologue = call.sizes.shape, call.dtype, call.out, call.prologue
    assert prologue is None or isinstance(prologue, Fused)
    if epilogue is not None:
        shape, dtype = epilogue.result_shape(shape), epilogue.dtype
    if call.out_mask is not None:
        mask = fit_mask("out_mask", call.out_mask, shape, call.sizes.lost_axes, call.mask_block)
        call = call._replace(out_mask=mask)
    if out is not None and epilogue is not None:
        _check_fits(out, shape, dtype)

    fits = out is not None and _can_write(out, shape, dtype)
    in_place = fits and not _overlaps(call, prologue, epilogue)
    result = np.asarray(out) if in_place else empty_result(queue, shape, dtype, call.keep)
    if result.size:
        for product in products(call, prologue, epilogue, result, queue):
            multiply(product)
    if call.keep:
        return kept(result, "gemm")
    if out is None:
        return result if shape else result[()]
    if not in_place:
        np.copyto(out, np.reshape(result, out.shape) if out.size == result.size else result)
    return out


def _check_prologue_shape(shape: tuple[int, ...], result_shape: tuple[int, ...]) -> None:
    if result_shape != shape:
        raise ValueError(
            f"the prologue turns a, of shape {shape}, into shape {result_shape}; it must keep the shape, "
            "so apply this one to a yourself"
        )


def _check_fits(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if not broadcasts_to(shape, out.shape) or out.shape[out.ndim - len(shape) :][-2:] != shape[-2:]:
        raise ValueError(f"out has shape {out.shape}, but the epilogue gives shape {shape}")
    if not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(f"out has dtype {out.dtype}, which cannot hold the {dtype} that the epilogue gives")


def _can_write(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    if out.shape != shape or out.dtype != dtype or not out.flags.aligned:
        return False
    return out.flags.c_contiguous or (out.strides[-1] == out.itemsize and min(out.strides) > 0)


def _overlaps(call: GemmCall, *functions: Fused | None) -> bool:
    """Whether `out` may overlap an input. If a kernel fails halfway, a retry needs them intact."""
    inputs = [each.host if isinstance(each, Resident) else each for each in call.operands]
    inputs += [call.a_mask, call.out_mask]
    inputs += [array for fused in functions if fused is not None for array in fused.arrays]
    return any(array is not None and np.may_share_memory(call.out, array) for array in inputs)
