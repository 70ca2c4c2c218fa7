"""Tells a failure of the device from a task's own misuse of OpenCL."""

import pyopencl as cl

# These are run-time errors to PyOpenCL, but it is the program that is wrong.
_PROGRAM_ERRORS = frozenset(
    getattr(cl.status_code, name)
    for name in (
        "BUILD_PROGRAM_FAILURE", "COMPILE_PROGRAM_FAILURE", "LINK_PROGRAM_FAILURE", "MEM_COPY_OVERLAP",
        "IMAGE_FORMAT_MISMATCH", "IMAGE_FORMAT_NOT_SUPPORTED", "MISALIGNED_SUB_BUFFER_OFFSET",
        "PROFILING_INFO_NOT_AVAILABLE", "KERNEL_ARG_INFO_NOT_AVAILABLE",
    )
)  # fmt: skip

# These are logic errors to PyOpenCL, as is every code from -30 down, but they are how NVIDIA's driver reports
# a crashed device. No program can pass an invalid queue, since PyOpenCL keeps each one alive.
_CRASHES = frozenset((cl.status_code.INVALID_COMMAND_QUEUE, -999, -9999))

# They take a queue and nothing else, so there is no way to misuse them.
_FOOLPROOF_ROUTINES = ("clFinish", "clFlush")


def is_device_fault(error: cl.Error) -> bool:
    code = getattr(error, "code", None)  # An error that was raised with a message alone has none.
    if isinstance(error, cl.RuntimeError | cl.MemoryError):
        return code not in _PROGRAM_ERRORS
    return code in _CRASHES or getattr(error, "routine", None) in _FOOLPROOF_ROUTINES
