"""RoundRobinPolicy: each resource in turn. It suits equal tasks on equal devices."""

import numpy as np

import dselect as ds
from dselect.gemm import gemm

generator = np.random.default_rng(0)
weights = generator.random((256, 256), dtype=np.float32)
batches = generator.random((12, 256, 256), dtype=np.float32)

with ds.RoundRobinPolicy() as policy:
    # imap keeps a few tasks in flight, and gives the results in order.
    for batch, product in zip(batches, policy.imap(gemm, batches, [weights] * len(batches)), strict=True):
        np.testing.assert_allclose(product, batch @ weights, rtol=1e-4)

for name, stats in policy.stats().items():
    print(f"{name}: {stats.completed} products")
