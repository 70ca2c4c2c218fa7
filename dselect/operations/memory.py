"""Refusing a result that the machine cannot hold.

Linux may grant an allocation that it cannot back, and kill the process minutes later.
"""

import math
import os
from functools import cache
from typing import Any

import numpy as np


def check_memory(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > memory_bytes():
        raise MemoryError(
            f"the {dtype} result of shape {shape} takes {nbytes / 2**30:,.1f} GiB "
            f"({nbytes:,} bytes), and this machine has {memory_bytes() / 2**30:,.1f} GiB of memory; "
            "compute it in parts, or pass matmul a numpy.memmap as out"
        )


@cache
def memory_bytes() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, OSError, ValueError):  # Windows, where a failed allocation says so at once
        return math.inf
