"""A user's own device with memory of its own, which keeps count of what it holds and can be made to fail."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import dselect as ds


class CardArray:
    def __init__(self, memory, values):
        self.memory, self.values = memory, np.array(values)
        self.shape, self.dtype, self.nbytes = self.values.shape, self.values.dtype, self.values.nbytes
        memory.alive.add(self)
        memory.peak_bytes = max(memory.peak_bytes, memory.live_bytes)


class CardMemory(ds.MemorySpace):
    def __init__(self, capacity_bytes=None):
        self.capacity_bytes = capacity_bytes
        self.alive = weakref.WeakSet()
        self.peak_bytes = 0
        self.uploads, self.downloads = [], []  # The first element of each array that was moved.
        self.upload_error = self.download_error = None
        self.may_move = threading.Event()
        self.may_move.set()

    @property
    def live_bytes(self):
        return sum(array.nbytes for reference in self.alive.data.copy() if (array := reference()))

    def holds(self, value):
        return isinstance(value, CardArray) and value.memory is self and value in self.alive

    def upload(self, array):
        assert self.may_move.wait(30)
        if self.upload_error:
            raise self.upload_error
        self.uploads.extend(array.flat[:1])
        return CardArray(self, array)

    def download(self, value):
        assert self.may_move.wait(30)
        if self.download_error:
            raise self.download_error
        self.downloads.extend(value.values.flat[:1])
        return value.values.copy()


class Card:
    def __init__(self, capacity_bytes=None, *, memory=None, workers=1):
        self.memory = memory or CardMemory(capacity_bytes)
        self.workers = workers


class CardBackend(ds.BackendBase):
    kind = "card"

    def __init__(self):
        self.threads = ThreadPoolExecutor(8)

    def accepts(self, resource):
        return isinstance(resource, Card)

    def concurrency(self, resource):
        return resource.workers

    def memory_space(self, resource):
        return resource.memory

    def submit(self, resource, job):
        def run():
            try:
                job.finish(job.run())  # A variable would keep the result alive past its eviction.
            except Exception as error:
                job.fail(error)

        self.threads.submit(run)


def staged(name, function, **options):
    """A staged task that runs `function` on NumPy arrays: on the host, a card or a simulated device."""

    def on_card(card, *args):
        assert all(card.memory.holds(each) for each in args if hasattr(each, "shape"))
        result = function(*[getattr(each, "values", each) for each in args])
        return CardArray(card.memory, result) if isinstance(result, np.ndarray) else result

    task = ds.Task(name, cpu=function, staged=True, **options)
    return task.extend(card=on_card, simulated=lambda device, *args: function(*args))


def block(value, nbytes=800):
    return np.full(nbytes // 8, float(value))
