"""What the operations' PyTorch forms share: operands as tensors, fused functions, masks and results."""

import math
import operator
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import numpy as np
import torch

from dselect.backends.torch.space import TorchSpace, space_of, torch_dtype
from dselect.data import Resident
from dselect.data.reports import own_copy
from dselect.fusion import Fused
from dselect.fusion.operations import INPUTS, OPERATIONS, REDUCTIONS
from dselect.fusion.views import Array, compact
from dselect.operations.masks import Mask
from dselect.operations.operands import Operand

CallT = TypeVar("CallT")


def _power_half(x: torch.Tensor) -> torch.Tensor:
    """PyTorch takes it for a square root, which differs from C's `pow` at -inf and -0."""
    return torch.where(x == -math.inf, math.inf, x.sqrt() + 0)


# The rest of a fused function's operations have their NumPy names in PyTorch too.
_SPELLINGS: dict[str, Callable[..., torch.Tensor]] = {
    "cube": lambda x: x * x * x,
    "power_half": _power_half,
    "rsqrt": lambda x: 1 / _power_half(x),
    "expit": torch.sigmoid,
    "rint": torch.round,
    "astype": operator.pos,
    "full_like": lambda _, fill: fill,
    "fabs": torch.abs,
    "clip": lambda x, low, high: torch.minimum(high, torch.maximum(low, x)),
    "where": lambda condition, x, y: torch.where(condition.bool(), x, y),
    "equal": torch.eq,
    "sum": partial(torch.sum, dim=-1, keepdim=True),
    "mean": partial(torch.mean, dim=-1, keepdim=True),
    "max": partial(torch.amax, dim=-1, keepdim=True),
    "min": partial(torch.amin, dim=-1, keepdim=True),
}


def on_device(compute: Callable[[TorchSpace, CallT], Any]) -> Callable[[torch.device, CallT], Any]:
    """Run an operation whatever the caller's autocast and inference modes, and again if memory ran out."""

    @wraps(compute)
    def run(device: torch.device, call: CallT) -> Any:
        space = space_of(device)
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            try:
                return compute(space, call)
            except torch.OutOfMemoryError:
                if not space.evict_unused():
                    raise
            return compute(space, call)

    return run


def tensor(space: TorchSpace, operand: Operand) -> torch.Tensor:
    """It may share the operand's memory. What an array repeats along an axis is sent once."""
    if space.array_refusal(operand.dtype, operand.nbytes):
        operand = np.asarray(operand, np.float32)  # Such as float64, in a mask or a bias, on Apple's GPUs.
    if isinstance(operand, Resident):
        there: torch.Tensor = operand.on(space)
        return there
    distinct = compact(operand)
    with own_copy(distinct.nbytes, is_inward=True):
        return space.upload(distinct).expand(operand.shape)


def apply(fused: Fused, z: torch.Tensor, values: list[torch.Tensor]) -> torch.Tensor:
    """The function of `z`, with the last axis kept. `values` are its captured ones, as from `captured`.

    As in a kernel, each step computes in the accumulator's type and then rounds to its own.
    """
    structure = fused.structure
    accumulator, columns = torch_dtype(structure.accumulator), z.shape[-1] // (1 + fused.gated)
    results: dict[int, torch.Tensor] = {}
    for index, step in enumerate(fused.steps):
        if step.operation in INPUTS:
            result = z[..., columns:] if step.operation == "z2" else z[..., :columns]
        elif step.operation in OPERATIONS:
            operands = [results[each].to(accumulator) for each in step.operands]
            if step.operation in REDUCTIONS:  # Its operand may be the same all along a row.
                operands = [operands[0].expand(*z.shape[:-1], columns)]
            result = (_SPELLINGS.get(step.operation) or getattr(torch, step.operation))(*operands)
            results = {each: value for each, value in results.items() if structure.last_use[each] > index}
        else:
            result = values[step.operands[0]]
            result = result[..., :1] if step.operation == "per_row" else result
        is_inexact = step.dtype.kind != "b" and step.dtype.itemsize >= structure.accumulator.itemsize
        results[index] = result = result.to(accumulator if is_inexact else torch_dtype(step.dtype))
    return result.expand(*z.shape[:-1], fused.result_columns(z.shape[-1])).to(torch_dtype(fused.dtype))


def captured(space: TorchSpace, fused: Fused) -> list[torch.Tensor]:
    """Copies, since a function may return one of them as it is."""
    dtype = fused.structure.accumulator
    return [
        space.upload(compact(np.asarray(value)).astype(dtype)).expand(np.shape(value))
        for value in fused.values
    ]


def live_elements(space: TorchSpace, mask: Mask, block: int, rows: Array, columns: Array) -> torch.Tensor:
    """A block mask's value at each of these rows and columns. It is expanded on the device."""
    row_blocks, column_blocks = space.upload(rows // block), space.upload(columns // block)
    return space.upload(compact(mask)).expand(mask.shape)[..., row_blocks, :][..., column_blocks]


def kept(space: TorchSpace, result: torch.Tensor, task: str) -> Resident:
    result = result.contiguous()
    space.wait_for(result)
    space.make_room(result.nbytes)
    return Resident.adopt(space, result, f"task {task!r} on {str(space)!r}")


def downloaded(space: TorchSpace, result: torch.Tensor) -> Array:
    with own_copy(result.nbytes, is_inward=False):
        return space.download(result.contiguous())
