"""Products through PyTorch, and so through the vendor's own library, with all around them on the device."""

import math
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from dselect.backends.torch.space import TorchSpace, torch_dtype
from dselect.core.context import note
from dselect.fusion import Fused, NotFusable, trace
from dselect.fusion.operations import accumulator
from dselect.gemm.call.arguments import GemmCall
from dselect.gemm.call.execute import deliver
from dselect.operations import pytorch
from dselect.operations.functions import call_function
from dselect.operations.masks import Mask, fit_mask


@pytorch.on_device
def execute(space: TorchSpace, call: GemmCall) -> Any:
    """The result of a call from `resolve_prologue`."""
    z, sizes = _product(space, call), call.sizes
    shape, dtype, lost_axes = sizes.shape, call.dtype, sizes.lost_axes
    if call.epilogue is not None:
        try:
            fused = call.epilogue
            if not isinstance(fused, Fused):
                fused = trace(fused, shape, dtype, lost_axes)
            elif not sizes.batch_shape:  # A split's panel, whose arrays always have a batch axis.
                fused = fused.map_arrays(itemgetter(0))
        except NotFusable as reason:
            note(f"the epilogue ran afterwards in NumPy, because {reason}")
            product = pytorch.downloaded(space, z.to(torch_dtype(dtype)).reshape(shape))
            return deliver(call, call_function("epilogue", call.epilogue, product if shape else product[()]))
        note("the epilogue ran on the device")
        z = pytorch.apply(fused, z, pytorch.captured(space, fused))
        shape, dtype = fused.result_shape(shape), fused.dtype
        if len(shape) < len(sizes.shape):
            lost_axes = (-2, -1)[: max(0, 2 - len(shape))]

    result = z.to(torch_dtype(dtype)).reshape(shape)
    if call.out_mask is not None:
        mask = fit_mask("out_mask", call.out_mask, shape, lost_axes, call.mask_block)
        result = _masked(space, _with_axes(result, lost_axes), mask, call.mask_block).reshape(shape)
    if call.keep:
        return pytorch.kept(space, result, "gemm")
    array = pytorch.downloaded(space, result)
    if call.out is not None and call.epilogue is None and call.out.size == array.size:
        array = array.reshape(call.out.shape)  # NumPy lets an `out` with other axes of length one pass.
    return deliver(call._replace(out_mask=None), array if array.ndim else array[()])


def _product(space: TorchSpace, call: GemmCall) -> torch.Tensor:
    """`alpha * prologue(a) @ b + beta * c` with both matrix axes, in the type that sums are kept in."""
    a, b = pytorch.tensor(space, call.a), pytorch.tensor(space, call.b)
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if isinstance(call.prologue, Fused):
        a = pytorch.apply(call.prologue, a, pytorch.captured(space, call.prologue))
    if call.a_mask is not None:
        a = _masked(space, a, call.a_mask, call.mask_block)
    z = _multiply(a, b, torch_dtype(accumulator(call.dtype)))
    if call.alpha != 1:
        z *= call.alpha
    if call.c is not None:
        c = _with_axes(
            pytorch.tensor(space, call.c).to(z.dtype).expand(call.sizes.shape), call.sizes.lost_axes
        )
        z.add_(c, alpha=call.beta)
    return z


def _multiply(a: torch.Tensor, b: torch.Tensor, sums: torch.dtype) -> torch.Tensor:
    """16-bit operands use the matrix cores only where PyTorch can hand their float32 sums back unrounded."""
    is_half = a.dtype == b.dtype and a.dtype in (torch.float16, torch.bfloat16)
    if not (is_half and a.is_cuda and sums == torch.float32 and a.numel() and b.numel()):
        return torch.matmul(a.to(sums), b.to(sums))
    if b.ndim == 2:
        return torch.mm(a.flatten(end_dim=-2), b, sums).unflatten(0, a.shape[:-1])
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (each.expand(*batch, -1, -1).reshape(math.prod(batch), *each.shape[-2:]) for each in (a, b))
    return torch.bmm(a, b, sums).unflatten(0, batch)


def _masked(space: TorchSpace, matrices: torch.Tensor, mask: Mask, block: int) -> torch.Tensor:
    rows, columns = map(np.arange, matrices.shape[-2:])
    return matrices.masked_fill(~pytorch.live_elements(space, mask, block, rows, columns), 0)


def _with_axes(array: torch.Tensor, lost_axes: tuple[int, ...]) -> torch.Tensor:
    for axis in reversed(lost_axes):
        array = array.unsqueeze(axis)
    return array
