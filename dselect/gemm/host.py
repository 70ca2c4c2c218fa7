"""Products in NumPy, for executors and for the caller's own thread."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from dselect.gemm.call.arguments import Call
from dselect.gemm.call.execute import execute
from dselect.gemm.product import ALL, Product
from dselect.gemm.views import Array, Mask, broadcast, compact, conform, zero_dead_blocks

# An epilogue runs on this many elements at a time, so that its temporaries stay in a core's L2 cache.
CHUNK_ELEMENTS = 1 << 16
# A product that cannot go straight into `out` is made in panels of k rows, so about as large as `b`, within
# these bounds. BLAS packs `b` again for each one, which costs a few percent at MOST_PANEL_ROWS.
MOST_PANEL_ROWS = 1024
LEAST_PANEL_ELEMENTS = 1 << 18
# Multiplying one run of live blocks costs some 10 us in Python, which is this many multiply-adds.
RUN_MULTIPLY_ADDS = 1 << 20
# BLAS reaches about half of its speed on a band of this many rows.
HALF_SPEED_ROWS = 64


class Band(NamedTuple):
    """Adjacent rows whose blocks are live in the same places."""

    rows: slice
    depth: slice | Array  # the live columns of a
    runs: list[slice]  # of live columns of out


def run(call: Call) -> Any:
    if call.is_plain and call.dtype != np.float16:
        a = call.a if call.a_resident is None else call.a_resident.astype(call.dtype).array
        b = call.b if call.b_resident is None else call.b_resident.astype(call.dtype).array
        return np.matmul(a, b, out=call.out)
    return execute(call, multiply)


def multiply(product: Product) -> None:
    b = _widened_b(product)
    if not product.masked:
        _multiply_dense(product, b)
    elif _skipping_pays(product):
        _multiply_live_blocks(product, b)
    else:
        _multiply_then_mask(product, b)


def _widened_b(product: Product) -> Array:
    """`b` in the dtype to multiply in. NumPy's float16 loop is hundreds of times slower than its float32."""
    if product.dtype != np.float16:
        return product.b
    owner = product.b_resident
    if owner is not None and owner.shape == product.b.shape[1:]:
        return broadcast(owner.astype(np.dtype(np.float32)).array, product.b.shape)
    return conform(product.b, np.dtype(np.float32))


def _multiply_dense(product: Product, b: Array) -> None:
    if b.dtype == product.dtype and not product.gated:
        _finish(product, np.matmul(product.a, b, out=product.out), in_place=True)
        return
    panel_rows = max(min(product.k, MOST_PANEL_ROWS), LEAST_PANEL_ELEMENTS // max(product.n, product.k))
    for batches, rows in _pieces(product.batch, product.m, panel_rows):
        panel = product.panel(rows, ALL, batches)
        _finish(panel, np.matmul(conform(panel.a, b.dtype), b[batches]))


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
    in_place = b.dtype == product.dtype and not product.gated
    unmasked = replace(product, a_mask=None, out_mask=None)
    for rows, depth, runs in _bands(product):
        a = conform(product.a[:, rows, depth], b.dtype)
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
    for piece in _pieces(product.batch, product.m, max(1, CHUNK_ELEMENTS // product.n)):
        chunk = z[piece]
        if product.alpha != 1:
            chunk *= product.alpha
        if product.c is not None:
            chunk += np.multiply(compact(product.c[piece]), product.beta, dtype=z.dtype)
        if product.epilogue is not None:
            product.out[piece] = product.epilogue.map_arrays(itemgetter(piece))(chunk)
        elif not in_place:
            product.out[piece] = chunk


def _pieces(batch: int, m: int, rows: int) -> Iterator[tuple[slice, slice]]:
    """Batches and rows that cover a product, about so many rows at a time."""
    matrices = max(1, rows // m)
    for first in range(0, batch, matrices):
        for row in range(0, m, rows):
            yield slice(first, first + matrices), slice(row, row + rows)
