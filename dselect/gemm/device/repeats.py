"""Runs a plain product as the last of its kind ran on that queue, without checking or planning it again.

Those steps take several times as long as a launch. Their outcome depends only on what `_kind` lists, and
on whether `out` overlaps an operand.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from dselect.core.context import note
from dselect.gemm.call.arguments import Call
from dselect.gemm.config import GemmConfig, GemmDesc
from dselect.gemm.device import cpu, runner
from dselect.gemm.product import Product
from dselect.gemm.tuning.winners import stored_config
from dselect.opencl.programs import BuildError

MOST_KINDS = 1024  # Per queue.


class Precedent(NamedTuple):
    launch: cpu.Launch
    result_shape: tuple[int, ...]
    note: str
    # It stands until tuning stores another winner for this product.
    device: cl.Device
    desc: GemmDesc
    stored: GemmConfig | None


def is_known(queue: cl.CommandQueue, a: Any, b: Any, out: Any = None) -> bool:
    """Whether arrays of this kind have been multiplied on this queue."""
    return _kind(a, b, out) in _precedents(queue)


def run(queue: cl.CommandQueue, a: Any, b: Any, out: Any = None) -> Any:
    """`numpy.matmul(a, b, out)`, or None if the call must go the long way."""
    precedents, kind = _precedents(queue), _kind(a, b, out)
    precedent = precedents.get(kind)
    if precedent is None or stored_config(precedent.device, precedent.desc) != precedent.stored:
        return None
    if out is None:
        out = np.empty(precedent.result_shape, a.dtype)
    elif np.may_share_memory(out, a) or np.may_share_memory(out, b):
        return None
    try:
        cpu.run_again(queue, precedent.launch, a, b, out)
    except (cl.Error, BuildError):  # The runner knows how to recover from these.
        precedents.pop(kind, None)
        return None
    note(precedent.note)
    return out


def remember(queue: cl.CommandQueue, call: Call, product: Product, launch: object) -> None:
    """Keep the launch of a call, if that was all that the call took."""
    if not isinstance(launch, cpu.Launch) or not _is_one_launch(call, product):
        return
    launch.views.extend((x.shape, x.strides) for x in (product.a, product.b, product.out))
    precedents, device = _precedents(queue), queue.device
    if len(precedents) >= MOST_KINDS:
        precedents.clear()
    desc, text = runner.describe(device, product), f"ran {runner.summary(launch.config)}"
    if kind := _kind(call.a, call.b, call.out):
        precedents[kind] = Precedent(launch, call.shape, text, device, desc, stored_config(device, desc))


def _is_one_launch(call: Call, product: Product) -> bool:
    """Whether `product` is the whole of a plain call, on contiguous arrays that needed no conversion."""
    if not call.is_plain or call.config or call.a_resident or call.b_resident:
        return False
    if product.out.size != call.size or call.k == 0 or call.shape == ():
        return False
    if call.out is not None and (call.out.shape != call.shape or not call.out.flags.c_contiguous):
        return False
    arrays = [array for array in (call.a, call.b, call.out) if array is not None]
    return all(array.dtype == call.dtype and array.flags.aligned and array.flags.forc for array in arrays)


def _kind(a: Any, b: Any, out: Any) -> Hashable:
    """None unless all are plain arrays. `flags.num` tells whether one is aligned, and writable."""
    if type(a) is not np.ndarray or type(b) is not np.ndarray:
        return None
    operands = a.shape, a.strides, a.dtype, a.flags.num, b.shape, b.strides, b.dtype, b.flags.num
    if out is None:
        return operands
    return (operands, out.shape, out.strides, out.dtype, out.flags.num) if type(out) is np.ndarray else None


def _precedents(queue: cl.CommandQueue) -> dict[Hashable, Precedent]:
    precedents: dict[Hashable, Precedent] = vars(queue).setdefault("_dselect_precedents", {})
    return precedents
