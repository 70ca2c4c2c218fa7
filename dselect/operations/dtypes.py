"""The dtypes that kernels read. bfloat16 is known by its name, so that `ml_dtypes` stays optional."""

from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np

FLOAT32 = np.dtype(np.float32)
NUMBER_TYPES = int, float, complex  # Python's own, which have no say in a result's precision.
KERNEL_CHARS = "efd"  # Of the results that kernels compute: float16, float32 and float64.


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What `dtype` counts as in promotion: NumPy has no rules for bfloat16 beside most other types."""
    return FLOAT32 if is_bfloat16(dtype) else dtype


@lru_cache(maxsize=256)
def product_dtype(a: np.dtype[Any], b: np.dtype[Any]) -> np.dtype[Any]:
    """That of `numpy.matmul`, or its error."""
    return np.matmul.resolve_dtypes((widened(a), widened(b), None))[2]


def named(name: str) -> np.dtype[Any]:
    """The dtype of that name, for code that has no array to take it from."""
    try:
        return np.dtype(import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)
    except ModuleNotFoundError:
        raise ModuleNotFoundError("NumPy has no bfloat16 of its own: run pip install ml_dtypes") from None
