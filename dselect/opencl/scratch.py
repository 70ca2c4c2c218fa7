"""Memory for kernels that run on a processor, and the scratch buffers that they use again."""

import numpy as np
import pyopencl as cl

from dselect.opencl.integers import round_up
from dselect.opencl.workspace import Workspace

HUGE_PAGE_BYTES = 2 * 2**20
MOST_IDLE_BYTES = 256 * 2**20
COUNTER_BYTES = 64  # A scratch buffer starts with a cache line of them.


def new_buffer(space: Workspace, nbytes: int) -> cl.Buffer:
    """A buffer that only kernels write. In the host's memory it is on huge pages, if the system has them.

    NumPy asks for them and the drivers do not. A packed panel on small pages lands unevenly on the sets of
    the L2 cache, and evicts itself.
    """
    if nbytes > space.largest_buffer_bytes:
        limit = space.largest_buffer_bytes
        raise MemoryError(f"the kernel needs {nbytes} bytes of scratch; the largest buffer is {limit} bytes")
    if not space.works_in_host_memory:
        return cl.Buffer(space.context, cl.mem_flags.READ_WRITE, nbytes)
    page = HUGE_PAGE_BYTES if nbytes >= HUGE_PAGE_BYTES // 8 else space.alignment_bytes
    nbytes = min(round_up(nbytes, page), space.largest_buffer_bytes)
    memory = np.zeros(nbytes + page, np.uint8)  # Pages that are never touched cost nothing.
    start = -memory.ctypes.data % page
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
    return cl.Buffer(space.context, flags, hostbuf=memory[start : start + nbytes])


def take_scratch(space: Workspace, nbytes: int) -> cl.Buffer:
    """A buffer for one launch, whose counters are zero. The kernel must leave them so."""
    try:
        buffer: cl.Buffer = space.attached[__name__].pop()
    except (KeyError, IndexError):
        return _new_scratch(space, nbytes)
    if buffer.size >= nbytes:
        return buffer
    del buffer  # Free it before the larger one is made.
    return _new_scratch(space, nbytes)


def _new_scratch(space: Workspace, nbytes: int) -> cl.Buffer:
    buffer = new_buffer(space, max(nbytes, COUNTER_BYTES))
    if not space.works_in_host_memory:
        space.inward.upload(buffer, np.zeros(COUNTER_BYTES, np.uint8))
    return buffer


def give_back_scratch(space: Workspace, buffer: cl.Buffer) -> None:
    """Keep the scratch of a launch that succeeded, to spare the next its page faults."""
    idle = space.attached.setdefault(__name__, [])
    if buffer.size * (len(idle) + 1) <= MOST_IDLE_BYTES:
        idle.append(buffer)


def free_scratch(space: Workspace) -> None:
    space.attached.pop(__name__, None)
