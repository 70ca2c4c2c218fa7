"""What the benchmarks of the CPU kernel share."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import pyopencl as cl
from harness import describe_machine
from numpy.typing import DTypeLike, NDArray

import dselect as ds

_RANDOM = np.random.default_rng(0).random(2**20 + 7, np.float32) - 0.5


def processor_queue() -> cl.CommandQueue:
    """A queue on this processor's OpenCL device, after a line that says what it is."""
    for resource in ds.discover().values():
        if isinstance(resource, cl.CommandQueue) and resource.device.type & cl.device_type.CPU:
            print(describe_machine())
            print(f"{resource.device.name}, driver {resource.device.driver_version}\n")
            return resource
    sys.exit("this benchmark needs an OpenCL driver for the processor; `dselect devices` says how to get one")


def parse_shape(text: str) -> tuple[int, int, int]:
    """M, N and K, from a command line's `MxNxK`."""
    m, n, k = map(int, text.split("x"))
    return m, n, k


def matrix(*shape: int, transposed: bool = False, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Random numbers, repeated: drawing a billion fresh ones would take longer than the benchmark."""
    array = np.empty((*shape[:-2], shape[-1], shape[-2]) if transposed else shape, dtype)
    flat = array.reshape(-1)
    for start in range(0, flat.size, _RANDOM.size):
        flat[start : start + _RANDOM.size] = _RANDOM[: flat.size - start]
    return array.mT if transposed else array


def require_close(result: NDArray[Any], expected: NDArray[Any]) -> None:
    """A wrong answer is not a fast one."""
    tolerance = 2e-3 if result.dtype == np.float16 else 1e-3
    if not np.abs(result - expected).max() <= tolerance * np.abs(expected).max():
        sys.exit(f"the kernel's {result.shape} result differs from NumPy's")
