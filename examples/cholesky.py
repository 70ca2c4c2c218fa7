"""A tiled Cholesky factorisation, enqueued as one graph.

Each task takes the submissions of the tiles that it needs, so the loop below never waits. The policy finds
the critical path, and a tile stays on the device that computed it until another needs it.

    python examples/cholesky.py [timeline.html]
"""

import sys
from collections import Counter

import numpy as np

import dselect as ds
from dselect.gemm import gemm

TILES, TILE_SIZE = 5, 192


@ds.task(name="factor", staged=True)
def factor(tile):
    return np.linalg.cholesky(tile)


@ds.task(name="invert", staged=True)
def invert_transposed(tile):
    """With this, the triangular solves below a diagonal tile are products, which any device can do."""
    return np.linalg.inv(tile).T


@ds.task(name="transpose", staged=True)
def transpose(tile):
    return tile.T


@transpose.register("opencl")
def _(queue, tile):
    return tile.T


def cholesky(policy, tiles):
    """Submissions for the lower triangle's tiles, given a dict of the matrix's by row and column."""
    tiles = dict(tiles)
    for k in range(TILES):
        tiles[k, k] = policy.enqueue(factor, tiles[k, k])
        below = range(k + 1, TILES)
        inverse = policy.enqueue(invert_transposed, tiles[k, k]) if below else None
        for i in below:
            tiles[i, k] = policy.enqueue(gemm, tiles[i, k], inverse, keep=True)
        for j in below:
            transposed = policy.enqueue(transpose, tiles[j, k])
            for i in range(j, TILES):
                tiles[i, j] = policy.enqueue(
                    gemm, tiles[i, k], transposed, alpha=-1, beta=1, c=tiles[i, j], keep=True
                )
    return tiles


def block(i, j):
    return np.s_[i * TILE_SIZE : (i + 1) * TILE_SIZE, j * TILE_SIZE : (j + 1) * TILE_SIZE]


size = TILES * TILE_SIZE
noise = np.random.default_rng(0).standard_normal((size, size), np.float32)
matrix = noise @ noise.T / size + np.eye(size, dtype=np.float32)

lower = np.zeros_like(matrix)
with ds.EarliestFinishPolicy() as policy, ds.Trace(policy) as trace:
    factors = cholesky(policy, {(i, j): matrix[block(i, j)] for i in range(TILES) for j in range(i + 1)})
    for (i, j), submission in factors.items():
        lower[block(i, j)] = submission.result().get()

np.testing.assert_allclose(lower, np.linalg.cholesky(matrix), atol=1e-4)
print(f"{size} x {size}; tiles finished on", dict(Counter(each.resource_name for each in factors.values())))
if sys.argv[1:]:
    trace.save(sys.argv[1])
