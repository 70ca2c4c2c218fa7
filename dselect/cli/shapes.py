"""Read the products to tune from arguments, and from CSV files as people and spreadsheets save them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from dselect.cli.sizes import AXES, Shape, dtype_name, is_typed_shape, known_dtype, size, typed_shapes
from dselect.core.errors import warn

MAX_FILE_BYTES = 4 * 1024 * 1024
MAX_SHAPES = 10_000  # Distinct ones. Each takes seconds to tune.

_DELIMITERS = ",;\t| "
_LINES_BEFORE_HEADER = 100
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # How .xlsx or .ods, and .xls, files begin.
_SYNONYMS = {
    "batch": re.compile(r"bs?|(n|num)?batch(es|size|count)?"),
    "dtype": re.compile(r"(a|in|input)(d|data)?type|datatype|precision"),
}
_OTHER_DTYPE = re.compile(r"(int|float|fp|complex|\b[iuf])\d", re.IGNORECASE)
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A|#+$|\d+$)")  # Not a spreadsheet's #DIV/0! or ####, nor row #12.
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean)\b:?", re.IGNORECASE)
_PROSE = re.compile(r"\W*([^\W\d]+\W? +){3}")
_NUMBER = r"(?<![^\s,;|\"'(\[=x\xd7])\d[\d._]*(?:e\+?\d+)?(?![^\s,;|\")\]x\xd7])"  # Not in a date or a name.
_THREE_SIZES = re.compile(rf"{_NUMBER}(?:(?:[\s,;|\"'x\xd7]|[nk]=)+{_NUMBER}){{2}}", re.IGNORECASE)


def read_shapes(arguments: Sequence[str], ignored_columns: Collection[str] = ()) -> list[Shape]:
    """The distinct shapes, in order, that the arguments give: typed out, or in CSV files."""
    shapes: dict[Shape, None] = {}
    for is_typed, words in itertools.groupby(arguments, is_typed_shape):
        files = (shape for path in words for shape in _read_file(path, ignored_columns))
        for shape in typed_shapes(list(words)) if is_typed else files:
            shapes[shape] = None
            if len(shapes) > MAX_SHAPES:
                raise ValueError(f"there are more than {MAX_SHAPES} shapes; tune them in several runs")
    return list(shapes)


def _read_file(path: str, ignored_columns: Collection[str]) -> list[Shape]:
    lines = _read_lines(path)
    delimiter, start, names = _find_header(path, lines)
    shapes: list[Shape] = []
    skipped = [str(number) for number, line in enumerate(lines[:start], 1) if _holds_sizes(line)]
    for number, cells in _rows(path, lines, start, delimiter):
        where = f"{path}, line {number}"
        row = {name: cell for name, cell in zip(names, cells, strict=False) if name not in ignored_columns}
        filled = [cell for cell in cells if cell.strip("-=:`")]
        sizes = tuple(row.get(axis, "") for axis in AXES)
        text = ",".join(cells)
        mention = [str(number)] if len(re.findall(_NUMBER, text)) >= len(AXES) else []
        if not filled:
            continue
        if set(AXES) <= set(heading := list(map(_column_name, cells))):  # Another table begins.
            names = names if _COMMENT.match(cells[0]) else _columns(heading, where)
        elif _COMMENT.match(cells[0]) or (_SUMMARY.fullmatch(filled[0]) and _sums_up(sizes, shapes)):
            skipped += mention
        elif any(cell.isdecimal() for cell in cells[len(names) :]):  # Its sizes would come from wrong cells.
            raise ValueError(f"{where}: there are more cells than the header has; write 1,024 as 1024")
        elif delimiter == "," and _is_split(sizes):
            raise ValueError(f"{where}: a comma seems to have split a size; write 1,024 as 1024")
        elif any(sizes) and (len(filled) > 1 or not filled[0].lstrip("`")[0].isalpha()):
            shapes.append(_shape(row, where, delimiter))
        elif _THREE_SIZES.search(text):
            raise ValueError(f"{where}: its sizes are not under m, n and k; separate them by {delimiter!r}")
        else:
            skipped += mention
    if not shapes:
        raise ValueError(f"{path} has a header but no shapes")
    if skipped:
        warn(f"{path}: skipped the comment, title or total on line {', '.join(skipped[:20])}")
    return shapes


def _read_lines(path: str) -> list[str]:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise ValueError(f"{path!r} is neither a shape, such as 1024,1024,256, nor a file") from None
    if data.startswith(_SPREADSHEETS):
        raise ValueError(f"{path} is a spreadsheet: save it as CSV")
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB for a shape file")
    text = data.decode(json.detect_encoding(data), "replace")  # What we read is ASCII in every code page.
    return [line.strip(" \n\ufeff\x1a") + "\n" for line in io.StringIO(text, newline=None)]


def _find_header(path: str, lines: list[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the index of the first line of data, and the columns' names."""
    for index, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        for delimiter in _DELIMITERS:
            if _is_bare_table(lines[: index + 1], delimiter):
                return delimiter, 0, list(AXES)
            names = list(map(_column_name, _cells(line.lstrip("# "), delimiter)))
            # Split at spaces, a title such as "Sizes m n k for the model" would pass for the header.
            if set(AXES) <= set(names) and (delimiter != " " or _heads(names, lines[index + 1 :])):
                return delimiter, index + 1, _columns(names, f"{path}, line {index + 1}")
        if _holds_sizes(line) and not _PROSE.match(line):  # It must not pass for a title.
            break
    raise ValueError(
        f"{path} has no header with columns m, n and k above its sizes; begin it with a line such as m,n,k"
    )


