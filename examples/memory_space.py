"""A back end whose devices have memory of their own, and a chain of tasks that stays in it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import dselect as ds


class StreamArray:
    """Stands in for a vendor's device array. dselect reads only `shape`, `dtype` and `nbytes`."""

    def __init__(self, memory, values):
        self.memory, self.values = memory, values
        self.shape, self.dtype, self.nbytes = values.shape, values.dtype, values.nbytes


class StreamMemory(ds.MemorySpace):
    capacity_bytes = 8 << 30

    def __init__(self):
        self.copies = 0

    def holds(self, value):
        return isinstance(value, StreamArray) and value.memory is self

    def upload(self, array):
        self.copies += 1
        return StreamArray(self, array.copy())

    def download(self, value):
        self.copies += 1
        return value.values.copy()


class Stream:
    """Stands in for a vendor's in-order queue."""

    def __init__(self):
        self.memory = StreamMemory()
        self._thread = ThreadPoolExecutor(1)

    def later(self, call, on_error):
        future = self._thread.submit(call)
        future.add_done_callback(lambda _: future.exception() and on_error(future.exception()))


class StreamBackend(ds.BackendBase):
    kind = "stream"

    def accepts(self, resource):
        return isinstance(resource, Stream)

    def submit(self, resource, job):
        resource.later(lambda: job.finish(job.run()), on_error=job.fail)

    def memory_space(self, resource):
        return resource.memory


@ds.task(staged=True)
def smooth(signal):
    return (signal + np.roll(signal, 1)) / 2


@smooth.register("stream")
def _(stream, signal):  # A StreamArray, already there. The one that it returns stays there.
    return StreamArray(stream.memory, smooth(signal.values))


if __name__ == "__main__":
    stream = Stream()
    result = expected = np.random.default_rng(0).random(100_000)
    with ds.DynamicLoadPolicy({"stream": stream}, backend=StreamBackend()) as policy:
        for _ in range(10):
            result, expected = policy.enqueue(smooth, result), smooth(expected)
    np.testing.assert_array_equal(result.result().get(), expected)
    print(f"10 steps took {stream.memory.copies} copies: one there, and one back")
