"""The `gemm` task, and how one of its calls runs in NumPy, on a queue, or through a policy."""

from __future__ import annotations

from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dselect.core.policy import PolicyBase
from dselect.gemm import host, split
from dselect.gemm.call import cost, direct
from dselect.gemm.call.arguments import GemmCall, parse
from dselect.gemm.call.execute import execute, resolve_prologue
from dselect.operations.task import SMALL_COST, Operation

if TYPE_CHECKING:
    import pyopencl as cl
    import torch


class Gemm(Operation[GemmCall]):
    """`matmul` as a task: it takes the same arguments, except `policy`."""

    parse = staticmethod(parse)
    call_work = staticmethod(cost.work)
    call_key = staticmethod(cost.key)
    call_class = staticmethod(cost.class_of)
    prospect = staticmethod(cost.prospect)

    def run_on_host(self, call: GemmCall, *, always_fuses: bool = False) -> Any:
        if call.is_plain and call.dtype.char != "e":
            return direct.run_plain(call)
        if not always_fuses and call.sizes.cost < SMALL_COST and direct.suits(call):
            return direct.run(call)
        return execute(resolve_prologue(call), host.multiply)

    def run_on_queue(self, queue: cl.CommandQueue, call: GemmCall) -> Any:
        if call.prologue is not None:
            dtype, call = call.dtype, resolve_prologue(call)
            if call.dtype != dtype and self.device_refusal(queue.device, call):
                return execute(call, host.multiply)
        return execute(call, partial(_launch_cache().multiply, queue, call.config), queue)

    def run_on_torch(self, device: torch.device, call: GemmCall) -> Any:
        from dselect.gemm import pytorch  # late, as it imports PyTorch

        resolved = resolve_prologue(call)
        if resolved.dtype != call.dtype and self.torch_refusal(device, resolved):
            return execute(resolved, host.multiply)
        return pytorch.execute(device, resolved)

    def run_through(self, policy: PolicyBase, call: GemmCall) -> Any:
        if split.may_split(policy, call):
            return split.run(self, policy, call)
        return super().run_through(policy, call)

    def device_refusal(self, device: cl.Device, call: GemmCall) -> str | None:
        reason = super().device_refusal(device, call)
        if reason is None and call.config is not None and hasattr(device, "int_ptr"):  # not a Dask worker's
            from dselect.gemm.device import runner

            reason = runner.refusal(device, call.dtype, call.config)
        return reason

    def torch_refusal(self, device: Any, call: GemmCall) -> str | None:
        if call.config is not None:
            return "runs PyTorch, and config= is for the OpenCL kernel"
        return super().torch_refusal(device, call)

    def refusal(self, kind: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if kind == "cpu" and kwargs.get("config") is not None:
            return "runs NumPy, and config= is for the OpenCL kernel"
        return super().refusal(kind, target, args, kwargs)


# The back ends look for a parameter named `out`, to keep such a call in this process.
def _cpu(a: Any, b: Any, out: Any = None, **options: Any) -> Any:
    return gemm.run_on_host(parse(a, b, out, **options), always_fuses=True)  # so that `explain()` can tell


def _opencl(queue: cl.CommandQueue, /, a: Any, b: Any, out: Any = None, **options: Any) -> Any:
    return gemm.run_on_queue(queue, parse(a, b, out, **options))


@cache
def _launch_cache() -> ModuleType:
    return import_module("dselect.gemm.device.launch_cache")  # late, as it imports PyOpenCL


def _torch(device: torch.device, /, a: Any, b: Any, out: Any = None, **options: Any) -> Any:
    return gemm.run_on_torch(device, parse(a, b, out, **options))


# Raise the version when a kernel's speed changes much, to leave stored timings behind.
gemm = Gemm("gemm", cpu=_cpu, opencl=_opencl, torch=_torch, version=1)
