"""Turns a call of any rank, dtype and layout into the products that kernels understand."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from dselect.fusion import Fused
from dselect.gemm.call.arguments import Call
from dselect.gemm.product import Product
from dselect.gemm.residency import Resident
from dselect.gemm.views import Array, Mask, broadcast, conform


def products(call: Call, fused: Fused | None, result: Array) -> Iterator[Product]:
    """The call as products with one batch axis: a single one, unless its batch axes cannot be merged."""
    batch, lost_axes, m, n, k = call.batch_shape, call.lost_axes, call.m, call.n, call.k
    a, a_resident = _operand(call.a, call.a_resident, call.dtype)
    b, b_resident = _operand(call.b, call.b_resident, call.dtype)
    a_mask = call.a_mask
    if k == 0:  # an empty sum is a sum of one zero, which the kernels can do
        a = b = np.zeros((1, 1), call.dtype)
        k, a_mask, a_resident, b_resident = 1, None, None, None
    c = None if call.c is None else broadcast(conform(call.c, call.dtype), call.shape)
    if lost_axes:
        b = b[:, None] if b.ndim == 1 else b
        result = np.expand_dims(result, lost_axes)
        c = None if c is None else np.expand_dims(c, lost_axes)
    a, b = broadcast(a, (*batch, m, k)), broadcast(b, (*batch, k, n))

    masks = [mask for mask in (a_mask, call.out_mask) if mask is not None]
    by_rows = [a, result, *([] if c is None else [c]), *(fused.arrays if fused else ())]
    for index in _batch_indices(batch, [b, *by_rows], one_by_one=any(mask.ndim > 2 for mask in masks)):

        def view(array: Array, index: tuple[Any, ...] = index) -> Array:
            return np.reshape(array[index], (-1, *array.shape[-2:]))

        product = Product(
            a=view(a),
            b=view(b),
            out=view(result),
            alpha=call.alpha,  # type: ignore[arg-type]  # complex only in complex products, which NumPy runs
            beta=call.beta,  # type: ignore[arg-type]
            c=None if c is None else view(c),
            epilogue=fused and fused.map_arrays(view),
            out_mask=_mask_at(call.out_mask, batch, index),
            a_mask=_mask_at(a_mask, batch, index),
            mask_block=min(call.mask_block, max(m, n, k)),
            a_resident=a_resident,
            b_resident=b_resident,
        )
        yield _stacked(product)


def _operand(array: Array, owner: Resident | None, dtype: np.dtype[Any]) -> tuple[Array, Resident | None]:
    if owner is None:
        return conform(array, dtype), None
    owner = owner.astype(dtype)
    return owner.array, owner


def _batch_indices(
    batch: tuple[int, ...], arrays: list[Array], one_by_one: bool
) -> Iterator[tuple[Any, ...]]:
    """Indices that each leave batch axes which all the arrays can merge into one without a copy."""
    if one_by_one:
        yield from np.ndindex(batch)
    elif len(batch) < 2 or all(_merges(array, len(batch)) for array in arrays):
        yield ()
    else:
        longest = batch.index(max(batch))
        for index in np.ndindex(batch[:longest] + batch[longest + 1 :]):
            yield (*index[:longest], slice(None), *index[longest:])


def _merges(array: Array, axes: int) -> bool:
    """Whether one stride steps through the leading axes."""
    steps = [
        (size, stride) for size, stride in zip(array.shape[:axes], array.strides, strict=False) if size > 1
    ]
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(steps))


def _mask_at(mask: Mask | None, batch: tuple[int, ...], index: tuple[Any, ...]) -> Mask | None:
    if mask is not None and mask.ndim > 2:
        mask = broadcast(mask, batch + mask.shape[-2:])[index]
    return None if mask is None or mask.all() else mask


def _stacked(product: Product) -> Product:
    """Many matrices times one `b` as one tall matrix times `b`, which packs it once and fills more tiles."""
    if product.batch == 1 or product.b.strides[0] != 0 or product.masked:
        return product
    c, fused = product.c, product.epilogue
    by_rows = [product.a, product.out, *([] if c is None else [c]), *(fused.arrays if fused else ())]
    if not all(_merges(array, 2) for array in by_rows):
        return product

    def stack(array: Array) -> Array:
        return array.reshape(1, math.prod(array.shape[:2]), array.shape[2])

    return replace(
        product,
        a=stack(product.a),
        b=product.b[:1],
        out=stack(product.out),
        c=None if c is None else stack(c),
        epilogue=fused and fused.map_arrays(stack),
    )
