"""The built-in back ends. `dselect.backends.dask` is the only public module here."""

import sys
from importlib import import_module
from types import ModuleType

from dselect.backend import BackendBase
from dselect.backends.default import DefaultBackend
from dselect.backends.executor import ExecutorBackend, ProcessBackend, ThreadBackend

__all__: list[str] = []


def built_in() -> list[BackendBase]:
    """A fresh set for one policy, the catch-all last."""
    backends: list[BackendBase] = []
    # Nobody can hold a resource of a library that has not been imported.
    if "pyopencl" in sys.modules:
        backends.append(import_module("dselect.backends.opencl").OpenCLBackend())
    if "dselect.backends.dask" in sys.modules:
        backends.append(import_module("dselect.backends.dask").DaskBackend())
    return [*backends, ThreadBackend(), ProcessBackend(), ExecutorBackend(), DefaultBackend()]


def __getattr__(name: str) -> ModuleType:
    if name != "dask":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("dselect.backends.dask")
