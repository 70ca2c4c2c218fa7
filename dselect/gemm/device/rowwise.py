"""Runs a product with a prologue or a reducing epilogue, which no tile of a GEMM kernel has all it needs for.

Each panel of whole rows goes through the prologue, the GEMM kernel and the epilogue in turn, and what lies
between them stays on the device.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyopencl as cl

from dselect.gemm.device import row_kernel
from dselect.gemm.product import ALL, Product
from dselect.gemm.row_panels import follows_kernel, row_panels
from dselect.opencl.session import Session
from dselect.opencl.view import DeviceView
from dselect.opencl.workspace import workspace
from dselect.operations.dtypes import FLOAT32, is_bfloat16

# The usual size of a panel. On a CPU it stays in cache; on a GPU it must fill the device. The second is
# reasoned, not measured: no GPU has run this code.
CPU_PANEL_ELEMENTS = 2**19
GPU_PANEL_ELEMENTS = 2**22

Multiply = Callable[[Product], object]


def run(queue: cl.CommandQueue, product: Product, multiply: Multiply) -> None:
    """Fill `product.out`. `multiply` gets products that a GEMM kernel can do alone."""
    space, prologue, epilogue = workspace(queue), product.prologue, product.epilogue
    # A norm or a softmax needs no panel: the product can go to `out`, and be overwritten there.
    is_out_on_device = space.works_in_host_memory or isinstance(product.out, DeviceView)
    out_holds_product = is_out_on_device and (product.out.dtype, product.n_out) == (product.dtype, product.n)
    needs_z = epilogue is not None and follows_kernel(epilogue) and not out_holds_product
    columns = (product.k if prologue else 0) + (product.n if needs_z else 0)
    if not columns and product.out.nbytes < space.largest_buffer_bytes:
        _run_panel(queue, product, None, None, multiply)
        return

    with Session(queue) as session:
        a = z = None
        usual_elements = CPU_PANEL_ELEMENTS if space.hardware.vector_bits else GPU_PANEL_ELEMENTS
        for batches, rows in row_panels(product, columns or product.n, usual_elements):
            panel = product.panel(rows, ALL, batches)
            batch, m = panel.batch, panel.m
            if prologue and a is None:  # no later panel is larger
                stays_bfloat16 = is_bfloat16(prologue.dtype) and product.dtype == FLOAT32
                a = _scratch(
                    session, (batch, m, panel.k), prologue.dtype if stays_bfloat16 else product.dtype
                )
            if needs_z and z is None:
                z = _scratch(session, (batch, m, panel.n), product.dtype)
            a_part, z_part = (None if each is None else each[:batch, :m] for each in (a, z))
            _run_panel(queue, panel, a_part, z_part, multiply)


def _scratch(session: Session, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    if session.workspace.works_in_host_memory:
        return np.empty(shape, dtype)
    return DeviceView.dense(session.queue, session.scratch(math.prod(shape) * dtype.itemsize), shape, dtype)


def _run_panel(queue: cl.CommandQueue, panel: Product, a: Any, z: Any, multiply: Multiply) -> None:
    """`a` takes the prologue's result, and `z` the product if `out` cannot."""
    if panel.prologue is not None:
        row_kernel.run(queue, panel.prologue, panel.a, a, panel.threads)
        panel = replace(panel, a=a, a_resident=None, prologue=None)
    if panel.epilogue is None or not follows_kernel(panel.epilogue):
        multiply(panel)
        return
    z = panel.out if z is None else z
    multiply(replace(panel, out=z, epilogue=None))
    row_kernel.run(queue, panel.epilogue, z, panel.out, panel.threads)
