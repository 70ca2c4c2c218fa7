"""Device buffers that are used again, since allocating one costs as much as a small product."""

import threading
import weakref
from collections.abc import Callable

import pyopencl as cl

from dselect.opencl.integers import round_up

SMALLEST_BYTES = 4096
MOST_IDLE_BYTES = 512 * 2**20  # Holds all the buffers of a 4096^3 product.


def size_class(nbytes: int) -> int:
    """Round up to one of four sizes per doubling: similar shapes share buffers, and waste under a fifth."""
    step = max(SMALLEST_BYTES, 1 << max(0, nbytes.bit_length() - 3))
    return max(step, round_up(nbytes, step))


class BufferPool:
    """Keeps returned buffers up to a bound, and frees the longest idle ones beyond it."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context = context
        self._largest_bytes = device.max_mem_alloc_size
        self._lock = threading.Lock()
        self._idle: list[tuple[int, cl.Buffer]] = []  # With their sizes, oldest first.
        self.idle_bytes = 0
        self.most_idle_bytes = min(MOST_IDLE_BYTES, device.global_mem_size // 8)

    def take(self, nbytes: int) -> cl.Buffer:
        """A buffer of at least `nbytes`, with anything in it."""
        wanted = max(nbytes, min(size_class(nbytes), self._largest_bytes))
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if self._idle[index][0] == wanted:
                    self.idle_bytes -= wanted
                    return self._idle.pop(index)[1]
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, wanted)

    def give_back(self, buffer: cl.Buffer) -> None:
        """Return a buffer that no unfinished command uses."""
        size = buffer.size
        if size > self.most_idle_bytes:
            return
        with self._lock:
            self._idle.append((size, buffer))
            self.idle_bytes += size
            while self.idle_bytes > self.most_idle_bytes:
                self.idle_bytes -= self._idle.pop(0)[0]

    def give_back_with(self, owner: object, buffer: cl.Buffer) -> Callable[[], object]:
        """Return `buffer` once `owner` has gone. Gives a function that calls this off."""
        finalizer = weakref.finalize(owner, self._give_back_if_free, buffer)
        finalizer.atexit = False
        return finalizer.detach

    def _give_back_if_free(self, buffer: cl.Buffer) -> None:
        if not self._lock.locked():  # The garbage collector may call this on the thread that holds it.
            self.give_back(buffer)

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()
            self.idle_bytes = 0
