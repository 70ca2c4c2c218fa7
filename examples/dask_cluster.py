"""Matrix products over this machine and a Dask cluster, with weights that cross to each worker once.

The cluster here is two processes on loopback. For a real one, write `Client("tcp://host:8786")`.
"""

import numpy as np
from distributed import Client, LocalCluster

import dselect as ds
from dselect.backends import dask
from dselect.gemm import gemm, resident


def main() -> None:
    random = np.random.default_rng(0)
    weights = random.standard_normal((512, 512), np.float32)
    batches = [random.standard_normal((64, 512), np.float32) for _ in range(24)]
    resident_weights = resident(weights)

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
        # Dynamic load uses every device. Earliest finish would learn to keep products this small at home.
        ds.DynamicLoadPolicy(ds.discover() | dask.resources(client)) as policy,
    ):
        jobs = [policy.submit(gemm, batch, resident_weights) for batch in batches]
        for batch, job in zip(batches, jobs, strict=True):
            np.testing.assert_allclose(job.result(), batch @ weights, atol=1e-3)

    for name, stats in policy.stats().items():
        print(f"{name:16} {stats.completed:3} products")


if __name__ == "__main__":  # The workers import this file as they start.
    main()
