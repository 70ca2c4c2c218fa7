"""Decide at run time which device runs each piece of work."""

from importlib import import_module
from typing import TYPE_CHECKING

from dselect.backends.discovery import discover
from dselect.core.backend import BackendBase
from dselect.core.context import current_resource
from dselect.core.decorator import task
from dselect.core.errors import DeviceError, DselectWarning, NoResourceError, SubmitTimeoutError
from dselect.core.policy import DEFERRED, PolicyBase
from dselect.core.selection import Report
from dselect.core.submission import Submission
from dselect.core.task import Task
from dselect.policies import (
    AutoTunePolicy,
    DynamicLoadPolicy,
    EarliestFinishPolicy,
    FixedResourcePolicy,
    RoundRobinPolicy,
)
from dselect.tracing import Trace

if TYPE_CHECKING:
    from dselect.data import MemorySpace, Resident, resident
else:

    def __getattr__(name: str) -> object:
        """The names that need NumPy, which takes longer to import than all the rest."""
        if name not in ("MemorySpace", "Resident", "resident"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("dselect.data"), name)


__all__ = [
    "DEFERRED",
    "AutoTunePolicy",
    "BackendBase",
    "DeviceError",
    "DselectWarning",
    "DynamicLoadPolicy",
    "EarliestFinishPolicy",
    "FixedResourcePolicy",
    "MemorySpace",
    "NoResourceError",
    "PolicyBase",
    "Report",
    "Resident",
    "RoundRobinPolicy",
    "Submission",
    "SubmitTimeoutError",
    "Task",
    "Trace",
    "current_resource",
    "discover",
    "resident",
    "task",
]
