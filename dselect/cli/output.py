"""How the commands print. Results go to standard output, and progress to standard error.

Names come from drivers, files and stores, so nothing printed here is read as markup or as a terminal escape.
"""

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

# Output that goes to a file or a pipe is not wrapped to the 80 columns that rich would assume.
_UNWRAPPED_COLUMNS = 400


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def console(*, stderr: bool = False) -> Console:
    """A console with markup off. Pass it foreign text only through `printable`."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNWRAPPED_COLUMNS
    return _Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def printable(value: object, *, keep_lines: bool = False) -> str:
    """The value as text, with control characters, and any that the terminal cannot encode, spelled out."""
    text = "".join(
        char if char.isprintable() or (keep_lines and char == "\n") else ascii(char)[1:-1]
        for char in str(value)
    )
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: object = "", *, style: str = "", stderr: bool = False) -> None:
    """Prints a line or a paragraph, in a rich style such as "bold"."""
    console(stderr=stderr).print(Text(printable(text, keep_lines=True), style=style))


def table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, title: str = "", right: Collection[str] = ()
) -> None:
    """Prints a table. The columns named in `right` hold figures."""
    if title:
        say(title, style="bold")
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        grid.add_column(
            Text(printable(column)), justify="right" if column in right else "left", overflow="fold"
        )
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console().print(grid)


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields `advance(note="")`, to call after each of `total` steps. Off a terminal, prints one line."""
    if not sys.stderr.isatty():
        say(f"{description} ...", stderr=True)
        yield lambda note="": None
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    # Few redraws, because they take a core from whatever is being timed.
    with Progress(
        *columns,
        console=console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        step = bar.add_task(printable(description), total=total, note="")
        yield lambda note="": bar.update(step, advance=1, note=printable(note))


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def print_json(value: object) -> None:
    """Prints strict JSON, in which NaN and infinity become null."""
    print(json.dumps(_finite(value), indent=2))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def duration(seconds: float) -> str:
    """A time to three digits, in the unit that suits it."""
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:.0f} {unit}" if seconds / size >= 100 else f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} us"


def size(nbytes: float) -> str:
    """A number of bytes in the binary unit that suits it."""
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 2**power:
            return f"{round(nbytes / 2**power, 1):g} {unit}"
    return f"{nbytes:g} B"
