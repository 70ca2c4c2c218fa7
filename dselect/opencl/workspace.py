"""All that is kept for one device in one context, and for how long.

Programs and buffers keep their context alive, so a plain cache would leak every context that it ever saw.
Here each queue holds its workspace, and only the few newest workspaces outlive their queues.
"""

import functools
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any

import numpy as np
import pyopencl as cl

from dselect.opencl.copier import Copier
from dselect.opencl.identify import is_host_processor
from dselect.opencl.limits import hardware
from dselect.opencl.pool import BufferPool
from dselect.opencl.suspensions import Suspensions

KEPT_WITHOUT_A_QUEUE = 4  # So that a program that makes a queue per call still builds its kernels once.


class Workspace:
    """The device's limits are read here once, as each question to the driver costs a microsecond or more."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self.context = context
        self.device = device
        self.hardware = hardware(device)
        self.largest_buffer_bytes: int = device.max_mem_alloc_size
        self.memory_bytes: int = device.global_mem_size
        self.alignment_bytes: int = min(device.mem_base_addr_align // 8, mmap.PAGESIZE)
        # Intel's runtime silently copies an unaligned buffer around every command, which no probe can see.
        is_pocl = device.platform.name == "Portable Computing Language"
        self.works_at_any_address = is_pocl and is_host_processor(device)
        self.pool = BufferPool(context, device)
        page_locked = not device.type & cl.device_type.CPU
        self.inward = Copier(context, device, page_locked)
        self.outward = Copier(context, device, page_locked)
        self.build_lock = threading.Lock()  # Threads that want the same program must wait for it.
        self.verdicts: dict[Hashable, str | None] = {}  # What is wrong with each program that was checked.
        self.suspensions = Suspensions()
        self.attached: dict[object, Any] = {}  # Other modules' state, each under a key of its own.

    @functools.cached_property
    def works_in_host_memory(self) -> bool:
        """Whether commands write straight to wrapped host memory. OpenCL lets a driver work on a copy."""
        if not is_host_processor(self.device):
            return False
        # As poorly aligned and as oddly sized as a wrapped array can be.
        memory = np.zeros(4 * self.alignment_bytes, np.uint8)
        start = (self.alignment_bytes - memory.ctypes.data) % (2 * self.alignment_bytes)
        probe = memory[start : start + 6]
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=probe)
        with self.outward.in_turn():
            cl.enqueue_fill_buffer(self.outward.queue, buffer, np.ones(1, np.uint8), 0, probe.size).wait()
        return bool(probe.all())


_lock = threading.Lock()
# A workspace holds its context and device, so their addresses cannot be reused while it is listed.
_live: weakref.WeakValueDictionary[tuple[int, int], Workspace] = weakref.WeakValueDictionary()
_newest: deque[Workspace] = deque(maxlen=KEPT_WITHOUT_A_QUEUE)


def workspace(queue: cl.CommandQueue) -> Workspace:
    """The workspace that `queue` shares with all other queues of its context and device."""
    # A queue cannot be weakly referenced, but it does take attributes.
    found: Workspace | None = vars(queue).get("_dselect_workspace")
    if found is None:
        context, device = queue.context, queue.device
        key = (context.int_ptr, device.int_ptr)
        with _lock:
            found = _live.get(key)
            if found is None:
                found = _live[key] = Workspace(context, device)
                _newest.append(found)
        vars(queue)["_dselect_workspace"] = found
    return found


def usable(queue: cl.CommandQueue) -> cl.CommandQueue:
    """`queue`, or if its context is gone, a stand-in on the same device.

    OpenCL lets a queue keep its context alive, but on Intel's runtime `CommandQueue(Context(devices))` can no
    longer have buffers or programs. Products are in host memory, so any context will do for them.
    """
    state = vars(queue)
    if "_dselect_workspace" not in state and "_dselect_stand_in" not in state:
        try:
            workspace(queue)
        except cl.LogicError as error:
            if error.code != cl.status_code.INVALID_CONTEXT:
                raise
            with _lock:
                context = _spare_context(queue.device)
            state.setdefault("_dselect_stand_in", cl.CommandQueue(context))
    found: cl.CommandQueue = state.get("_dselect_stand_in", queue)
    return found


@functools.cache
def _spare_context(device: cl.Device) -> cl.Context:
    return cl.Context([device])
