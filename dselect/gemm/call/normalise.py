"""Turns a call of any rank, dtype and layout into the products that kernels understand."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from dselect.data import Resident
from dselect.fusion import Fused, views
from dselect.gemm.call.arguments import Call
from dselect.gemm.product import Product
from dselect.opencl.view import DeviceView
from dselect.operations import threads
from dselect.operations.dtypes import FLOAT32, is_bfloat16
from dselect.operations.masks import Mask
from dselect.operations.operands import Operand, for_queue

if TYPE_CHECKING:
    import pyopencl as cl

Strided = Any  # a NumPy array or a DeviceView


def products(
    call: Call, prologue: Fused | None, epilogue: Fused | None, result: Strided, queue: cl.CommandQueue | None
) -> Iterator[Product]:
    """The call as products with one batch axis: a single one, unless its batch axes cannot be merged."""
    batch, m, n, k, lost_axes, shape, _, _ = call.sizes
    dtype, a_mask, out_mask = call.dtype, call.a_mask, call.out_mask
    a, a_resident = _operand(
        call.a, _kernel_dtype(call.a, dtype) if prologue is None else call.a.dtype, queue
    )
    b, b_resident = _operand(call.b, _kernel_dtype(call.b, dtype), queue)
    if k == 0:  # an empty sum is a sum of one zero, which the kernels can do
        a = b = np.zeros((1, 1), dtype)
        k, a_mask, a_resident, b_resident = 1, None, None, None
    c = None if call.c is None else _broadcast(_operand(call.c, dtype, queue)[0], shape)
    if epilogue is not None and result.ndim < len(shape):
        result = result[..., None]
    if lost_axes:
        b, result = b[:, None] if b.ndim == 1 else b, _with_axes(result, lost_axes)
        c = None if c is None else _with_axes(c, lost_axes)
    a = _broadcast(a, (*batch, m, k))
    if prologue is not None and call.a.shape[:-2] != batch:
        prologue = prologue.map_arrays(lambda array: views.broadcast(array, a.shape))

    by_rows = [a, result] if c is None else [a, result, c]
    by_rows += (prologue.arrays if prologue else []) + (epilogue.arrays if epilogue else [])
    masks = [mask for mask in (a_mask, out_mask) if mask is not None]
    is_b_shared = b.ndim == 2
    b = b if is_b_shared else _broadcast(b, (*batch, k, n))
    for index, axes in _batch_indices(batch, by_rows if is_b_shared else [b, *by_rows], masks):
        b_view = b[None] if is_b_shared else _merged(b[index], axes)
        # Many matrices times one b run as one tall matrix, which packs b once and fills more tiles.
        is_tall = axes and (is_b_shared or not b_view.strides[0]) and not masks
        is_tall = is_tall and all(_merges(array[index], axes + 1) for array in by_rows)

        def view(array: Strided, index: Any = index, axes: int = axes, is_tall: Any = is_tall) -> Strided:
            return _merged(array[index], axes + 1)[None] if is_tall else _merged(array[index], axes)

        a_view = view(a)
        yield Product(
            a=a_view,
            b=_broadcast(b_view[:1] if is_tall else b_view, (len(a_view), k, n)),
            out=view(result),
            alpha=call.alpha,  # type: ignore[arg-type]  # complex only in complex products, which NumPy runs
            beta=call.beta,  # type: ignore[arg-type]
            c=None if c is None else view(c),
            prologue=prologue and prologue.map_arrays(view),
            epilogue=epilogue and epilogue.map_arrays(view),
            out_mask=None if out_mask is None else _mask_at(out_mask, batch, index),
            a_mask=None if a_mask is None else _mask_at(a_mask, batch, index),
            mask_block=min(call.mask_block, max(m, n, k)),
            a_resident=a_resident,
            b_resident=b_resident,
            threads=None if queue is None else threads.limit(),
        )


def _kernel_dtype(operand: Operand, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What the operand must be in a product of `dtype`."""
    own = operand.dtype
    return own if own is not dtype and dtype == FLOAT32 and is_bfloat16(own) else dtype


def _operand(
    operand: Operand, dtype: np.dtype[Any], queue: cl.CommandQueue | None
) -> tuple[Strided, Resident | None]:
    if isinstance(operand, np.ndarray):
        return views.conform(operand, dtype), None
    owner = operand.astype(dtype)
    return for_queue(queue, owner), owner


def _with_axes(array: Strided, lost_axes: tuple[int, ...]) -> Strided:
    array = array[..., None] if -1 in lost_axes else array
    return array[..., None, :] if -2 in lost_axes else array


def _broadcast(array: Strided, shape: tuple[int, ...]) -> Strided:
    if array.shape == shape:
        return array
    return array.broadcast_to(shape) if type(array) is DeviceView else views.broadcast(array, shape)


def _batch_indices(batch: tuple[int, ...], arrays: list[Strided], masks: list[Mask]) -> list[tuple[Any, int]]:
    """Indices that leave only batch axes which all the arrays can merge without a copy, and how many."""
    if masks and any(mask.ndim > 2 for mask in masks):
        return [(index, 0) for index in np.ndindex(batch)]
    if len(batch) < 2 or all(_merges(array, len(batch)) for array in arrays):
        return [(..., len(batch))]
    longest = batch.index(max(batch))
    others = np.ndindex(batch[:longest] + batch[longest + 1 :])
    return [((*index[:longest], slice(None), *index[longest:]), 1) for index in others]


def _merges(array: Strided, axes: int) -> bool:
    """Whether one stride steps through the leading axes."""
    step = None
    for size, stride in zip(array.shape[:axes], array.strides, strict=False):
        if size > 1:
            if step is not None and step != size * stride:
                return False
            step = stride
    return True


def _merged(array: Strided, axes: int) -> Strided:
    """With its leading axes, which may be none, as one."""
    if axes < 2:
        return array if axes else array[None]
    return array.merge_leading(axes) if type(array) is DeviceView else array.reshape(-1, *array.shape[axes:])


def _mask_at(mask: Mask, batch: tuple[int, ...], index: Any) -> Mask | None:
    if mask.ndim > 2:
        mask = views.broadcast(mask, batch + mask.shape[-2:])[index]
    return None if mask.all() else mask
