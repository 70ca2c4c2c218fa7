"""Turns a call of any rank, dtype and layout into the products that kernels understand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from operator import itemgetter, methodcaller
from typing import TYPE_CHECKING, Any

import numpy as np

from dselect.data import Resident
from dselect.fusion import Fused, views
from dselect.gemm.call.arguments import GemmCall
from dselect.gemm.call.sizes import Sizes
from dselect.gemm.product import Product
from dselect.opencl.view import DeviceView
from dselect.operations import threads
from dselect.operations.dtypes import FLOAT32, is_bfloat16
from dselect.operations.masks import Mask
from dselect.operations.operands import Operand, for_queue, on_host, uploaded_once

if TYPE_CHECKING:
    import pyopencl as cl

Strided = Any  # a NumPy array or a DeviceView


def products(
    call: GemmCall,
    prologue: Fused | None,
    epilogue: Fused | None,
    result: Strided,
    queue: cl.CommandQueue | None,
) -> list[Product]:
    """The call as products with one batch axis: a single one, unless its batch axes cannot be merged.

    The epilogue's arrays have a batch axis even if the call has none.
    """
    sizes, dtype = call.sizes, call.dtype
    a, a_resident = _operand(call.a, dtype if prologue is None else call.a.dtype, queue)
    b, b_resident = _operand(call.b, dtype, queue)
    c = None if call.c is None else _broadcast(_addend(call, call.c, queue), sizes.shape)
    is_simple = b.ndim == 2 and sizes.k and call.out_mask is call.a_mask is None
    if is_ready := is_simple and a.ndim == result.ndim == 2:  # the usual call, which lacks only that axis
        a, b, c, result = a[None], b[None], None if c is None else c[None], result[None]
        prologue = prologue and prologue.map_arrays(itemgetter(None))
    whole = Product(
        a, b, result, call.alpha, call.beta, c, epilogue, call.out_mask, call.a_mask,  # type: ignore[arg-type]
        call.mask_block, a_resident, b_resident, prologue, None if queue is None else threads.limit(),
    )  # fmt: skip
    if is_ready:
        return [whole]
    is_on_host = type(a) is type(result) is np.ndarray and type(c) is not DeviceView
    if is_simple and is_on_host and _all_merge(_by_rows(whole), len(sizes.batch_shape) + 1):
        return [_viewed(whole, methodcaller("reshape", 1, sizes.size // sizes.n, -1), b[None])]
    return list(_by_batch(_with_all_axes(whole, sizes), sizes.batch_shape))


def _operand(
    operand: Operand, dtype: np.dtype[Any], queue: cl.CommandQueue | None
) -> tuple[Strided, Resident | None]:
    """In `dtype`, except that kernels read bfloat16 as float32 themselves."""
    own = operand.dtype
    if own is not dtype and dtype == FLOAT32 and is_bfloat16(own):
        dtype = own
    if isinstance(operand, np.ndarray):
        return operand if own is dtype and operand.flags.aligned else views.conform(operand, dtype), None
    owner = operand if own is dtype else operand.astype(dtype)
    return for_queue(queue, owner), owner


def _addend(call: GemmCall, c: Operand, queue: cl.CommandQueue | None) -> Strided:
    """Kernels read it as it lies, so a resident needs no packed form."""
    if isinstance(c, np.ndarray):
        return views.conform(c, call.dtype)
    c, elements = c.astype(call.dtype), call.sizes.size + sum(each.size for each in call.operands)
    return on_host(c) if queue is None else uploaded_once(queue, c, elements * call.dtype.itemsize)


def _viewed(whole: Product, view: Callable[[Strided], Strided], b: Strided) -> Product:
    """The product of `b` and that view of each array that has the rows of `a`."""
    c, prologue, epilogue = whole.c, whole.prologue, whole.epilogue
    return Product(
        view(whole.a), b, view(whole.out), whole.alpha, whole.beta, None if c is None else view(c),
        epilogue and epilogue.map_arrays(view), whole.out_mask, whole.a_mask, whole.mask_block,
        whole.a_resident, whole.b_resident, prologue and prologue.map_arrays(view), whole.threads,
    )  # fmt: skip


def _by_rows(whole: Product) -> list[Strided]:
    arrays = [whole.a, whole.out] if whole.c is None else [whole.a, whole.out, whole.c]
    for fused in whole.prologue, whole.epilogue:
        arrays += fused.arrays if fused else ()
    return arrays


def _with_all_axes(whole: Product, sizes: Sizes) -> Product:
    """With every batch axis and both matrix axes on each array."""
    batch, m, n, k = sizes[:4]
    if k == 0:  # an empty sum is a sum of one zero, which the kernels can do
        zero, k = np.zeros((1, 1), whole.dtype), 1
        whole = replace(whole, a=zero, b=zero, a_mask=None, a_resident=None, b_resident=None)
    out = whole.out if whole.out.ndim == len(sizes.shape) else whole.out[..., None]  # after a reduction
    return replace(
        whole,
        a=_broadcast(whole.a, (*batch, m, k)),
        b=_broadcast(whole.b[:, None] if whole.b.ndim == 1 else whole.b, (*batch, k, n)),
        c=None if whole.c is None else _with_axes(whole.c, sizes.lost_axes),
        out=_with_axes(out, sizes.lost_axes),
        prologue=whole.prologue and whole.prologue.map_arrays(lambda x: _broadcast(x, (*batch, m, k))),
        epilogue=whole.epilogue if batch else whole.epilogue and whole.epilogue.map_arrays(itemgetter(0)),
        mask_block=min(whole.mask_block, max(m, n, k)),
    )


def _by_batch(whole: Product, batch: tuple[int, ...]) -> Iterator[Product]:
    by_rows = _by_rows(whole)
    masks = [mask for mask in (whole.a_mask, whole.out_mask) if mask is not None]
    for index, axes in _batch_indices(batch, [whole.b, *by_rows], any(mask.ndim > 2 for mask in masks)):
        b = _merged(whole.b[index], axes)
        # Many matrices times one b run as one tall matrix, which packs b once and fills more tiles.
        is_tall = not (b.strides[0] or masks) and _all_merge([array[index] for array in by_rows], axes + 1)

        def view(array: Strided, index: Any = index, axes: int = axes, is_tall: bool = is_tall) -> Strided:
            return _merged(array[index], axes + 1)[None] if is_tall else _merged(array[index], axes)

        part = replace(
            whole,
            out_mask=_mask_at(whole.out_mask, batch, index),
            a_mask=_mask_at(whole.a_mask, batch, index),
        )
        yield _viewed(part, view, b[:1] if is_tall else b)


def _batch_indices(batch: tuple[int, ...], arrays: list[Strided], one_by_one: bool) -> list[tuple[Any, int]]:
    """Indices that leave only batch axes which all the arrays can merge without a copy, and how many."""
    if one_by_one:
        return [(index, 0) for index in np.ndindex(batch)]
    if len(batch) < 2 or _all_merge(arrays, len(batch)):
        return [(..., len(batch))]
    longest = batch.index(max(batch))
    others = np.ndindex(batch[:longest] + batch[longest + 1 :])
    return [((*index[:longest], slice(None), *index[longest:]), 1) for index in others]


def _all_merge(arrays: list[Strided], axes: int) -> bool:
    """Whether in each of them one stride steps through the leading axes."""
    for array in arrays:
        if not any(array.strides[:axes]) or (type(array) is np.ndarray and array.flags.c_contiguous):
            continue
        steps = [step for step in zip(array.shape[:axes], array.strides, strict=False) if step[0] > 1]
        if any(outer != size * inner for (_, outer), (size, inner) in pairwise(steps)):
            return False
    return True


def _merged(array: Strided, axes: int) -> Strided:
    """With its leading axes, which may be none, as one."""
    if axes < 2:
        return array if axes else array[None]
    return array.merge_leading(axes) if type(array) is DeviceView else array.reshape(-1, *array.shape[axes:])


def _with_axes(array: Strided, lost_axes: tuple[int, ...]) -> Strided:
    array = array[..., None] if -1 in lost_axes else array
    return array[..., None, :] if -2 in lost_axes else array


def _broadcast(array: Strided, shape: tuple[int, ...]) -> Strided:
    if array.shape == shape:
        return array
    return array.broadcast_to(shape) if type(array) is DeviceView else np.broadcast_to(array, shape)


def _mask_at(mask: Mask | None, batch: tuple[int, ...], index: Any) -> Mask | None:
    if mask is not None and mask.ndim > 2:
        mask = views.broadcast(mask, batch + mask.shape[-2:])[index]
    return None if mask is None or mask.all() else mask
