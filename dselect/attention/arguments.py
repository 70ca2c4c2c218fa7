"""The arguments of `sdpa`, checked."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dselect.operations.dtypes import KERNEL_CHARS, widened
from dselect.operations.functions import Function, check_function
from dselect.operations.masks import Mask, as_mask, block_size, fit_mask, live_share
from dselect.operations.operands import Operand, as_operand
from dselect.operations.task import ELEMENT_COST

Shape = tuple[int, ...]


class AttentionCall(NamedTuple):
    """A valid call. Nothing is copied or cast yet, since scheduling reads one several times."""

    q: Operand
    k: Operand
    v: Operand
    scale: float
    causal: bool
    block_mask: Mask | None
    mask_block: int
    score: Function | None
    keep: bool
    dtype: np.dtype[Any]  # of the result
    shape: Shape  # likewise

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        return self.q, self.k, self.v

    @property
    def functions(self) -> Mapping[str, Function | None]:
        return {"score": self.score}

    @property
    def scores_shape(self) -> Shape:
        return (*self.shape[:-1], self.k.shape[-2])

    @property
    def live_scores(self) -> float:
        """About how many scores the masks leave to compute."""
        queries, keys = self.q.shape[-2], self.k.shape[-2]
        diagonal = min(queries, keys)
        per_head = diagonal * (queries - (diagonal - 1) / 2) if self.causal else queries * keys
        return math.prod(self.shape[:-2]) * per_head * live_share(self.block_mask)

    @property
    def elements(self) -> int:
        """Those read and written."""
        return self.q.size + self.k.size + self.v.size + math.prod(self.shape)

    @property
    def cost(self) -> int:
        per_score = self.q.shape[-1] + self.v.shape[-1] + ELEMENT_COST
        return int(self.live_scores * per_score) + self.elements * ELEMENT_COST

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What to submit with `sdpa`, for this call."""
        return self.operands, {name: getattr(self, name) for name in parse.__kwdefaults__ or ()}


def parse(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: Any = None,
    causal: Any = False,
    block_mask: Any = None,
    mask_block: Any = 128,
    score: Any = None,
    keep: Any = False,
) -> AttentionCall:
    q, k, v = as_operand("q", q), as_operand("k", k), as_operand("v", v)
    dtype, shape = _result_dtype(q.dtype, k.dtype, v.dtype), _result_shape(q.shape, k.shape, v.shape)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else _real("scale", scale)
    if score is not None:
        check_function("score", score)
    mask_block = block_size(mask_block)
    if block_mask is not None:
        scores_shape = *shape[:-1], k.shape[-2]
        block_mask = fit_mask("block_mask", as_mask("block_mask", block_mask), scores_shape, (), mask_block)
    causal, keep = _flag("causal", causal), _flag("keep", keep)
    return AttentionCall(q, k, v, scale, causal, block_mask, mask_block, score, keep, dtype, shape)


parse.__qualname__ = "sdpa"  # the name in Python's own errors about missing or unknown arguments


@lru_cache(maxsize=256)
def _result_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    if all(widened(each).kind in "biuf" for each in dtypes):
        dtype = np.result_type(*map(widened, dtypes))
        if dtype.char in KERNEL_CHARS:
            return dtype
    q, k, v = dtypes
    raise TypeError(
        f"q, k and v have dtypes {q}, {k} and {v}, and attention is computed in float16, bfloat16, float32 "
        "or float64; cast them with .astype()"
    )


@lru_cache(maxsize=1024)
def _result_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    for name, shape in ("q", q), ("k", k), ("v", v):
        if len(shape) < 2:
            raise ValueError(
                f"{name} has shape {shape}, but needs axes (..., positions, features); "
                f"for one position, pass {name}[None]"
            )
    if q[-1] != k[-1]:
        raise ValueError(
            f"q has shape {q} and k has shape {k}, but their last axes must be equal: "
            "pass q as (..., queries, features) and k as (..., keys, features)"
        )
    if k[-2] != v[-2]:
        raise ValueError(
            f"k has shape {k} and v has shape {v}, but there must be one value for each key: "
            "pass both as (..., keys, features)"
        )
    try:
        return *np.broadcast_shapes(q[:-2], k[:-2], v[:-2]), q[-2], v[-1]
    except ValueError:
        raise ValueError(
            f"q, k and v have shapes {q}, {k} and {v}, whose leading axes do not broadcast; where several "
            "heads share their keys, give q leading axes (groups, heads), and k and v (groups, 1)"
        ) from None


def _real(name: str, value: Any) -> float:
    """A Python number, so that a NumPy float64 such as `1 / np.sqrt(d)` widens nothing."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"{name} is a {type(value).__name__}; pass one real number, or scale by arrays in score"
        )
    return float(value)


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, (int, np.bool_, np.integer)):
        return bool(value)
    raise TypeError(f"{name} is a {type(value).__name__}; pass True or False")
