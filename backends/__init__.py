"""The built-in back ends. `dselect.backends.dask` and `.torch` are the only public modules here."""

import sys
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from dselect.backends.default import DefaultBackend
from dselect.backends.discovery import discover
from dselect.backends.executor import ExecutorBackend, ProcessBackend, ThreadBackend, runs_here
from dselect.core import registry
from dselect.core.backend import BackendBase

__all__: list[str] = []

# Nobody can hold a resource of a module that has not been imported, so until then its back end is not loaded.
_OPTIONAL: dict[str, Callable[[], BackendBase]] = {
    "pyopencl": lambda: import_module("dselect.backends.opencl").OpenCLBackend(),
    "dselect.backends.dask": lambda: import_module("dselect.backends.dask").DaskBackend(),
    "torch": lambda: import_module("dselect.backends.torch").TorchBackend(),
}


def built_in() -> list[BackendBase]:
    """A fresh set for one policy, the catch-all last."""
    optional = [make() for module, make in _OPTIONAL.items() if _is_imported(module)]
    return [*optional, ThreadBackend(), ProcessBackend(), ExecutorBackend(), DefaultBackend()]


def shared() -> list[BackendBase]:
    """One set for `Task.run`, which only asks a back end to `call`, and so starts none of its threads."""
    return _shared(*map(_is_imported, _OPTIONAL))


def _is_imported(module: str) -> bool:
    return sys.modules.get(module) is not None


@cache
def _shared(*imported: bool) -> list[BackendBase]:
    return built_in()


def shares_our_memory(resource: Any) -> bool:
    """Whether a task on `resource` is known to run in this process, and so to see the caller's own arrays."""
    if isinstance(resource, Executor):
        return bool(runs_here(resource))
    return any(each.kind in ("opencl", "torch") and each.accepts(resource) for each in shared())


registry.built_ins = registry.BuiltIns(built_in, shared, discover)


def __getattr__(name: str) -> ModuleType:
    if name not in ("dask", "torch"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
