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

    def with_heads_as_queries(self) -> Problem:
        """Heads that share their keys and have one query each, as in decoding, become one head's queries.

        That fills a kernel's tiles, and reads the keys once. Any other problem stays as it is.
        """
        if self.q.shape[-2] > 1 or self.q.ndim < 3 or self.causal or self.mask is not None:
            return self
        if self.score is not None and self.score.steps is None:
            return self
        shared = self.k, self.v, *(self.score.arrays if self.score else ())
        if any(array.ndim > 2 and array.shape[-3] > 1 for array in shared):
            return self
        return self._replace(q=self.q[..., None, :, 0, :], out=self.out[..., None, :, 0, :])
