"""Products in NumPy, for executors and for the caller's own thread."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from dselect.fusion import Fused
from dselect.fusion.operations import is_floating
from dselect.fusion.views import Array, broadcast, compact, conform
from dselect.gemm.product import ALL, Product
from dselect.gemm.row_panels import cuts, row_panels
from dselect.operations.dtypes import FLOAT32
from dselect.operations.masks import Mask, zero_dead_blocks

# A fused function runs on this many elements at a time, so that its temporaries stay in a core's L2 cache.
CHUNK_ELEMENTS = 1 << 16
# The usual size of a panel, for a product that cannot go straight into `out`.
PANEL_ELEMENTS = 1 << 18
# Multiplying one run of live blocks costs some 10 us in Python, which is this many multiply-adds.
RUN_MULTIPLY_ADDS = 1 << 20
# BLAS reaches about half of its speed on a band of this many rows.
HALF_SPEED_ROWS = 64


class Band(NamedTuple):
    """Adjacent rows whose blocks are live in the same places."""

    rows: slice
    depth: slice | Array  # the live columns of a
    runs: list[slice]  # of live columns of out


def multiply(product: Product) -> None:
    b = _widened_b(product)
    if product.prologue is None and product.a.dtype == b.dtype and _out_holds_product(product, b):
        _multiply_panel(product, b)
        return
    for batches, rows in row_panels(product, max(product.n, product.k), PANEL_ELEMENTS):
        panel = product.panel(rows, ALL, batches)
        a = conform(panel.a, b.dtype) if panel.prologue is None else _run_prologue(panel.prologue, panel.a, b)
        _multiply_panel(replace(panel, a=a, prologue=None), b[batches])


def _widened_b(product: Product) -> Array:
    """`b` in the dtype to multiply in. NumPy's 16-bit loops are hundreds of times slower than its float32."""
    if product.b.itemsize > 2 or not is_floating(product.b.dtype):
        return product.b
    owner = product.b_resident
    if owner is not None and owner.shape == product.b.shape[1:]:
        return broadcast(np.asarray(owner.astype(FLOAT32)), product.b.shape)
    return conform(product.b, FLOAT32)


def _out_holds_product(product: Product, b: Array) -> bool:
    return product.out.dtype == b.dtype and product.n_out == product.n


def _run_prologue(prologue: Fused, a: Array, b: Array) -> Array:
    result = np.empty(a.shape, b.dtype)
    for chunk in _chunks(a):
        result[chunk] = prologue.map_arrays(itemgetter(chunk))(a[chunk])
    return result


def _multiply_panel(product: Product, b: Array) -> None:
    if not product.masked:
        _multiply_dense(product, b)
    elif _skipping_pays(product):
        _multiply_live_blocks(product, b)
    else:
        _multiply_then_mask(product, b)


def _multiply_dense(product: Product, b: Array) -> None:
    in_place = _out_holds_product(product, b)
    _finish(product, np.matmul(product.a, b, out=product.out if in_place else None), in_place)


def _multiply_then_mask(product: Product, b: Array) -> None:
    a = product.a
    if product.a_mask is not None:
        a = np.array(a if a.strides[0] else a[:1])
        zero_dead_blocks(a, product.a_mask, product.mask_block)
    _multiply_dense(replace(product, a=broadcast(a, product.a.shape), a_mask=None, out_mask=None), b)
    if product.out_mask is not None:
        zero_dead_blocks(product.out, product.out_mask, product.mask_block)


def _multiply_live_blocks(product: Product, b: Array) -> None:
    if product.out_mask is not None:
        product.out[...] = 0
    b = b if b.strides[0] else b[:1]  # or gathering its rows would repeat it
    halves = np.split(b, 2, axis=-1) if product.gated else [b]
    in_place = _out_holds_product(product, b)
    unmasked = replace(product, a_mask=None, out_mask=None)
    for rows, depth, runs in _bands(product):
        a = product.a[:, rows, depth]
        for columns in runs:
            if in_place:
                z = np.matmul(a, b[:, depth, columns], out=product.out[:, rows, columns])
            else:
                z = np.concatenate([a @ half[:, depth, columns] for half in halves], axis=-1)
            if not in_place or _needs_finishing(product):
                _finish(unmasked.panel(rows, columns), z, in_place)


def _skipping_pays(product: Product) -> bool:
    """Whether many small products of live blocks take less time than one large one of everything."""
    masks = [mask for mask in (product.a_mask, product.out_mask) if mask is not None]
    bands = len(_band_starts(masks))
    live = float(np.prod([mask.mean() for mask in masks]))
    runs = bands if product.out_mask is None else bands * _runs_per_row(product.out_mask)
    dense = product.batch * product.m * product.n * product.k
    return dense * live * (1 + HALF_SPEED_ROWS * bands / product.m) + runs * RUN_MULTIPLY_ADDS < dense


def _runs_per_row(mask: Mask) -> float:
    return float(np.count_nonzero(mask[:, 1:] > mask[:, :-1]) + np.count_nonzero(mask[:, 0])) / len(mask)


def _band_starts(masks: list[Mask]) -> list[int]:
    changes = np.logical_or.reduce([(mask[1:] != mask[:-1]).any(axis=1) for mask in masks])
    return [0, *(np.flatnonzero(changes) + 1).tolist()]


def _bands(product: Product) -> Iterator[Band]:
    a_mask, out_mask, block = product.a_mask, product.out_mask, product.mask_block
    starts = _band_starts([mask for mask in (a_mask, out_mask) if mask is not None])
    stops = [start * block for start in starts[1:]] + [product.m]
    for start, stop in zip(starts, stops, strict=True):
        runs = [ALL] if out_mask is None else _runs(out_mask[start], block, product.n_out)
        depths = [ALL] if a_mask is None else _runs(a_mask[start], block, product.k) or [slice(0)]
        if runs:
            yield Band(slice(start * block, stop), depths[0] if len(depths) == 1 else np.r_[*depths], runs)


def _runs(live: Mask, block: int, size: int) -> list[slice]:
    edges = (np.flatnonzero(np.diff(live, prepend=False, append=False)) * block).tolist()
    return [slice(start, min(stop, size)) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def _needs_finishing(product: Product) -> bool:
    return product.alpha != 1 or product.c is not None or product.epilogue is not None


def _finish(product: Product, z: Array, in_place: bool = False) -> None:
    """Take `z = a @ b` the rest of the way to `out`, overwriting it. If `in_place`, it is `out`."""
    if not _needs_finishing(product):
        if not in_place:
            product.out[...] = z
        return
    for piece in _chunks(z):
        chunk = z[piece]
        if product.alpha != 1:
            chunk *= product.alpha
        if product.c is not None:
            chunk += np.multiply(compact(product.c[piece]), product.beta, dtype=z.dtype)
        if product.epilogue is not None:
            product.out[piece] = product.epilogue.map_arrays(itemgetter(piece))(chunk)
        elif not in_place:
            product.out[piece] = chunk


def _chunks(array: Array) -> Iterator[tuple[slice, slice]]:
    batch, rows, columns = array.shape
    return cuts(batch, rows, max(1, CHUNK_ELEMENTS // columns))
