"""FixedResourcePolicy: everything goes to the resource at `index`. Use it to pin work, or as a baseline."""

import numpy as np

import dselect as ds
from dselect.gemm import gemm

resources = ds.discover()  # "cpu" first, then each OpenCL device that works
a = np.random.default_rng(0).random((256, 256), dtype=np.float32)

for index, name in enumerate(resources):
    with ds.FixedResourcePolicy(resources, index=index) as policy:
        product = policy.submit_and_wait(gemm, a, a)
    np.testing.assert_allclose(product, a @ a, rtol=1e-4)
    print(f"index {index} ({name}):", {each: stats.completed for each, stats in policy.stats().items()})
