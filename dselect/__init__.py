"""Decide at run time which device runs each piece of work."""

from dselect import backends, wiring
from dselect.backend import BackendBase
from dselect.backends.discovery import discover
from dselect.context import current_resource
from dselect.errors import DeviceError, DselectWarning, NoResourceError, SubmitTimeoutError
from dselect.policies import DynamicLoadPolicy, FixedResourcePolicy, RoundRobinPolicy
from dselect.policy import DEFERRED, PolicyBase
from dselect.selection import Report
from dselect.submission import Submission
from dselect.task import Task
from dselect.timing.health import Health

__all__ = [
    "DEFERRED",
    "BackendBase",
    "DeviceError",
    "DselectWarning",
    "DynamicLoadPolicy",
    "FixedResourcePolicy",
    "NoResourceError",
    "PolicyBase",
    "Report",
    "RoundRobinPolicy",
    "Submission",
    "SubmitTimeoutError",
    "Task",
    "current_resource",
    "discover",
]

wiring.backends = backends.built_in
wiring.discover = discover
wiring.health = Health
