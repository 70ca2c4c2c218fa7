"""`matmul`: the product, from wherever it is fastest."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dselect.context import local
from dselect.gemm import host, small, split
from dselect.gemm.call import Call, Epilogue, parse
from dselect.gemm.config import GemmConfig
from dselect.gemm.default_policy import default_policy, take_plain_lease
from dselect.gemm.residency import Resident
from dselect.gemm.task import gemm, is_queue, queue_refusal, run_on_queue
from dselect.gemm.views import Array
from dselect.policies.earliest_finish import EarliestFinishPolicy
from dselect.policy import PolicyBase


def matmul(
    a: ArrayLike | Resident,
    b: ArrayLike | Resident,
    out: Array | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    c: ArrayLike | None = None,
    epilogue: Epilogue | None = None,
    out_mask: ArrayLike | None = None,
    a_mask: ArrayLike | None = None,
    mask_block: int = 128,
    config: GemmConfig | None = None,
    policy: PolicyBase | None = None,
) -> Any:
    """Compute `epilogue(alpha * a @ b + beta * c)` wherever measurement says that it is fastest.

    With `a`, `b` and `out` alone, its shape, dtype, values (to rounding) and errors are `numpy.matmul`'s.

    Args:
        out: Receives the result. It may be `c`, or overlap an operand.
        c: Broadcasts to the product's shape. With `beta=0` it is never read.
        epilogue: A NumPy function of the whole product. An elementwise one is traced and fused.
        out_mask: One boolean per `mask_block` square of the result. False blocks end as zeros.
        a_mask: One boolean per `mask_block` square of `a`. False blocks count as zeros.
        config: Run the OpenCL kernel in this configuration, not in the one that would be chosen.
        policy: Where to run. By default, one `EarliestFinishPolicy` per process over all devices.
    """
    is_dense = out_mask is None and a_mask is None
    if policy is None and config is None and is_dense and type(mask_block) is int and mask_block > 0:
        is_plain = epilogue is None and type(alpha) is type(beta) is int and alpha == 1 and beta == 0
        if is_plain and take_plain_lease(a, b):
            return np.matmul(a, b, out)  # type: ignore[arg-type, misc]  # leases are for arrays
        result = small.multiply(a, b, out, alpha, beta, c, epilogue)
        if result is not NotImplemented:
            return result

    args = a, b, out
    kwargs: dict[str, Any] = {"alpha": alpha, "beta": beta, "c": c, "epilogue": epilogue, "config": config}
    kwargs |= {"out_mask": out_mask, "a_mask": a_mask, "mask_block": mask_block}
    call = parse(*args, **kwargs)
    if policy is not None and not isinstance(policy, PolicyBase):
        raise TypeError(f"policy is {policy!r}; pass a policy object, such as dselect.EarliestFinishPolicy()")

    scope = local.scope
    if scope is not None and (policy is None or any(each is scope.resource for each in policy.resources)):
        return _run_in_place(scope.target, call)
    if policy is None:
        if (config is None and _only_suits_numpy(call)) or (default := default_policy()) is None:
            return host.run(call)
        return default.run(call, args, kwargs)
    if isinstance(policy, EarliestFinishPolicy) and split.may_split(policy, call):
        return split.run(policy, call)[0]
    return policy.submit_and_wait(gemm, *args, **kwargs)


def _run_in_place(resource: Any, call: Call) -> Any:
    """Inside a task, a submission could wait for ever on the very resource that the task holds."""
    wants_kernel = call.config is not None or not _only_suits_numpy(call)
    if wants_kernel and is_queue(resource) and queue_refusal(resource, call) is None:
        return run_on_queue(resource, call)
    return host.run(call)


def _only_suits_numpy(call: Call) -> bool:
    return call.dtype.char not in "efd" or small.is_small(call.a, call.b, call.size, call.k)
