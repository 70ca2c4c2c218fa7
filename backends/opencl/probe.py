"""Lists the OpenCL devices, and has the test that each must pass: compile a kernel and run it correctly."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

_SOURCE = """
__kernel void square(__global float *values) {
    size_t i = get_global_id(0);
    values[i] *= values[i];
}
"""
_NO_DISK_CACHE: Any = False  # A stale lock in PyOpenCL's would hold the build up for a minute.


class Listed(NamedTuple):
    """A device, or with none a driver that offers nothing."""

    key: str
    """The same in every process."""
    driver: str
    device: cl.Device | None


def list_devices() -> Iterator[Listed]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # The loader's way to say that there is no driver.
        return
    for platform in dict.fromkeys(platforms):  # The loader repeats a library that two files name.
        driver = f"{platform.name} ({' '.join(platform.version.split()[:4])})"
        try:
            devices = platform.get_devices()
        except cl.Error:
            devices = []
        if not devices:
            yield Listed(driver, driver, None)
        for position, device in enumerate(devices):
            yield Listed(f"{platform.name}|{platform.version}|{position}|{device.name}", driver, device)


def device_fault(device: cl.Device) -> str | None:
    """Why the device cannot be used, or None if it works."""
    values = np.arange(64, dtype=np.float32)
    squares = np.empty_like(values)
    step = "make a queue"
    try:
        context = cl.Context([device])
        queue = cl.CommandQueue(context, device)
        step = "compile a kernel"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Intel's compiler reports its successes as warnings.
            kernel = cl.Kernel(cl.Program(context, _SOURCE).build(cache_dir=_NO_DISK_CACHE), "square")
        step = "run a kernel"
        buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
        kernel(queue, values.shape, None, buffer)
        cl.enqueue_copy(queue, squares, buffer)
    except Exception as error:
        return f"cannot {step}: {_telling_line(error)}"
    return None if np.array_equal(squares, values**2) else "gives wrong results"


def _telling_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line for line in lines if "error:" in line), lines[0])
