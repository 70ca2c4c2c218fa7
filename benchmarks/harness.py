"""What every benchmark shares: fair timing, the public data, and a table of figures beside their targets."""

from __future__ import annotations

import csv
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

# OpenBLAS's threads spin for about a tenth of a second after a call, on cores that the next contestant needs.
BLAS_SPIN_SECONDS = 0.12


def interleaved(
    contestants: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 3,
    turn_seconds: float = 0.05,
    pause_seconds: float = BLAS_SPIN_SECONDS,
    warm_up: bool = True,
) -> dict[str, float]:
    """Seconds per call of each contestant, taking turns so that all meet the same machine.

    A turn is a pause, then calls for `turn_seconds` (at least one). The figure is the median call of the
    contestant's best turn: the median ignores a lucky call, and the best turn ignores a noisy neighbour.
    """
    if warm_up:
        for call in contestants.values():
            call()
    best = dict.fromkeys(contestants, float("inf"))
    for _ in range(rounds):
        for name, call in contestants.items():
            time.sleep(pause_seconds)
            best[name] = min(best[name], statistics.median(_turn(call, turn_seconds)))
    return best


def _turn(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def describe_machine() -> str:
    """The processor, Python, NumPy and its BLAS, with a warning if the BLAS has been handicapped."""
    from dselect.backends.silicon import processor_name  # Late, so that the rest can time an older release.

    blas = ", ".join(
        f"{pool['internal_api']} {pool['version']} ({pool.get('architecture')}, {pool['num_threads']} cores)"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    )
    text = (
        f"{processor_name()}; Python {platform.python_version()}; "
        f"NumPy {np.__version__} on {blas or 'an unknown BLAS'}"
    )
    if "OPENBLAS_CORETYPE" in os.environ:
        text += "\nOPENBLAS_CORETYPE is set, so NumPy may not be using its best kernel: unset it."
    return text


def data_folder() -> Path:
    """The folder of public measurements: $DSELECT_DATA, or ../shared/data beside the checkout."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("DSELECT_DATA", default))
    if not folder.is_dir():
        sys.exit(f"this benchmark reads public data from {folder}, which is missing; set DSELECT_DATA")
    return folder


def read_rows(file_name: str) -> list[dict[str, str]]:
    """The rows of one CSV file in the data folder."""
    with (data_folder() / file_name).open(newline="") as file:
        return list(csv.DictReader(file))


@dataclass(frozen=True)
class Figure:
    """One measurement, and the bound that it should meet, if any."""

    measure: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"
    note: str = ""

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    @property
    def target(self) -> str:
        bounds = (("at least", self.at_least), ("at most", self.at_most))
        return ", ".join(f"{words} {bound:g}{self.unit}" for words, bound in bounds if bound is not None)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Prints a Markdown table with aligned columns."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    print(flush=True)


def print_figures(figures: Sequence[Figure]) -> bool:
    """Prints each figure beside its target, and returns whether all were met."""
    rows = [
        (
            figure.measure,
            f"{figure.value:.4g}{figure.unit}",
            figure.target,
            ("met" if figure.met else "MISSED") if figure.target else "",
            figure.note,
        )
        for figure in figures
    ]
    print_table(("Measure", "Figure", "Target", "Verdict", "Note"), rows)
    return all(figure.met for figure in figures)
