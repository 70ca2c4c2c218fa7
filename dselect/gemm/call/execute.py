"""Runs a call as normalised products, the same way on every kind of resource."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dselect.core.context import note
from dselect.fusion import Fused, NotFusable, trace
from dselect.gemm.call.arguments import Call, Epilogue, fit_mask
from dselect.gemm.call.normalise import products
from dselect.gemm.product import Product
from dselect.gemm.views import Array, broadcasts_to, zero_dead_blocks

Multiply = Callable[[Product], None]


def execute(call: Call, multiply: Multiply) -> Any:
    """The result of the call, with `multiply` doing the arithmetic."""
    if call.epilogue is None:
        return _execute_fused(call, None, multiply)
    try:
        fused = _fuse(call, call.epilogue)
    except NotFusable as reason:
        note(f"the epilogue ran afterwards, not fused, because {reason}")
    else:
        note("the epilogue was fused" + (", gating one column half by the other" if fused.gated else ""))
        return _execute_fused(call, fused, multiply)
    return _execute_unfused(call, call.epilogue, multiply)


def _fuse(call: Call, epilogue: Epilogue) -> Fused:
    if isinstance(epilogue, Fused):  # a panel of a product that `matmul` has traced and split
        return epilogue
    if call.size == 0:
        raise NotFusable("the product is empty")
    fused = trace(epilogue, call.shape, call.dtype, call.lost_axes)
    if fused.reduces or fused.dtype != call.dtype:
        raise NotFusable(f"it uses .sum or the like, or gives {fused.dtype}")
    return fused


def _execute_fused(call: Call, fused: Fused | None, multiply: Multiply) -> Any:
    shape = call.shape_with(call.n // 2 if fused is not None and fused.gated else call.n)
    if call.out_mask is not None:
        call = call._replace(
            out_mask=fit_mask("out_mask", call.out_mask, shape, call.lost_axes, call.mask_block)
        )
    if call.out is not None and call.epilogue is not None:
        _check_fits(call.out, shape, call.dtype)
    in_place = call.out is not None and _can_write(call, call.out, shape, fused)
    result = np.asarray(call.out) if in_place else np.empty(shape, call.dtype)
    if result.size:
        for product in products(call, fused, result):
            multiply(product)
    if call.out is None:
        return result if shape else result[()]
    if not in_place:
        np.copyto(call.out, result.reshape(call.out.shape) if call.out.size == result.size else result)
    return call.out


def _execute_unfused(call: Call, epilogue: Epilogue, multiply: Multiply) -> Any:
    # Every block is computed, since the epilogue may carry values from a dead one into a live one.
    product = _execute_fused(call._replace(out=None, epilogue=None, out_mask=None), None, multiply)
    result = checked_result(epilogue(product))
    if call.out_mask is not None:
        result = result if result is product and call.shape else np.array(result)  # it may be the user's own
        lost_axes = call.lost_axes if result.ndim == len(call.shape) else (-2, -1)[: max(0, 2 - result.ndim)]
        mask = fit_mask("out_mask", call.out_mask, result.shape, lost_axes, call.mask_block)
        zero_dead_blocks(np.expand_dims(result, lost_axes), mask, call.mask_block)
    if call.out is None:
        return result
    result = np.asarray(result)
    _check_fits(call.out, result.shape, result.dtype)
    np.copyto(call.out, result)
    return call.out


def checked_result(result: Any) -> Any:
    if result is None:
        raise TypeError("the epilogue returned None; return the array that it computes")
    return result


def _check_fits(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if not broadcasts_to(shape, out.shape) or out.shape[out.ndim - len(shape) :][-2:] != shape[-2:]:
        raise ValueError(f"out has shape {out.shape}, but the epilogue gives shape {shape}")
    if not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(f"out has dtype {out.dtype}, which cannot hold the {dtype} that the epilogue gives")


def _can_write(call: Call, out: Array, shape: tuple[int, ...], fused: Fused | None) -> bool:
    """Whether a kernel may write straight to `out`. If it fails halfway, a retry needs the inputs intact."""
    if out.shape != shape or out.dtype != call.dtype or not out.flags.aligned:
        return False
    if not out.flags.c_contiguous and (out.strides[-1] != out.itemsize or min(out.strides) <= 0):
        return False
    inputs = [call.a, call.b, call.c, call.a_mask, call.out_mask, *(fused.arrays if fused else ())]
    return not any(array is not None and np.may_share_memory(out, array) for array in inputs)
