"""The one form of a matrix product that every kernel and the NumPy path work on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dselect.data import Resident
from dselect.fusion import Fused
from dselect.fusion.views import Array
from dselect.operations.dtypes import FLOAT32, is_bfloat16
from dselect.operations.masks import Mask

ALL = slice(None)


@dataclass(eq=False, slots=True)  # never changed, but a frozen one takes several times as long to make
class Product:
    """`out = epilogue(alpha * prologue(a) @ b + beta * c)`, validated, with no axis of size zero.

    All arrays are three-dimensional views, batch first, aligned and in native byte order. They are of
    `dtype`, except that `a` and `b` may be bfloat16 in a float32 product, `a` is whatever the prologue takes,
    and `out` is what the epilogue gives. On a queue, a `DeviceView` may stand in for any of them.
    The inputs may be read-only and have any strides that are multiples of the item size, zero and
    negative ones included. `out` has unit stride along its last axis, overlaps no input and starts
    uninitialised: dead blocks must be written too.
    """

    a: Array  # (batch, m, k)
    b: Array  # (batch, k, n)
    out: Array  # (batch, m, n_out)
    alpha: float = 1.0
    beta: float = 0.0
    c: Array | None = None  # (batch, m, n); None when beta is 0
    epilogue: Fused | None = None
    out_mask: Mask | None = None  # over (m, n_out), shared by the batch
    a_mask: Mask | None = None  # over (m, k), shared by the batch
    mask_block: int = 128
    # Set when the operand is a view of that resident's snapshot. It may be any view, in either role, so
    # layout keys need the role and the view's address, shape and strides.
    a_resident: Resident | None = None
    b_resident: Resident | None = None
    prologue: Fused | None = None  # its arrays are (batch, m, k); `a_mask` applies after it
    threads: int | None = None  # the most cores of the host's processor to use

    @property
    def batch(self) -> int:
        return int(self.a.shape[0])

    @property
    def m(self) -> int:
        return int(self.a.shape[1])

    @property
    def k(self) -> int:
        return int(self.a.shape[2])

    @property
    def n(self) -> int:
        return int(self.b.shape[2])

    @property
    def n_out(self) -> int:
        """Columns of the result: `n`, half of that under a gated epilogue, or 1 after a reduction."""
        return int(self.out.shape[2])

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the product, before the epilogue."""
        return FLOAT32 if is_bfloat16(self.b.dtype) else self.b.dtype

    @property
    def gated(self) -> bool:
        return self.epilogue is not None and self.epilogue.gated

    @property
    def masked(self) -> bool:
        return self.out_mask is not None or self.a_mask is not None

    @property
    def is_plain(self) -> bool:
        """Whether `a @ b` is all that is asked."""
        is_fused = self.prologue is not None or self.epilogue is not None
        return self.alpha == 1 and self.c is None and not is_fused and not self.masked

    @property
    def kind(self) -> tuple[Any, ...]:
        """What a launch may be prepared from: all but addresses, values and the masks' contents."""
        a, b, c, out, prologue, epilogue = self.a, self.b, self.c, self.out, self.prologue, self.epilogue
        return (
            a.shape, a.strides, a.dtype, type(a), self.a_resident is None,
            b.shape, b.strides, b.dtype, type(b), self.b_resident is None,
            out.strides, out.dtype, type(out),
            None if c is None else (c.strides, type(c)),
            prologue and (prologue.structure, *[array.strides for array in prologue.arrays]),
            epilogue and (epilogue.structure, *[array.strides for array in epilogue.arrays]),
            self.out_mask is None, self.a_mask is None, self.mask_block, self.alpha == 1, self.threads,
        )  # fmt: skip

    def panel(self, rows: slice = ALL, columns: slice = ALL, batches: slice = ALL) -> Product:
        """The product that fills `out[batches, rows, columns]`.

        Cut at multiples of `mask_block`: anywhere else the masks must be refined to smaller blocks.
        Everything is a view, except that some columns of a gated product need a copy of theirs from `b`.
        An epilogue that reduces needs all the columns.
        """
        rows = slice(*rows.indices(self.m)[:2])
        columns = slice(*columns.indices(self.n_out)[:2])
        block = math.gcd(self.mask_block, rows.start, columns.start if self.out_mask is not None else 0)
        is_whole = columns.stop - columns.start == self.n_out
        inner = ALL if is_whole else columns  # the product's own columns, which an epilogue may have fewer of
        return replace(
            self,
            a=self.a[batches, rows],
            b=self._take_columns(self.b[batches], inner),
            out=self.out[batches, rows, columns],
            c=None if self.c is None else self._take_columns(self.c[batches, rows], inner),
            epilogue=self.epilogue and self.epilogue.map_arrays(lambda x: x[batches, rows, inner]),
            prologue=self.prologue and self.prologue.map_arrays(lambda x: x[batches, rows]),
            out_mask=self._take_blocks(self.out_mask, rows, columns, block),
            a_mask=self._take_blocks(self.a_mask, rows, slice(0, self.k), block),
            mask_block=block if self.masked else self.mask_block,
            b_resident=self.b_resident if is_whole or not self.gated else None,
        )

    def _take_columns(self, array: Array, columns: slice) -> Array:
        if not self.gated or columns is ALL:
            return array[..., columns]
        halves = array[..., : self.n_out], array[..., self.n_out :]
        return np.concatenate([half[..., columns] for half in halves], axis=-1)

    def _take_blocks(self, mask: Mask | None, rows: slice, columns: slice, block: int) -> Mask | None:
        if mask is None:
            return None
        row_blocks = np.arange(rows.start, rows.stop, block) // self.mask_block
        column_blocks = np.arange(columns.start, columns.stop, block) // self.mask_block
        return mask.take(row_blocks, axis=0).take(column_blocks, axis=1)
