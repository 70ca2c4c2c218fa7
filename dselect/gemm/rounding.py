"""Whole numbers of tiles, warps and pages."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