def _holds_sizes(line: str) -> bool:
    return bool(_THREE_SIZES.search(line)) and not line.startswith("#")


def _is_bare_table(lines: list[str], delimiter: str) -> bool:
    """Whether the last line is three numbers, below nothing that could be a header or a damaged row."""
    cells = list(filter(str.strip, _cells(lines[-1], delimiter)))
    if len(cells) != len(AXES) or not all(re.fullmatch(r"\d[\d.,\s_]*([eE]\+?\d+)?", cell) for cell in cells):
        return False
    named = (re.findall(r"\b[mnk]\b", line.lower()) for line in lines)
    if any(set(axes) == set(AXES) and tuple(axes[:3]) != AXES for axes in named):  # In another order.
        return False
    above = (_cells(line, delimiter) for line in lines[:-1] if not _COMMENT.match(line))
    return all(sum(map(bool, cells)) <= 1 for cells in above)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True))


def _columns(names: list[str], where: str) -> list[str]:
    """The names, with a synonym standing in for a column that is missing."""
    if repeated := [name for name in Shape._fields if names.count(name) > 1]:
        raise ValueError(f"{where}: two columns are called {repeated[0]}")
    if "a" in names:  # Beside a column A, a column B describes an operand.
        names = ["" if name == "b" else name for name in names]
    for field, synonym in _SYNONYMS.items():
        found = [] if field in names else list(filter(synonym.fullmatch, names))
        if len(found) > 1:
            raise ValueError(f"{where}: {' and '.join(found)} could both be the {field}; call one {field}")
        names = [field if name in found else name for name in names]
    return names


def _heads(names: list[str], lines: list[str]) -> bool:
    below = next((line.split() for line in lines if line.strip("-= \n")), [])
    return len(below) == len(names) and any(map(str.isdecimal, below[names.index("m")]))


def _column_name(cell: str) -> str:
    """Its letters and digits in lower case, without a note in brackets: "M (rows)*" is m."""
    return re.sub(r"[(\[].*|[\W_]", "", cell, flags=re.DOTALL).lower()


def _rows(path: str, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # A strict reader notices an open quote, which would swallow the rest, but allows no space after a quote.
    body = (re.sub(f'(?<=") +(?=[{delimiter}])', "", line) for line in lines[start:])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield start + reader.line_num, [cell.replace("\u200b", "").strip() for cell in cells]
    except csv.Error as error:
        raise ValueError(f"{path}, line {start + reader.line_num}: {error}; look for an open quote") from None


def _is_split(sizes: Sequence[str]) -> bool:
    """Whether one is the 024 of an unquoted 1,024. Sizes that are padded with zeros are of one length."""
    return any(re.fullmatch(r"0\d\d", cell) for cell in sizes) and min(map(len, sizes)) < 3


def _sums_up(cells: Sequence[str], above: Sequence[Shape]) -> bool:
    """Whether a row labelled "sum" or "mean" is that of the last few rows, and not a layer of that name."""
    try:
        sizes = [size(cell, "") for cell in cells]
    except ValueError:
        return True
    totals = [0, 0, 0]
    for shape in reversed(above):
        totals = [total + each for total, each in zip(totals, shape[:3], strict=True)]
        if totals == sizes:
            return True
    return bool(above) and all(
        abs(total / len(above) - each) < 1 for total, each in zip(totals, sizes, strict=True)
    )


def _shape(row: dict[str, str], where: str, delimiter: str) -> Shape:
    m, n, k = (size(row.get(axis, ""), f"{where}: {axis}", delimiter) for axis in AXES)
    try:
        batch = size(row.get("batch") or "1", "batch", delimiter)
        # A column called "type" may as well tell a forward pass from a backward one.
        kind = row.get("type", "")
        default = kind if known_dtype(kind) or _OTHER_DTYPE.search(kind) else "float32"
        return Shape(m, n, k, batch, dtype_name(row.get("dtype") or default))
    except ValueError as error:
        raise ValueError(f"{where}: {error}; --batch and --dtype take the place of their columns") from None
