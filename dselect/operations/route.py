"""Where a call of `matmul` or `attention` runs."""

from __future__ import annotations

from typing import Any

from dselect.core.context import local
from dselect.core.policy import PolicyBase
from dselect.data import Resident
from dselect.operations import default
from dselect.operations.task import SMALL_COST, CallT, Operation, Prospect, is_queue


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
        if (
            isinstance(operand, Resident)
            and (resource := getattr(operand.home, "resource", None)) is not None
        ):
            return _run_on(resource, operation, call)
    prospect = operation.prospect(call)
    if prospect is Prospect.NONE:
        return operation.run_on_host(call)
    if policy is not None or local.scope is not None:
        is_small = call.cost < SMALL_COST and prospect is not Prospect.REQUIRED
        return _run_on(None if is_small or local.scope is None else local.scope.target, operation, call)
    return default.run(operation, call, prospect)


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
    return operation.run_on_host(call)
