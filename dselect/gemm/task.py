"""The `gemm` task."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Hashable
from functools import cache
from importlib import import_module
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from dselect.backends.executor import ProcessBackend, ThreadBackend
from dselect.backends.remote import Elsewhere
from dselect.core.task import Task
from dselect.gemm import host
from dselect.gemm.call import cost
from dselect.gemm.call.arguments import Call, parse
from dselect.gemm.call.execute import execute
from dselect.gemm.product import Product

if TYPE_CHECKING:
    import pyopencl as cl


class GemmTask(Task):
    """`gemm(a, b, out=None, *, alpha=1, beta=0, c=None, epilogue=None, out_mask=None, a_mask=None,
    mask_block=128, config=None)` computes `epilogue(alpha * a @ b + beta * c)`, as `matmul` describes.
    """

    def should_retry(self, error: Exception, is_fault: bool) -> bool:
        return is_fault  # anything else, such as an epilogue that raises, would fail again

    def refusal(self, kind: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if kind == "cpu" and kwargs.get("config") is not None:
            return "runs NumPy, and config= is for the OpenCL kernel"
        if kind in ("cpu", "opencl") and not shares_our_memory(target):
            reason = _remote_refusal(kind, target, parse(*args, **kwargs))
            if reason is not None:
                return reason
        return super().refusal(kind, target, args, kwargs)


def is_queue(resource: Any) -> bool:
    opencl = sys.modules.get("pyopencl")  # if nobody has imported it, there are no queues
    return opencl is not None and isinstance(resource, getattr(opencl, "CommandQueue", ()))


def shares_our_memory(resource: Any) -> bool:
    return is_queue(resource) or ThreadBackend().accepts(resource) or isinstance(resource, Elsewhere)


def queue_refusal(queue: cl.CommandQueue, call: Call) -> str | None:
    from dselect.gemm.device import runner

    return _dtype_refusal(queue.device, call) or runner.refusal(queue.device, call.dtype, call.config)


def _remote_refusal(kind: str, target: Any, call: Call) -> str | None:
    if call.out is not None:
        return "may be another process, which would write to a copy of out (use the returned array instead)"
    if kind == "opencl" and hasattr(target, "device"):  # a Dask worker's, as the worker described it
        return _dtype_refusal(target.device, call)
    if isinstance(call.epilogue, FunctionType) and ProcessBackend().accepts(target):
        try:
            pickle.dumps(call.epilogue)  # by name, so it costs nothing
        except Exception as error:
            return f"is another process, and the epilogue cannot be pickled ({error})"
    return None


def _dtype_refusal(device: cl.Device, call: Call) -> str | None:
    if call.dtype.char not in "efd":
        return f"has no kernel for {call.dtype} (only float16, float32 and float64)"
    return "has no float64 support" if call.dtype.char == "d" and not device.double_fp_config else None


def run_on_queue(queue: cl.CommandQueue, call: Call) -> Any:
    from dselect.gemm.device import runner

    def multiply(product: Product) -> None:
        if launch := runner.multiply(queue, product, call.config):
            _repeats().remember(queue, call, product, launch)

    return execute(call, multiply)


def _cpu(*args: Any, **kwargs: Any) -> Any:
    return host.run(parse(*args, **kwargs))


def _opencl(queue: cl.CommandQueue, /, *args: Any, **kwargs: Any) -> Any:
    result = _repeats().run(queue, *args, **kwargs) if _is_bare(args, kwargs) else None
    return run_on_queue(queue, parse(*args, **kwargs)) if result is None else result


def _is_bare(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the arguments are `a`, `b` and at most `out`."""
    return len(args) == 2 and kwargs.keys() == {"out"} if kwargs else len(args) in (2, 3)


@cache
def _repeats() -> ModuleType:
    return import_module("dselect.gemm.device.repeats")  # late, as it imports PyOpenCL


def _work(*args: Any, **kwargs: Any) -> tuple[float, ...]:
    return cost.work(parse(*args, **kwargs))


def _key(*args: Any, **kwargs: Any) -> Hashable:
    return cost.key(parse(*args, **kwargs))


def device_refusal(resource: Any, /, *args: Any, **kwargs: Any) -> str | None:
    if not is_queue(resource) or (_is_bare(args, kwargs) and _repeats().is_known(resource, *args, **kwargs)):
        return None
    return queue_refusal(resource, parse(*args, **kwargs))


# Raise the version when a kernel's speed changes much, to leave stored timings behind.
gemm = GemmTask(
    "gemm", cpu=_cpu, opencl=_opencl, work=_work, key=_key, accepts=device_refusal, retries=1, version=1
)
