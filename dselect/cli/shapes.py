"""Read the sizes of products from arguments, and from CSV files as people and spreadsheets save them."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path

from dselect.gemm.config import MAX_SIZE

Shape = tuple[int, ...]  # m, n, k
Row = tuple[int, list[str]]  # Its line number, and its cells.

MAX_FILE_BYTES = 4 * 1024 * 1024
MAX_SHAPES = 10_000  # Distinct ones. Each takes seconds to tune.

_AXES = ("m", "n", "k")
_DELIMITERS = ",;\t| "
_LINES_BEFORE_HEADER = 100
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # How .xlsx or .ods, and .xls, files begin.

_TYPED_SHAPE = re.compile(r"[-+\d.\s]*([,x\N{MULTIPLICATION SIGN}][-+\d.\s]*)*", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '_\N{RIGHT SINGLE QUOTATION MARK}])\d{3}(\1\d{3})*(?!\1)([.,]0*)?")
_DECIMAL = re.compile(r"[-+]?\d{1,30}([.,]\d{0,30})?(e[-+]?\d{1,2})?", re.IGNORECASE)
_COMMENT = re.compile(
    r"#(?![A-Z/0]+[!?]|N/A|#+$|\d+$)"
)  # Not a spreadsheet's #DIV/0! or ####, nor a row's #12.
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean)\b:?", re.IGNORECASE)


def read_shapes(arguments: Iterable[str]) -> list[Shape]:
    """The distinct shapes, in order, that the arguments give. Each is M,N,K or the path of a CSV file."""
    shapes: dict[Shape, None] = {}
    for argument in arguments:
        for shape in [_parse_shape(argument)] if _TYPED_SHAPE.fullmatch(argument) else _read_file(argument):
            shapes[shape] = None
            if len(shapes) > MAX_SHAPES:
                raise ValueError(f"{argument}: more than {MAX_SHAPES} shapes; tune them in several runs")
    return list(shapes)


def _parse_shape(text: str) -> Shape:
    sizes = re.split(r"[,xX\N{MULTIPLICATION SIGN}]", text)
    if len(sizes) != len(_AXES):
        raise ValueError(f"{text!r} is not a shape: write three sizes as M,N,K, such as 1024,1024,256")
    return tuple(_size(size.strip(), f"{text}: {axis}", ",") for axis, size in zip(_AXES, sizes, strict=True))


def _read_file(path: str) -> Iterator[Shape]:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise ValueError(f"{path!r} is neither a shape, such as 1024,1024,256, nor a file") from None
    if data.startswith(_SPREADSHEETS):
        raise ValueError(f"{path} is a spreadsheet: save it as CSV")
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB for a shape file")

    lines = io.StringIO(_decode(data), newline=None).readlines()
    delimiter, start, names = _find_table(path, lines)
    columns = [names.index(axis) for axis in _AXES]
    rows = [row for row in _rows(path, lines, start, delimiter) if not _is_remark(row[1], columns)]
    if not rows:
        raise ValueError(f"{path} has a header but no shapes")
    for number, cells in rows:
        where = f"{path}, line {number}"
        if any(cell.isdecimal() for cell in cells[len(names) :]):  # Its sizes would be read from wrong cells.
            raise ValueError(f"{where}: there are more cells than the header has; write 1,024 as 1024")
        cells += [""] * (len(names) - len(cells))
        yield tuple(_size(cells[names.index(axis)], f"{where}: {axis}", delimiter) for axis in _AXES)


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # Sizes are ASCII in every other legacy encoding too.
    # Byte-order marks, zero-width spaces, and the end-of-file mark of DOS.
    return re.sub("[\ufeff\u200b\x1a]", "", text)


def _find_table(path: str, lines: list[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the index of the first line of data, and the columns' names."""
    for index, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        for delimiter in _DELIMITERS:
            names = [_column_name(cell) for cell in _split(line.removeprefix("#"), delimiter)]
            # Split at spaces, a title such as "Sizes m n k for the model" would pass for the header.
            if set(_AXES) <= set(names) and (delimiter != " " or _has_numbers_below(lines, index, names)):
                if repeated := [axis for axis in _AXES if names.count(axis) > 1]:
                    raise ValueError(f"{path}, line {index + 1}: two columns are called {repeated[0]}")
                return delimiter, index + 1, names

    first = next((line for line in lines if line.strip() and not line.startswith("#")), "")
    for delimiter in _DELIMITERS:
        cells = _split(first, delimiter)
        if len(cells) == len(_AXES) and all(cell.isdecimal() for cell in cells):
            return delimiter, 0, list(_AXES)
    raise ValueError(f"{path} has no header with columns m, n and k; begin it with a line such as m,n,k")


def _has_numbers_below(lines: list[str], index: int, names: list[str]) -> bool:
    below = next((line.split() for line in lines[index + 1 :] if line.strip("-= \n")), [])
    return len(below) == len(names) and any(map(str.isdecimal, below[names.index("m")]))


def _column_name(cell: str) -> str:
    """Lower case, without marks or a note in brackets: "M (rows)*" is m."""
    return re.split(r"[(\[]", cell)[0].strip("#*:' ").lower()


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(_rows("", [line], 0, delimiter))[1]
    except ValueError:
        return []


def _rows(path: str, lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    # A strict reader notices an open quote, which would swallow the rest, but allows no space after a quote.
    padding = re.compile(f'(?<=") +(?=[{delimiter}])')
    body = (padding.sub("", line.strip(" \n") + "\n") for line in lines[start:])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield start + reader.line_num, [unicodedata.normalize("NFKC", cell).strip() for cell in cells]
    except csv.Error as error:
        raise ValueError(f"{path}, line {start + reader.line_num}: {error}; look for an open quote") from None


def _is_remark(cells: list[str], columns: list[int]) -> bool:
    """Whether a row is blank, a rule, a comment, a note, a total or the header again."""
    filled = [cell for cell in cells if cell.strip("-=:`")]
    sizes = [cells[column] for column in columns if column < len(cells)]
    return (
        not filled
        or not any(sizes)
        or bool(_COMMENT.match(cells[0]))
        or (len(filled) == 1 and filled[0][0].isalpha())
        or bool(_SUMMARY.fullmatch(filled[0]))
        or tuple(map(_column_name, sizes)) == _AXES
    )


def _size(cell: str, where: str, delimiter: str) -> int:
    text = cell.lstrip("'=").strip('"')  # How spreadsheets mark a number as text: '1024 or ="1024".
    grouped = _GROUPED.fullmatch(text)
    # A size is whole, so 1.024 and 1,024 can only be 1024. But 1.000 could be one or a thousand.
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text) and delimiter not in text:
        raise ValueError(f"{where} is {cell!r}, which is ambiguous: write {text[:-4]} or {text[:-4]}000")
    if grouped:
        text = text.removesuffix(grouped[3] or "").replace(grouped[1], "")

    shown = repr(cell[:40]) if cell else "empty"
    if not _DECIMAL.fullmatch(text) or (size := Decimal(text.replace(",", "."))) != int(size):
        raise ValueError(f"{where} is {shown}, but must be a whole number")
    if not 1 <= size <= MAX_SIZE:
        raise ValueError(f"{where} is {shown}, but must be at least 1 and at most {MAX_SIZE}")
    return int(size)
