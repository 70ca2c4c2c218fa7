"""Block-sparse attention, with a new mask for every batch and nothing recompiled.

`out_mask` skips the dead blocks of the scores, and `a_mask` skips them again when they weigh the values.
"""

import time

import numpy as np

from dselect.gemm import matmul

HEADS, TOKENS, WIDTH, BLOCK = 2, 2048, 64, 128
BLOCKS, SCALE = TOKENS // BLOCK, WIDTH**-0.5

generator = np.random.default_rng(0)
queries, keys, values = generator.standard_normal((3, HEADS, TOKENS, WIDTH), dtype=np.float32)


def random_mask():
    """Each block of tokens attends to itself, to the first, and to one more."""
    mask = np.eye(BLOCKS, dtype=bool)
    mask[:, 0] = True
    mask[np.arange(BLOCKS), generator.integers(BLOCKS, size=BLOCKS)] = True
    return mask


# Both leave out softmax's usual subtraction of each row's maximum, which scores this small do not need.
# A column of ones beside the values makes the second product sum the weights too.
values_and_ones = np.concatenate([values, np.ones((HEADS, TOKENS, 1), np.float32)], axis=-1)


def with_numpy(mask):
    weights = np.exp(queries @ keys.mT * SCALE)
    weights *= mask.repeat(BLOCK, axis=0).repeat(BLOCK, axis=1)
    sums = weights @ values_and_ones
    return sums[..., :-1] / sums[..., -1:]


def with_dselect(mask):
    weights = matmul(queries, keys.mT, alpha=SCALE, epilogue=np.exp, out_mask=mask, mask_block=BLOCK)
    sums = matmul(weights, values_and_ones, a_mask=mask, mask_block=BLOCK)
    return sums[..., :-1] / sums[..., -1:]


def run_all(attention, masks):
    """The results, and the median time, which leaves out the first calls' kernel builds."""
    results, seconds = [], []
    for mask in masks:
        started = time.perf_counter()
        results.append(attention(mask))
        seconds.append(time.perf_counter() - started)
    return results, np.median(seconds)


masks = [random_mask() for _ in range(21)]
(results, ours), (expected, numpys) = run_all(with_dselect, masks), run_all(with_numpy, masks)
np.testing.assert_allclose(results, expected, rtol=1e-4, atol=1e-4)
print(f"{np.mean(masks):.0%} of the blocks are live, and all {len(masks)} results match.")
print(f"NumPy: {numpys * 1e3:.1f} ms; dselect: {ours * 1e3:.1f} ms; ratio: {numpys / ours:.1f}x")
