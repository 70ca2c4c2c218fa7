"""Whole numbers of tiles, warps and pages."""

import operator
from typing import Any

MAX_SIZE = 2**31 - 1  # Rows, columns and depth are 32-bit integers in the kernels; only offsets are wider.


def whole_number(name: str, value: Any, least: int = 1, most: int = MAX_SIZE) -> int:
    """Return `value` as an `int`, or raise an error that names it and its limits."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be at least {least} and at most {most}, not {number}")
    return number


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
