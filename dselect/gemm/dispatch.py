"""`matmul`: the product, from wherever it is fastest."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from dselect.core.context import local
from dselect.core.policy import PolicyBase
from dselect.gemm import host, small
from dselect.gemm.call.arguments import Call, Epilogue, parse
from dselect.gemm.config import GemmConfig
from dselect.gemm.default import route
from dselect.gemm.residency import Resident
from dselect.gemm.split import submit as split
from dselect.gemm.task import gemm, is_queue, queue_refusal, run_on_queue
from dselect.gemm.views import Array
from dselect.policies.earliest_finish import EarliestFinishPolicy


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
        result = small.multiply(a, b, out, alpha, beta, c, epilogue)
        if result is NotImplemented and epilogue is None and _is_unscaled(alpha, beta):
            result = route.run_plain(a, b, out)
        if result is not NotImplemented:
            return result

    call = parse(
        a, b, out, alpha=alpha, beta=beta, c=c, epilogue=epilogue,
        out_mask=out_mask, a_mask=a_mask, mask_block=mask_block, config=config,
    )  # fmt: skip
    if policy is not None and not isinstance(policy, PolicyBase):
        raise TypeError(f"policy is {policy!r}; pass a policy object, such as dselect.EarliestFinishPolicy()")
    if _would_wait_for_itself(policy):
        return _run_in_place(local.scope and local.scope.target, call)
    if policy is None:
        return host.run(call) if _is_for_numpy_alone(call) else route.run(call)
    if isinstance(policy, EarliestFinishPolicy) and split.may_split(policy, call):
        return split.run(policy, call)[0]
    args, kwargs = call.arguments()
    return policy.submit_and_wait(gemm, *args, **kwargs)


def _is_unscaled(alpha: complex, beta: complex) -> bool:
    return type(alpha) is int and type(beta) in (int, float) and alpha == 1 and beta == 0


def _would_wait_for_itself(policy: PolicyBase | None) -> bool:
    """Whether the caller is a task or done-callback, on a thread that a submission might need."""
    if policy is None:
        return local.scope is not None
    held = [holder.resource for holder in (local.scope, local.parent) if holder is not None]
    return any(each is resource for resource in held for each in policy.resources)


def _run_in_place(resource: Any, call: Call) -> Any:
    if not _is_for_numpy_alone(call) and is_queue(resource) and queue_refusal(resource, call) is None:
        return run_on_queue(resource, call)
    return host.run(call)


def _is_for_numpy_alone(call: Call) -> bool:
    if call.config is not None:
        return False
    return call.dtype.char not in "efd" or small.is_small(call.a, call.b, call.size, call.k)
