"""Builds each program once per device, and gives each thread a kernel object of its own."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import pyopencl as cl

from dselect.core.errors import DeviceError
from dselect.opencl.workspace import Workspace, workspace

MOST_PROGRAMS = 256  # Per device. The oldest is dropped, and built again if it is needed.


class BuildError(DeviceError):
    """The driver rejected a program. The message has the compiler's log."""


@dataclass(frozen=True)
class _Built:
    program: cl.Program
    # Setting a kernel's arguments is not thread-safe, so threads do not share kernels.
    kernels: threading.local = field(default_factory=threading.local)


def kernel(queue: cl.CommandQueue, source: str, name: str) -> cl.Kernel:
    """The calling thread's kernel `name` from `source`, built for the queue's device."""
    space = workspace(queue)
    programs: dict[str, _Built] = space.attached.setdefault(__name__, {})
    built = programs.get(source)
    if built is None:
        with space.build_lock:
            built = programs.get(source)
            if built is None:
                built = programs[source] = _Built(_build(space, source, name))
                if len(programs) > MOST_PROGRAMS:
                    del programs[next(iter(programs))]
    mine: dict[str, cl.Kernel] = vars(built.kernels)
    if name not in mine:
        mine[name] = cl.Kernel(built.program, name)
    return mine[name]


def _build(space: Workspace, source: str, name: str) -> cl.Program:
    flags = ["-w"]  # PoCL prints a count of warnings on the user's terminal.
    if space.device.platform.name == "Oclgrind":
        # The simulator lacks an intrinsic that LLVM leaves where it inlines a function returning a struct.
        flags.append("-Dalways_inline=noinline")

    def build(cache_dir: Any) -> cl.Program:
        return cast(cl.Program, cl.Program(space.context, source).build(flags, [space.device], cache_dir))

    try:
        with _compiler_chatter_ignored():
            # PyOpenCL's disk cache is only a saving: it needs a writable folder, and one device a context.
            if space.context.num_devices == 1:
                with contextlib.suppress(OSError, KeyError):
                    return build(cache_dir=None)
            return build(cache_dir=False)
    except cl.Error as error:
        raise BuildError(f"kernel {name!r} does not build on {space.device.name!r}: {error}") from error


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
