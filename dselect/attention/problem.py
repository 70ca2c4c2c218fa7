"""What NumPy and the kernels are asked to compute."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dselect.attention.score import Score
from dselect.fusion.views import Array


class Problem(NamedTuple):
    """No axis of `out` is empty. The other arrays' leading axes broadcast to its own.

    On a device with memory of its own, any of `q`, `k`, `v` and `out` may be a `DeviceView`.
    """

    q: Array
    k: Array
    v: Array
    out: Array
    scale: float
    causal: bool
    mask: Array | None
    mask_block: int
    score: Score | None

    @property
    def sum_dtype(self) -> np.dtype[Any]:
        """Of the scores, the weights and all sums."""
        return np.promote_types(self.out.dtype, np.float32)

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return (*self.out.shape[:-1], self.k.shape[-2])
