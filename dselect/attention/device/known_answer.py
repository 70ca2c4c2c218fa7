"""The check that each attention program passes before it serves a user."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl

from dselect.attention.device.launch import Launch
from dselect.attention.device.source import NO_SCORE, FusedScore
from dselect.attention.heuristic import GpuTiles, Tiles
from dselect.attention.problem import Problem
from dselect.fusion.views import Array
from dselect.opencl import checks
from dselect.opencl.workspace import workspace

HEADS = 2
ROW = 256  # The CPU kernel copies rows that lie this far apart, and reads others in place.
SCALE = 1 / 16  # Keeps the scores exact, and of order 1, so that every key counts.
ULPS = 256  # Allowed to a weight, for each unit of its score. A dropped or repeated key is far beyond that.


def check(
    queue: cl.CommandQueue, tiles: Tiles, dtypes: tuple[np.dtype[Any], ...], score: FusedScore, source: str
) -> None:
    """Ragged tiles of each width, and several steps of every loop, under each kind of mask."""
    queries, keys = 2 * tiles.block_queries - 1, 2 * tiles.block_keys + 11
    depth, value_depth = 21, 23
    if isinstance(tiles, GpuTiles):
        depth = tiles.query_depth - 3 if tiles.query_depth > tiles.step else 2 * tiles.step + 5
        value_depth = tiles.block_values - 1
    shapes = (queries, depth), (keys, depth), (keys, value_depth)
    q, k, v = (checks.small_integers((HEADS, *shapes[i]), dtypes[i], seed=i) for i in range(3))

    scores = SCALE * q.astype(np.float64) @ k.astype(np.float64).mT
    if score is not NO_SCORE:
        traced = scores.mT if score.is_transposed else scores
        score = score._replace(fused=score.fused.sample(traced.shape))
        with np.errstate(all="ignore"):
            traced = score.fused(traced.astype(np.promote_types(dtypes[-1], np.float32)))
        scores = (traced.mT if score.is_transposed else traced).astype(np.float64)

    spread_k, spread_v = (np.pad(each, [(0, 0), (0, 0), (0, -each.shape[-1] % ROW)]) for each in (k, v))
    for quarters, block, causal in (1, 0, False), (2, tiles.block_queries, False), (3, 3, True):
        count = tiles.block_queries * (4 + quarters) // 4 - 1
        rows, columns = np.ogrid[:count, :keys]
        visible, mask = (columns <= rows) | (not causal), None
        if block:
            mask = (rows[::block] + columns[:, ::block]) // block % 3 != 1
            visible &= mask[rows // block, columns // block]
        arrays = (spread_k[..., :depth], spread_v[..., :value_depth]) if causal else (k, v)
        out = np.full((HEADS, count, value_depth), np.nan, dtypes[-1])
        problem = Problem(q[:, :count], *arrays, out, SCALE, causal, mask, block or 1, None)
        Launch(workspace(queue), problem, tiles, source)(queue, problem, score.fused)
        _expect(out, np.where(visible, scores[:, :count], -np.inf), v.astype(np.float64))


def _expect(out: Array, scores: Array, values: Array) -> None:
    with np.errstate(all="ignore"):
        greatest = np.maximum(scores.max(axis=-1, keepdims=True), np.finfo(np.float64).min)
        weights = np.exp(scores - greatest)
        totals = weights.sum(axis=-1, keepdims=True)
        answer = np.where(totals == 0, 0, weights @ values / totals)
        # A score function may give huge scores, whose weights are only as good as their last bits.
        size = 1 + np.where(np.isfinite(greatest) & (totals > 0), abs(greatest), 0)
        tolerance = ULPS * np.finfo(np.promote_types(out.dtype, np.float32)).eps * size
    checks.expect(out, answer, tolerance + 2 * np.finfo(out.dtype).eps)
