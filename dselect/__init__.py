"""Decide at run time which device runs each piece of work."""

from dselect.backends.discovery import discover
from dselect.core.backend import BackendBase
from dselect.core.context import current_resource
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

__all__ = [
    "DEFERRED",
    "AutoTunePolicy",
    "BackendBase",
    "DeviceError",
    "DselectWarning",
    "DynamicLoadPolicy",
    "EarliestFinishPolicy",
    "FixedResourcePolicy",
    "NoResourceError",
    "PolicyBase",
    "Report",
    "RoundRobinPolicy",
    "Submission",
    "SubmitTimeoutError",
    "Task",
    "Trace",
    "current_resource",
    "discover",
]
