"""Builds each program once per device, and gives each thread a kernel object of its own."""

import threading
from dataclasses import dataclass, field

import pyopencl as cl

from dselect.core.errors import DeviceError
from dselect.opencl import builds, compiler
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
    builds.count += 1
    try:
        return compiler.build(space.context, space.device, source)
    except cl.Error as error:
        raise BuildError(f"kernel {name!r} does not build on {space.device.name!r}: {error}") from error
