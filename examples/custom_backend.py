"""A back end for a new kind of resource: a stream that runs calls in order, as an accelerator's would."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import dselect as ds
from dselect.gemm import gemm


class Stream:
    """Stands in for a vendor's library."""

    def __init__(self):
        self._thread = ThreadPoolExecutor(1)

    def later(self, call, on_error):
        future = self._thread.submit(call)
        future.add_done_callback(lambda _: future.exception() and on_error(future.exception()))


class StreamBackend(ds.BackendBase):
    kind = "stream"  # task.extend(stream=f) runs here.

    def accepts(self, resource):
        return isinstance(resource, Stream)

    def submit(self, resource, job):
        resource.later(lambda: job.finish(job.run()), on_error=job.fail)


if __name__ == "__main__":
    gemm_anywhere = gemm.extend(stream=lambda stream, a, b: np.einsum("ik,kj->ij", a, b))
    a = np.random.default_rng(0).random((256, 256), dtype=np.float32)
    with ds.RoundRobinPolicy({**ds.discover(), "stream": Stream()}, backend=StreamBackend()) as policy:
        for product in policy.imap(gemm_anywhere, [a] * 6, [a] * 6):
            np.testing.assert_allclose(product, a @ a, rtol=1e-4)
    print({name: stats.completed for name, stats in policy.stats().items()})
