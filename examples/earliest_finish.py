"""EarliestFinishPolicy: the resource that gets each task done soonest, counting the work queued there.

Use it for a burst of mixed work. A plain loop is enough, since `submit` paces it.
"""

import numpy as np

import dselect as ds
from dselect.gemm import gemm

generator = np.random.default_rng(0)
weights = generator.random((512, 512), dtype=np.float32)
batches = [generator.random((rows, 512), dtype=np.float32) for rows in generator.choice([256, 1024], 40)]

with ds.EarliestFinishPolicy() as policy:
    jobs = [policy.submit(gemm, batch, weights) for batch in batches]
    for batch, job in zip(batches, jobs, strict=True):
        np.testing.assert_allclose(job.result(), batch @ weights, rtol=1e-4)

for name, stats in policy.stats().items():
    print(f"{name}: {stats.completed} products in {stats.busy_seconds:.3f} s")
print(jobs[-1].explain())
