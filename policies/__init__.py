"""The built-in policies, one to a file."""

from dselect.policies.dynamic_load import DynamicLoadPolicy
from dselect.policies.fixed import FixedResourcePolicy
from dselect.policies.round_robin import RoundRobinPolicy

__all__ = ["DynamicLoadPolicy", "FixedResourcePolicy", "RoundRobinPolicy"]
