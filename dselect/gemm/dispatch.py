"""`matmul`: the product, from wherever it is fastest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dselect.core.policy import PolicyBase
from dselect.data import Resident
from dselect.gemm.call.arguments import parse
from dselect.gemm.config import GemmConfig
from dselect.gemm.task import gemm
from dselect.operations import route
from dselect.operations.operands import OperandLike

OutT = TypeVar("OutT", bound=NDArray[Any])
ArrayFunction = Callable[[NDArray[Any]], Any]


class Options(TypedDict, total=False):
    alpha: complex | np.number[Any]
    beta: complex | np.number[Any]
    c: OperandLike | None
    prologue: ArrayFunction | None
    epilogue: ArrayFunction | None
    out_mask: ArrayLike | None
    a_mask: ArrayLike | None
    mask_block: int
    config: GemmConfig | None
    policy: PolicyBase | None


@overload
def matmul(
    a: OperandLike,
    b: OperandLike,
    out: None = None,
    *,
    keep: Literal[False] = False,
    **options: Unpack[Options],
) -> NDArray[Any]: ...
@overload
def matmul(
    a: OperandLike, b: OperandLike, out: OutT, *, keep: Literal[False] = False, **options: Unpack[Options]
) -> OutT: ...
@overload
def matmul(
    a: OperandLike, b: OperandLike, out: None = None, *, keep: Literal[True], **options: Unpack[Options]
) -> Resident: ...
@overload
def matmul(
    a: OperandLike,
    b: OperandLike,
    out: NDArray[Any] | None = None,
    *,
    keep: bool = False,
    **options: Unpack[Options],
) -> NDArray[Any] | Resident: ...
def matmul(
    a: OperandLike,
    b: OperandLike,
    out: NDArray[Any] | None = None,
    *,
    alpha: complex | np.number[Any] = 1,
    beta: complex | np.number[Any] = 0,
    c: OperandLike | None = None,
    prologue: ArrayFunction | None = None,
    epilogue: ArrayFunction | None = None,
    out_mask: ArrayLike | None = None,
    a_mask: ArrayLike | None = None,
    mask_block: int = 128,
    config: GemmConfig | None = None,
    keep: bool = False,
    policy: PolicyBase | None = None,
) -> Any:
    """Compute `epilogue(alpha * prologue(a) @ b + beta * c)` wherever measurement says that it is fastest.

    With `a`, `b` and `out` alone, its shape, dtype, values (to rounding) and errors are `numpy.matmul`'s.
    `a`, `b` and `c` may also be residents, or a device's own arrays.

    Args:
        out: Receives the result. It may be `c`, or overlap an operand.
        c: Broadcasts to the product's shape. With `beta=0` it is never read.
        prologue: A NumPy function of `a` that keeps its shape. It is traced and fused where it can be.
        epilogue: A NumPy function of the whole product, likewise.
        out_mask: One boolean per `mask_block` square of the result. False blocks end as zeros.
        a_mask: One boolean per `mask_block` square of `a`. False blocks count as zeros, after the prologue.
        config: Run the OpenCL kernel in this configuration, not in the one that would be chosen.
        keep: Return a `Resident` that stays where it was computed.
        policy: Where to run. By default, on whichever of this machine's devices has been fastest.
    """
    call = parse(
        a, b, out, alpha=alpha, beta=beta, c=c, prologue=prologue, epilogue=epilogue,
        out_mask=out_mask, a_mask=a_mask, mask_block=mask_block, config=config, keep=keep,
    )  # fmt: skip
    return route.run(gemm, call, policy)
