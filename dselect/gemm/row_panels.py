"""Cuts a product into panels of whole rows, so that what is computed on the way is never of full size."""

from collections.abc import Iterator

from dselect.fusion import Fused
from dselect.gemm.product import Product
from dselect.opencl.integers import ceil_div, round_up

# Each panel reads and packs all of `b` again. That costs a few percent at the first of these, and below the
# second it takes longer than the multiplication.
AMPLE_ROWS = 1024
SCANT_ROWS = 128

_STORED = {"f": "ef", "d": "d"}  # for each accumulator


def needs_whole_rows(product: Product) -> bool:
    return product.prologue is not None or (product.epilogue is not None and follows_kernel(product.epilogue))


def follows_kernel(epilogue: Fused) -> bool:
    """Whether it needs a pass of its own: to reduce, or for a dtype that no GEMM kernel stores."""
    return epilogue.reduces or epilogue.dtype.char not in _STORED[epilogue.structure.accumulator.char]


def row_panels(product: Product, columns: int, usual_elements: int) -> Iterator[tuple[slice, slice]]:
    """The batches and rows of each panel, for intermediate arrays with so many columns."""
    rows = min(product.k, AMPLE_ROWS)
    if needs_whole_rows(product):  # a small part of the array that it saves, or else of `b`
        rows = min(rows, max(product.batch * product.m // 8, min(product.k // 4, SCANT_ROWS)))
    rows = max(rows, usual_elements // columns, 1)
    if rows < product.m:
        rows = ceil_div(product.m, ceil_div(product.m, rows))  # all alike, with no sliver at the end
        if product.masked and rows > product.mask_block:
            rows = round_up(rows, product.mask_block)
    return cuts(product.batch, product.m, rows)


def cuts(batch: int, m: int, rows: int) -> Iterator[tuple[slice, slice]]:
    """Batches and rows that cover a product, about so many rows at a time."""
    matrices = max(1, rows // m)
    for first in range(0, batch, matrices):
        for row in range(0, m, rows):
            yield slice(first, first + matrices), slice(row, row + rows)
