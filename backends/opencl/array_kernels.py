"""Makes arithmetic on PyOpenCL's arrays safe from the threads of several queues.

PyOpenCL keeps one kernel object for each operation and context. Two threads that launch it at once overwrite
each other's arguments, and get wrong results with no error.
"""

import threading
from typing import Any

import pyopencl as cl
import pyopencl.array

_launching = threading.Lock()


def launch_one_at_a_time() -> None:
    """Through a hook that PyOpenCL does not document, unless the program has set that itself."""
    if getattr(pyopencl.array, "ARRAY_KERNEL_EXEC_HOOK", None) is None:
        pyopencl.array.ARRAY_KERNEL_EXEC_HOOK = _launch  # type: ignore[assignment]


def _launch(kernel: cl.Kernel, *args: Any, **kwargs: Any) -> cl.Event:
    with _launching:  # Only until it is enqueued, so devices still run side by side.
        return kernel(*args, **kwargs)
