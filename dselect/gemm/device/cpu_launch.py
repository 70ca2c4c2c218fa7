"""Prepared launches of the CPU kernel: what is left to do for each product."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from dselect.fusion import Fused
from dselect.gemm.config import GemmConfig
from dselect.gemm.device.cpu_plan import Plan
from dselect.gemm.device.cpu_resident import Packing, mark_in_place, read_in_place
from dselect.gemm.product import Product
from dselect.opencl import programs
from dselect.opencl.arrays import Array, element_strides
from dselect.opencl.scratch import give_back_scratch, take_scratch
from dselect.opencl.session import DeviceArray, Session, run_kernel
from dselect.opencl.workspace import Workspace, workspace
from dselect.operations.masks import Mask

_FOUR_STRIDES = struct.Struct("16q")
_READ = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
_WRITE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR


@dataclass(eq=False)
class Launch:
    """Runs products of one kind. It holds no array and no queue, so threads may share it."""

    config: GemmConfig
    source: str
    plan: Plan
    real: type[np.floating[Any]]
    turns_result: bool  # A transposed result that is a vector lies the same way in memory either way.
    a_packing: Packing | None  # For a resident that is packed ahead.
    b_packing: Packing | None

    def __call__(self, queue: cl.CommandQueue, product: Product) -> None:
        """Fill `product.out`, and return when it is done."""
        operands = [(product.a, product.a_resident), (product.b, product.b_resident)]
        c, out, plan = product.c, product.out, self.plan
        if self.config.transposed:
            operands = [(view.mT, resident) for view, resident in reversed(operands)]
        if self.turns_result:
            out, c = out.mT, None if c is None else c.mT

        with Session(queue) as session:
            a, b = (
                DeviceArray(packing.copy(queue, view, resident), 0, packing.strides)
                if packing and resident
                else read_in_place(session, view, resident)
                for (view, resident), packing in zip(operands, (self.a_packing, self.b_packing), strict=True)
            )
            result = session.write(out)
            addend = None if c is None else session.read(c)
            places = [(array.offset, *array.strides) for array in (a, b, addend or result, result)]
            scratch = take_scratch(session.workspace, plan.scratch_bytes)
            common = _FOUR_STRIDES.pack(*sum(places, ())) + plan.fields, scratch
            inputs = a.buffer, b.buffer, _flags(session, product.a_mask)
            outputs: list[Any] = [result.buffer, addend and addend.buffer, _flags(session, product.out_mask)]
            outputs += self.real(product.alpha), self.real(product.beta)
            for function in _functions(product):
                outputs += function.arguments(session.read)

            multiply = programs.kernel(queue, self.source, "multiply")
            session.launch(multiply, (plan.workers,), (1,), *common, *inputs, *outputs)
            if plan.split_blocks:
                add_parts = programs.kernel(queue, self.source, "add_parts")
                session.launch(add_parts, (plan.split_blocks,), (1,), *common, *outputs)
        give_back_scratch(session.workspace, scratch)


class InPlaceLaunch(Launch):
    """For the usual product, one kernel on dense host arrays, whose strides it need not work out again.

    A kernel leaves the caches cold, and Python then runs several times slower than usual.
    """

    @staticmethod
    def suits(launch: Launch, space: Workspace, product: Product) -> bool:
        if launch.config.transposed or launch.plan.split_blocks or launch.a_packing or product.masked:
            return False
        arrays = [product.a, product.b, product.out, *([] if product.c is None else [product.c])]
        arrays += [array for function in _functions(product) for array in function.arrays]
        return (
            space.works_at_any_address
            and space.works_in_host_memory
            and all(_is_dense(array, space.largest_buffer_bytes) for array in arrays)
        )

    def __init__(self, launch: Launch, product: Product) -> None:
        super().__init__(**vars(launch))
        arrays = product.a, product.b, product.out if product.c is None else product.c, product.out
        strides = [element_strides(array) for array in arrays]
        if self.b_packing:
            strides[1] = self.b_packing.strides
        self._plan = (
            _FOUR_STRIDES.pack(*(each for three in strides for each in (0, *three))) + self.plan.fields
        )
        self._a_index, self._b_index, self._c_index = map(_distinct, arrays[:3])

        # The captured values' arguments, and the place of each value among them.
        self._captured: list[Any] = []
        self._places: list[tuple[int, tuple[slice, ...] | None]] = []
        for value in (value for function in _functions(product) for value in function.values):
            is_array = type(value) is np.ndarray
            self._places.append((len(self._captured), _distinct(value) if is_array else None))
            self._captured += [None, *map(np.int64, (0, *element_strides(value)))] if is_array else [None]

    def __call__(self, queue: cl.CommandQueue, product: Product) -> None:
        space, buffer, c, real = workspace(queue), cl.Buffer, product.c, self.real
        context = space.context
        a = buffer(context, _READ, 0, product.a[self._a_index])
        if product.a_resident is not None:
            mark_in_place(queue, product.a_resident)
        if self.b_packing and product.b_resident is not None:
            b = self.b_packing.copy(queue, product.b, product.b_resident)
        else:
            b = buffer(context, _READ, 0, product.b[self._b_index])
            if product.b_resident is not None:
                mark_in_place(queue, product.b_resident)
        out = buffer(context, _WRITE, 0, product.out)
        addend = None if c is None else buffer(context, _READ, 0, c[self._c_index])
        captured = self._captured.copy()
        values = product.epilogue.values if product.epilogue else ()
        if product.prologue:
            values += product.prologue.values
        for (place, index), value in zip(self._places, values, strict=True):
            captured[place] = value if index is None else buffer(context, _READ, 0, value[index])

        scratch = take_scratch(space, self.plan.scratch_bytes)
        kernel = programs.kernel(queue, self.source, "multiply")
        alpha, beta = real(product.alpha), real(product.beta)
        run_kernel(
            queue, kernel, self.plan.workers, self._plan, scratch, a, b, None, out, addend, None, alpha, beta,
            *captured,
        )  # fmt: skip
        give_back_scratch(space, scratch)


def _functions(product: Product) -> list[Fused]:
    """In the order of their parameters."""
    return [function for function in (product.epilogue, product.prologue) if function]


def _distinct(array: Array) -> tuple[slice, ...]:
    """The index that leaves out what is broadcast."""
    return tuple(slice(None if stride else 1) for stride in array.strides)


def _is_dense(array: Array, most_bytes: int) -> bool:
    if type(array) is not np.ndarray:
        return False
    distinct = array[_distinct(array)]
    return distinct.flags.forc and distinct.nbytes <= most_bytes


def _flags(session: Session, mask: Mask | None) -> cl.Buffer | None:
    if mask is None:
        return None
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(session.workspace.context, flags, hostbuf=np.ascontiguousarray(mask))
