"""The queues that dselect makes, and their replacement when they stay broken.

After one failed command a driver may fail all that follows on its queue (Mesa's does) or in its context
(NVIDIA's does). A queue that the program made is never replaced: only the program knows what depends on it.
"""

import contextlib
import logging
import threading
import time
import weakref
from dataclasses import dataclass, field

import numpy as np
import pyopencl as cl

from dselect.opencl.signals import handlers_kept

log = logging.getLogger("dselect")

# A test that is still waiting after this long is behind other work. A broken queue fails it at once.
_TEST_SECONDS = 0.2


class OwnQueue(cl.CommandQueue):
    """A profiling queue that dselect made, and may replace."""

    def __init__(self, context: cl.Context, device: cl.Device, original: "OwnQueue | None" = None) -> None:
        super().__init__(context, device, cl.command_queue_properties.PROFILING_ENABLE)
        self.original = original
        """The queue that the program was given, if this is a replacement for it."""
        self.replacement: OwnQueue | None = None


@dataclass
class _SharedContext:
    """The context of all of dselect's queues on one device."""

    context: cl.Context
    originals: weakref.WeakSet[OwnQueue] = field(default_factory=weakref.WeakSet)
    lock: threading.RLock = field(default_factory=threading.RLock)


_contexts: dict[cl.Device, _SharedContext] = {}
_making_context = threading.Lock()  # A second thread would take the driver's handlers for the program's.


def new_queue(device: cl.Device) -> cl.CommandQueue:
    with _making_context:
        if device not in _contexts:
            with handlers_kept():
                _contexts[device] = _SharedContext(cl.Context([device]))
    shared = _contexts[device]
    with shared.lock:
        queue = OwnQueue(shared.context, device)
        shared.originals.add(queue)
    return queue


def current(queue: cl.CommandQueue) -> cl.CommandQueue:
    """The queue that stands for `queue`: itself, unless it has been replaced."""
    return ((queue.original or queue).replacement or queue) if isinstance(queue, OwnQueue) else queue


def repair(queue: cl.CommandQueue) -> cl.CommandQueue:
    """After an error: `current(queue)` if it still works, or else a new queue, even in a new context."""
    if isinstance(queue, OwnQueue):
        original, shared = queue.original or queue, _contexts[queue.device]
        with shared.lock:
            if not _works(current(queue)):
                if replacement := _working_queue(shared.context, queue.device, original):
                    original.replacement = replacement
                    log.warning("a queue on %r stayed broken, and has been replaced", queue.device.name)
                else:
                    repair_context(shared.context, queue.device)
    return current(queue)


def repair_context(context: cl.Context, device: cl.Device) -> None:
    """After an error: if dselect made `context`, and no queue works in it, replace it and all its queues."""
    if (shared := _contexts.get(device)) is None:
        return
    with shared.lock, contextlib.suppress(cl.Error):
        if shared.context != context or _working_queue(context, device):
            return
        fresh = cl.Context([device])
        if _working_queue(fresh, device):
            shared.context = fresh
            for original in shared.originals:
                original.replacement = OwnQueue(fresh, device, original)
            log.warning("the context of %r stayed broken, and has been replaced", device.name)


def _working_queue(
    context: cl.Context, device: cl.Device, original: OwnQueue | None = None
) -> OwnQueue | None:
    try:
        queue = OwnQueue(context, device, original)
    except cl.Error:
        return None
    return queue if _works(queue) else None


def _works(queue: cl.CommandQueue) -> bool:
    deadline = time.monotonic() + _TEST_SECONDS
    try:
        buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4)
        filled = cl.enqueue_fill_buffer(queue, buffer, np.zeros(1, np.int32), 0, 4)
        queue.flush()
        while filled.command_execution_status > cl.command_execution_status.COMPLETE:
            if time.monotonic() > deadline:
                return True
            time.sleep(0.001)
        filled.wait()  # This raises if the command failed.
        queue.finish()
    except cl.Error:
        return False
    return True
