"""The built-in policies, one to a file."""

from dselect.policies.auto_tune import AutoTunePolicy
from dselect.policies.dynamic_load import DynamicLoadPolicy
from dselect.policies.earliest_finish import EarliestFinishPolicy
from dselect.policies.fixed import FixedResourcePolicy
from dselect.policies.round_robin import RoundRobinPolicy

__all__ = [
    "AutoTunePolicy",
    "DynamicLoadPolicy",
    "EarliestFinishPolicy",
    "FixedResourcePolicy",
    "RoundRobinPolicy",
]
