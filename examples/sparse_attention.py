"""Block-sparse causal attention, with a new mask for every batch and nothing recompiled.

The scores are never stored, and the dead blocks are never computed.
"""

import time

import numpy as np

from dselect.attention import attention

HEADS, TOKENS, WIDTH, BLOCK = 2, 2048, 64, 128
BLOCKS = TOKENS // BLOCK

generator = np.random.default_rng(0)
queries, keys, values = generator.standard_normal((3, HEADS, TOKENS, WIDTH), dtype=np.float32)


def random_mask():
    """Each block of tokens attends to itself, to the first, and to one more before it."""
    mask = np.eye(BLOCKS, dtype=bool)
    mask[:, 0] = True
    mask[np.arange(BLOCKS), generator.integers(np.arange(BLOCKS) + 1)] = True
    return mask


def with_dselect(mask):
    return attention(queries, keys, values, causal=True, block_mask=mask, mask_block=BLOCK)


def with_numpy(mask):
    is_seen = np.tril(mask.repeat(BLOCK, axis=0).repeat(BLOCK, axis=1))
    scores = np.where(is_seen, queries * WIDTH**-0.5 @ keys.mT, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ values / weights.sum(axis=-1, keepdims=True)


def run_all(attend, masks):
    """The results, and the median time, which leaves out the first call's kernel build."""
    results, seconds = [], []
    for mask in masks:
        started = time.perf_counter()
        results.append(attend(mask))
        seconds.append(time.perf_counter() - started)
    return results, np.median(seconds)


masks = [random_mask() for _ in range(7)]
(results, ours), (expected, numpys) = run_all(with_dselect, masks), run_all(with_numpy, masks)
np.testing.assert_allclose(results, expected, rtol=1e-4, atol=1e-4)
print(f"{np.mean(masks):.0%} of the blocks are live, and all {len(masks)} results match.")
print(f"NumPy: {numpys * 1e3:.1f} ms; dselect: {ours * 1e3:.1f} ms; ratio: {numpys / ours:.1f}x")
