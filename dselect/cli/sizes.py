"""Read sizes and types as people type them, and as spreadsheets write them."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from dselect.opencl.integers import MAX_SIZE

AXES = ("m", "n", "k")

_DTYPES = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float", "single"),
    "float64": ("fp64", "f64", "double"),
}
# A code page's non-breaking space or apostrophe has been decoded as U+FFFD.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.\s'_\u2019\ufffd])\d{3}(\1\d{3})*(?!\1)([.,]0*)?")
_DECIMAL = re.compile(r"[-+]?\d{1,30}([.,]\d{0,30})?(e[-+]?\d{1,2})?", re.IGNORECASE)


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "float32"
    """Of the operands."""

    @property
    def product_dtype(self) -> str:
        return "float32" if self.dtype == "bfloat16" else self.dtype


def is_typed_shape(word: str) -> bool:
    return bool(re.fullmatch(r"[-+\d.\s,xX\xd7]*", word))


def typed_shapes(words: Sequence[str]) -> list[Shape]:
    """The shapes in some words of a command line: each is M,N,K or MxNxK, or three words M N K."""
    groups: list[list[str]] = []
    loose: list[str] = []
    for word in words:
        sizes = re.split(r"\s*[,xX\xd7\s]\s*", word.strip(", "))
        if len(sizes) > 1 and not loose:
            groups.append(sizes)
        elif len(loose := loose + sizes) >= len(AXES):
            groups, loose = [*groups, loose], []
    shapes = []
    for sizes in filter(None, [*groups, loose]):
        text = ",".join(sizes)
        if len(sizes) != len(AXES):
            raise ValueError(f"{text!r} is not a shape: write three sizes, as 1024 1024 256 or 1024,1024,256")
        m, n, k = (size(each, f"{text}: {axis}") for axis, each in zip(AXES, sizes, strict=True))
        shapes.append(Shape(m, n, k))
    return shapes


def size(cell: str, where: str, delimiter: str = ",") -> int:
    text = cell.lstrip("'=").strip('"')  # How spreadsheets mark a number as text: '1024 or ="1024".
    # A size is whole, so 1.024 and 1,024 can only be 1024. But 1.000 could be one or a thousand.
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text) and delimiter not in text:
        raise ValueError(f"{where} is {cell!r}, which is ambiguous: write {text[:-4]} or {text[:-4]}000")
    if grouped := _GROUPED.fullmatch(text):
        text = text.removesuffix(grouped[3] or "").replace(grouped[1], "")

    shown = repr(cell[:40]) if cell else "empty"
    if not _DECIMAL.fullmatch(text) or (number := Decimal(text.replace(",", "."))) != int(number):
        raise ValueError(f"{where} is {shown}, but must be a whole number")
    if not 1 <= number <= MAX_SIZE:
        raise ValueError(f"{where} is {shown}, but must be at least 1 and at most {MAX_SIZE}")
    return int(number)


def known_dtype(text: str) -> str | None:
    """NumPy's name for "fp16", "torch.half", "<class 'numpy.float16'>", rocBLAS's "f16_r" and the like."""
    word = text.lower().rpartition(".")[2].removesuffix("'>").removesuffix("_r")
    return next((name for name, others in _DTYPES.items() if word in (name, *others)), None)


def dtype_name(text: str) -> str:
    if (name := known_dtype(text)) is None:
        raise ValueError(f"{text[:40]!r} is not one of {', '.join(_DTYPES)}")
    return name
