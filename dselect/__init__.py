"""Decide at run time which device runs each piece of work."""

from dselect import backends, wiring
from dselect.backend import BackendBase
from dselect.backends.discovery import discover
from dselect.context import current_resource
from dselect.errors import DeviceError, DselectWarning, NoResourceError, SubmitTimeoutError
from dselect.policies import (
    AutoTunePolicy,
    DynamicLoadPolicy,
    EarliestFinishPolicy,
    FixedResourcePolicy,
    RoundRobinPolicy,
)
from dselect.policy import DEFERRED, PolicyBase
from dselect.selection import Report
from dselect.submission import Submission
from dselect.task import Task
from dselect.timing.health import Health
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

wiring.backends = backends.built_in
wiring.shared_backends = backends.shared
wiring.discover = discover
wiring.health = Health
