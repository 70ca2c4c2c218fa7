"""The `sdpa` task, and `attention`, which runs it wherever it is fastest."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from dselect.attention import cost
from dselect.attention.arguments import AttentionCall, parse
from dselect.attention.execute import execute
from dselect.core.policy import PolicyBase
from dselect.operations import route
from dselect.operations.functions import Function
from dselect.operations.operands import OperandLike
from dselect.operations.task import Operation

if TYPE_CHECKING:
    import pyopencl as cl
    import torch

MOST_KERNEL_SIZE = 2**30  # Of an axis of the scores, and of all queries together. The kernels count in ints.


class Sdpa(Operation[AttentionCall]):
    """`attention` as a task: it takes the same arguments, except `policy`."""

    parse = staticmethod(parse)
    call_work = staticmethod(cost.work)
    call_key = staticmethod(cost.key)
    call_class = staticmethod(cost.class_of)
    prospect = staticmethod(cost.prospect)

    def run_on_host(self, call: AttentionCall) -> Any:
        return execute(call)

    def run_on_queue(self, queue: cl.CommandQueue, call: AttentionCall) -> Any:
        return execute(call, queue)

    def run_on_torch(self, device: torch.device, call: AttentionCall) -> Any:
        from dselect.attention import pytorch  # late, as it imports PyTorch

        return pytorch.execute(device, call)

    def device_refusal(self, device: Any, call: AttentionCall) -> str | None:
        if max(math.prod(call.shape[:-1]), *call.k.shape[-2:], call.shape[-1]) > MOST_KERNEL_SIZE:
            return f"has no kernel for more than {MOST_KERNEL_SIZE:,} queries, keys or features"
        return super().device_refusal(device, call)


def _cpu(q: Any, k: Any, v: Any, **options: Any) -> Any:
    return execute(parse(q, k, v, **options))


def _opencl(queue: cl.CommandQueue, /, q: Any, k: Any, v: Any, **options: Any) -> Any:
    return execute(parse(q, k, v, **options), queue)


def _torch(device: torch.device, /, q: Any, k: Any, v: Any, **options: Any) -> Any:
    return sdpa.run_on_torch(device, parse(q, k, v, **options))


# Raise the version when a kernel's speed changes much, to leave stored timings behind.
sdpa = Sdpa("sdpa", cpu=_cpu, opencl=_opencl, torch=_torch, version=1)


def attention(
    q: OperandLike,
    k: OperandLike,
    v: OperandLike,
    *,
    scale: float | None = None,
    causal: bool = False,
    block_mask: ArrayLike | None = None,
    mask_block: int = 128,
    score: Function | None = None,
    keep: bool = False,
    policy: PolicyBase | None = None,
) -> Any:
    """Compute `softmax(score(scale * q @ k.mT)) @ v`, without ever storing the scores.

    The shapes are `(..., Sq, D)`, `(..., Sk, D)` and `(..., Sk, Dv)`, with leading axes that broadcast.
    A query that sees no key gives zeros.

    Args:
        scale: By default `D ** -0.5`.
        causal: Query `i` sees keys up to `i`.
        block_mask: One boolean per `mask_block` square of the scores. A false block is neither computed nor
            attended to.
        score: An elementwise NumPy function. The arrays that it captures broadcast to the scores.
        keep: Return a `Resident`, which stays where it was computed.
        policy: Where to run. By default, wherever measurement says that it is fastest.
    """
    call = parse(
        q, k, v, scale=scale, causal=causal,
        block_mask=block_mask, mask_block=mask_block, score=score, keep=keep,
    )  # fmt: skip
    return route.run(sdpa, call, policy)
