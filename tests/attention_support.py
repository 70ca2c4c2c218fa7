"""Attention as the textbook has it, and operands to try."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pyopencl as cl

from dselect.attention import sdpa
from dselect.attention.heuristic import Sizes, ranked_tiles
from dselect.opencl.limits import hardware
from dselect.opencl.workspace import workspace


def textbook(q, k, v, *, scale=None, causal=False, block_mask=None, mask_block=128, score=None):
    q, k, v = (np.asarray(each).astype(np.float64) for each in (q, k, v))
    batch = np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    with np.errstate(all="ignore"):
        scores = (q.shape[-1] ** -0.5 if scale is None else scale) * q @ k.mT + np.zeros((*batch, 1, 1))
        scores = scores if score is None else score(scores)
        queries, keys = np.ogrid[: q.shape[-2], : k.shape[-2]]
        if causal:
            scores = np.where(keys <= queries, scores, -np.inf)
        if block_mask is not None:
            scores = np.where(block_mask[..., queries // mask_block, keys // mask_block], scores, -np.inf)
        greatest = scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores - greatest)
        return np.where(greatest == -np.inf, 0, weights / weights.sum(axis=-1, keepdims=True) @ v)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def operands(queries, keys, depth, value_depth=None, batch=(), dtype=np.float32):
    shapes = (queries, depth), (keys, depth), (keys, value_depth or depth)
    return [normal(*batch, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def random_mask(queries, keys, block, share=0.5, batch=(), seed=0):
    return np.random.default_rng(seed).random((*batch, -(-queries // block), -(-keys // block))) < share


def planned(arch, queries=4096, depth=64, real_bytes=4):
    return ranked_tiles(hardware(arch), Sizes(64, queries, depth, depth, real_bytes, 0))[0]


def posing_as_gpu(device):
    """A queue in a context of its own, which takes the GPU kernel."""
    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    workspace(queue).hardware = replace(hardware(device), family="generic")
    return queue


def run_with(tiles, queue, *args, **kwargs):
    """Attention with these tiles, and none to fall back on."""
    with mock.patch("dselect.attention.device.runner.ranked_tiles", return_value=(tiles,)):
        return sdpa.run(queue, *args, **kwargs)


def check(run, q, k, v, **options):
    """`run` is attention on one resource. Returns its result, once that has matched the textbook's."""
    result, expected = run(q, k, v, **options), textbook(q, k, v, **options)
    assert result.shape == expected.shape
    tolerance = {2: 2e-3, 4: 2e-5, 8: 1e-13}[result.dtype.itemsize]
    np.testing.assert_allclose(np.asarray(result), expected, rtol=tolerance, atol=tolerance)
    return result
