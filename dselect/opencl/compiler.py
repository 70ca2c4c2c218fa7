"""Compiles OpenCL C with our own options, whatever the environment asks of other programs' builds."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import cast

import pyopencl as cl

from dselect.opencl import binaries, source

# Drivers add these to every build. Those that read theirs only once are left to strict_maths.cl.
DRIVER_VARIABLES = ("POCL_EXTRA_BUILD_FLAGS", "CL_CONFIG_USE_FAST_RELAXED_MATH", "OCLGRIND_BUILD_OPTIONS")

_lock = threading.Lock()
_builds = 0  # Under way, on all devices.
_hidden: dict[str, str] = {}


def build(context: cl.Context, device: cl.Device, text: str) -> cl.Program:
    """Raises `cl.Error`, with the compiler's log, if `text` does not build."""
    text = source.read("dselect.opencl", "strict_maths.cl") + text
    options = b"-w"  # PoCL prints a count of warnings on the user's terminal.
    if device.platform.name == "Oclgrind":
        # The simulator lacks an intrinsic that LLVM leaves where it inlines a function returning a struct.
        options += b" -Dalways_inline=noinline"

    with _driver_variables_hidden(), _compiler_chatter_ignored():
        if binary := binaries.load(device, text):
            with contextlib.suppress(cl.Error):
                return _build(cl.Program(context, [device], [binary]), device, options)
        program = _build(cl.Program(context, text), device, options)
        binaries.save(device, text, program)
        return program


def _build(program: cl.Program, device: cl.Device, options: bytes) -> cl.Program:
    # Otherwise PyOpenCL appends PYOPENCL_BUILD_OPTIONS. Hiding that would take it from other threads too.
    vars(program)["_process_build_options"] = lambda *_: (options, [])
    return cast(cl.Program, program.build(devices=[device], cache_dir=False))  # type: ignore[arg-type]


@contextlib.contextmanager
def _driver_variables_hidden() -> Iterator[None]:
    global _builds
    with _lock:
        _builds += 1
        _hidden.update({name: os.environ.pop(name) for name in DRIVER_VARIABLES if name in os.environ})
    try:
        yield
    finally:
        with _lock:
            _builds -= 1
            if not _builds:
                os.environ.update(_hidden)
                _hidden.clear()


@contextlib.contextmanager
def _compiler_chatter_ignored() -> Iterator[None]:
    """Intel's compiler logs its successes, and PyOpenCL warns of any log.

    `warnings.catch_warnings` would undo what other threads do to the filters meanwhile.
    """
    filters = cast(list[object], warnings.filters)
    ignore = ("ignore", None, cl.CompilerWarning, None, 0)
    filters.insert(0, ignore)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(ignore)
