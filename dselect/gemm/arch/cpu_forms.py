"""What the CPU kernel's forms do with a product. kernels/cpu_gemm.cl explains them."""

from typing import NamedTuple

from dselect.gemm.config import GemmDesc

# (rows, vectors), by the number of vector registers. Sums, one row of b and one element of a must fit.
# The first packed tile is the general one. In the dot form the second number counts columns.
TILES: dict[int, dict[str, tuple[tuple[int, int], ...]]] = {
    32: {"cpu": ((6, 4), (8, 3), (8, 2)), "cpu_stream": ((8, 3),), "cpu_dot": ((4, 4), (8, 1))},
    16: {"cpu": ((6, 2), (4, 3)), "cpu_stream": ((6, 2),), "cpu_dot": ((2, 4), (8, 1))},
}
LINE_BYTES = 64  # Of the caches.
FEW_ROWS = 192  # Up to about here, bringing b takes a noticeable share of the time.


class Tile(NamedTuple):
    form: str
    m: int
    n: int


class Shape(NamedTuple):
    """The product as the kernel sees it, which may be transposed."""

    m: int
    n: int
    k: int
    a_transposed: bool
    b_transposed: bool
    transposed: bool
    a_bytes: int  # Of an element.
    b_bytes: int


def shape_of(desc: GemmDesc, transposed: bool) -> Shape:
    a_bytes, b_bytes = (2 if narrow else desc.dtype.itemsize for narrow in (desc.a_bfloat16, desc.b_bfloat16))
    if not transposed:
        return Shape(desc.m, desc.n, desc.k, desc.a_transposed, desc.b_transposed, False, a_bytes, b_bytes)
    a_transposed = desc.n > 1 and not desc.b_transposed  # One column of b is as good as a row.
    return Shape(desc.n, desc.m, desc.k, a_transposed, not desc.a_transposed, True, b_bytes, a_bytes)


def vector_lanes(desc: GemmDesc) -> int:
    return min(16, max(2, desc.hardware.vector_bits // 8 // desc.accumulator_bytes))


def has_narrow_vectors(desc: GemmDesc) -> bool:
    """Narrower than a cache line, as NARROW_VECTORS in kernels/cpu_prefetch.cl."""
    return desc.hardware.vector_bits < 8 * LINE_BYTES


def tiles(desc: GemmDesc, form: str) -> list[Tile]:
    per_register = 1 if form == "cpu_dot" else vector_lanes(desc)
    sizes = TILES[32 if desc.hardware.max_registers >= 32 else 16][form]
    return [Tile(form, rows, width * per_register) for rows, width in sizes]


def multiplies_pairs(desc: GemmDesc, form: str) -> bool:
    """Whether to plan for `vdpbf16ps`. Where it turns out to be missing, that plan is still a fair one."""
    return form == "cpu" and desc.a_bfloat16 and desc.b_bfloat16 and desc.hardware.vector_bits == 512


def packs_a(desc: GemmDesc, shape: Shape, form: str) -> bool:
    widens = shape.a_bytes == 2 and form != "cpu_dot" and not multiplies_pairs(desc, form)
    return form != "cpu_axpy" and (shape.a_transposed or widens)


def is_prepacked(desc: GemmDesc, shape: Shape, form: str) -> bool:
    return form == "cpu" and desc.b_resident and not shape.transposed


def packed_bytes(desc: GemmDesc, shape: Shape) -> int:
    """Of an element of b in the packed form, which widens float16 and keeps bfloat16."""
    return desc.accumulator_bytes if desc.dtype.itemsize == 2 else shape.b_bytes


def shares_panels(form: str, is_one_pass: bool, packs_a: bool, transposed: bool) -> bool:
    """Whether a block can be cut into short units at no cost: one after another, they use one panel of b."""
    return form in ("cpu", "cpu_dot") and is_one_pass and not packs_a and not transposed
