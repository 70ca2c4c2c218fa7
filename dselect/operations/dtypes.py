"""The dtypes that kernels read. bfloat16 is known by its name, so that `ml_dtypes` stays optional."""

from typing import Any

import numpy as np

FLOAT32 = np.dtype(np.float32)


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"
