"""Where a call of `matmul` or `attention` runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from dselect.core.context import local
from dselect.core.policy import PolicyBase
from dselect.operations import default
from dselect.operations.task import SMALL_COST, CallT, Operation, Prospect, is_queue, is_torch_device


def run(operation: Operation[CallT], call: CallT, policy: PolicyBase | None) -> Any:
    """The result of the call. All but a policy's own resources compute it on this thread."""
    if policy is not None:
        if not isinstance(policy, PolicyBase):
            raise TypeError(
                f"policy is {policy!r}; pass a policy object, such as dselect.EarliestFinishPolicy()"
            )
        if not _would_wait_for_itself(policy):
            return operation.run_through(policy, call)

    for operand in call.operands:
        if not isinstance(operand, np.ndarray) and operand.host is None:
            home: Any = operand.home  # Another thread's download may end it at any moment.
            if hasattr(home, "resource"):
                return _run_on(home.resource, operation, call)
    if policy is None and local.scope is None:
        return default.run(operation, call)
    prospect = operation.prospect(call)
    is_worth_it = prospect is Prospect.REQUIRED or (prospect is not Prospect.NONE and call.cost >= SMALL_COST)
    return _run_on(local.scope.target if is_worth_it and local.scope else None, operation, call)


def _would_wait_for_itself(policy: PolicyBase) -> bool:
    """Whether the caller is a task or done-callback, on a thread that a submission might need."""
    if local.scope is None and local.parent is None:
        return False
    held = [holder.resource for holder in (local.scope, local.parent) if holder is not None]
    return any(each is resource for resource in held for each in policy.resources)


def _run_on(resource: Any, operation: Operation[CallT], call: CallT) -> Any:
    """On `resource` if it is a device that can run the call, and otherwise in NumPy."""
    if is_queue(resource) and operation.device_refusal(resource.device, call) is None:
        from dselect.opencl.queues import current

        return operation.run_on_queue(current(resource), call)
    if is_torch_device(resource) and operation.torch_refusal(resource, call) is None:
        return operation.run_on_torch(resource, call)
    return operation.run_on_host(call)
