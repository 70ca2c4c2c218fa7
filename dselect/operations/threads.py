"""How many of the host's cores a kernel may use: as many as NumPy's BLAS may."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from operator import call
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyopencl as cl


def limit() -> int | None:
    """The limit now, whether it comes from the environment or from threadpoolctl. None if none is known."""
    return min(map(call, _thread_counters()), default=None)


def narrowed(queue: cl.CommandQueue, cores: int | None) -> cl.CommandQueue:
    """A queue on so many of the processor's cores, where the driver can set them apart, or else `queue`.

    Fewer work-groups alone keep to the limit too, but they land on other threads, and cold caches, each time.
    """
    import pyopencl as cl

    from dselect.opencl.queues import new_queue

    if cores is None or cores >= queue.device.max_compute_units:
        return queue
    try:
        partition: list[Any] = [cl.device_partition_property.EQUALLY, cores]
        parts = queue.device.create_sub_devices(partition)
        return new_queue(parts[os.getpid() % len(parts)])  # So that processes side by side spread out.
    except cl.Error:
        return queue


@cache
def _thread_counters() -> list[Callable[[], int]]:
    from threadpoolctl import ThreadpoolController

    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library.get_num_threads for library in libraries if library.get_num_threads()]
