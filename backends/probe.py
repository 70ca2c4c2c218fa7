"""The test that every OpenCL device must pass: compile a kernel, run it, and give the right answer.

`dselect.backends.drivers` runs this file as a script, so that a driver that crashes or hangs takes only
that process with it. It therefore imports nothing from dselect.
"""

import ctypes
import json
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyopencl as cl

# Drivers print to standard output too, so the script's own lines carry a mark.
MARK = "dselect-probe:"

_SOURCE = """
__kernel void square(__global float *values) {
    size_t i = get_global_id(0);
    values[i] *= values[i];
}
"""


def list_devices() -> Iterator[tuple[str, cl.Platform, cl.Device | None]]:
    """Each device, with a key that is the same in every process. A driver with no device comes with None."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # The loader's way to say that there is no driver.
        return
    for platform in platforms:
        driver = f"{platform.name}|{platform.version}"
        try:
            devices = platform.get_devices()
        except cl.Error:
            devices = []
        if not devices:
            yield driver, platform, None
        for position, device in enumerate(devices):
            yield f"{driver}|{position}|{device.name}", platform, device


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
            kernel = cl.Kernel(cl.Program(context, _SOURCE).build(), "square")
        step = "run a kernel"
        buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
        kernel(queue, values.shape, None, buffer)
        cl.enqueue_copy(queue, squares, buffer)
    except Exception as error:
        return f"cannot {step}: {_telling_line(error)}"
    return None if np.array_equal(squares, values**2) else "gives wrong results"


def set_environment(settings: Mapping[str, str]) -> None:
    """Sets these variables, and removes those whose value is empty."""
    for name, value in settings.items():
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def _telling_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line for line in lines if "error:" in line), lines[0])


def _library_fault(library: str) -> str | None:
    """Why the loader passed over this driver, which it does in silence."""
    try:
        handle = ctypes.CDLL(library)
    except OSError as error:
        return f"cannot be loaded: {error}"
    return None if hasattr(handle, "clGetExtensionFunctionAddress") else "is not an OpenCL driver"


def _say(message: Any) -> None:
    print(f"\n{MARK}{json.dumps(message)}", flush=True)


def _main(environment: dict[str, str], libraries: list[str]) -> None:
    _say("started")
    set_environment(environment)  # Only now, because importing PyOpenCL resets one of these.
    devices = {key: device_fault(device) for key, _, device in list_devices() if device is not None}
    _say({"devices": devices, "libraries": {library: _library_fault(library) for library in libraries}})


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
    os._exit(0)  # Unloading drivers is slow, and proves nothing.
