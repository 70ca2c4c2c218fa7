"""The base of the built-in tasks, which check their arguments into a call and then run that."""

from __future__ import annotations

import enum
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import numpy as np

from dselect.backends.executor import pickling_refusal
from dselect.core.policy import PolicyBase
from dselect.core.task import Task, missing_implementation
from dselect.operations.dtypes import KERNEL_CHARS, NUMBER_TYPES
from dselect.operations.functions import Function
from dselect.operations.operands import Operand

if TYPE_CHECKING:
    import pyopencl as cl
    import torch

# A call's cost is counted in float32 multiply-adds, and reading or writing an element as this many.
ELEMENT_COST = 64
# NumPy finishes such a call in some 25 us, sooner than any launch.
TINY_COST = 1 << 22
# And such a call in some 0.2 ms, which is no reason to load a driver.
SMALL_COST = 1 << 25


class Prospect(enum.Enum):
    """What a kernel may be expected to gain over NumPy on the same processor."""

    NONE = enum.auto()  # There is no kernel for the call, or the call is too small.
    EVEN = enum.auto()  # It is BLAS's own job.
    LIKELY = enum.auto()
    CERTAIN = enum.auto()  # The kernel does much less than NumPy would.
    REQUIRED = enum.auto()  # The caller has asked for a kernel.


class Call(Protocol):
    """Checked arguments, as a named tuple that starts with them in the task's order, under their names."""

    def __getitem__(self, index: slice, /) -> tuple[Any, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def cost(self) -> int: ...

    @property
    def operands(self) -> Sequence[Operand]: ...

    @property
    def functions(self) -> Mapping[str, Function | None]:
        """By the names of their arguments."""

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What to submit with the task, for this call."""


CallT = TypeVar("CallT", bound=Call)


class _CheckedOptions(dict[str, Any]):
    """A submission's keyword arguments, with the call that they are part of."""

    __slots__ = ("call",)
    call: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Operation(Task, ABC, Generic[CallT]):
    runs_on_caller = True

    def __init__(self, name: str, *, version: int, **implementations: Callable[..., Any]) -> None:
        super().__init__(
            name, work=self._work, key=self._key, accepts=self._accepts, retries=1, version=version
        )
        self.implementations = implementations
        self._own_torch = implementations["torch"]

    @abstractmethod
    def parse(self, *args: Any, **kwargs: Any) -> CallT:
        """Raises whatever is wrong with the task's arguments."""

    @abstractmethod
    def call_work(self, call: CallT) -> tuple[float, ...]:
        """The task's `work`."""

    @abstractmethod
    def call_key(self, call: CallT) -> Hashable:
        """The task's `key`."""

    @abstractmethod
    def call_class(self, call: CallT) -> Hashable:
        """A coarser key, equal for calls that run at about the same speed per unit of `cost`."""

    @abstractmethod
    def prospect(self, call: CallT) -> Prospect: ...

    @abstractmethod
    def run_on_host(self, call: CallT) -> Any: ...

    @abstractmethod
    def run_on_queue(self, queue: cl.CommandQueue, call: CallT) -> Any: ...

    @abstractmethod
    def run_on_torch(self, device: torch.device, call: CallT) -> Any: ...

    def run_through(self, policy: PolicyBase, call: CallT) -> Any:
        args, kwargs = call.arguments()
        return policy.submit_and_wait(self, *args, **kwargs)

    def device_refusal(self, device: Any, call: CallT) -> str | None:
        """Why no kernel can run the call there. `device` may be a Dask worker's description of its own."""
        if call.dtype.char not in KERNEL_CHARS:
            return _no_kernel(call.dtype)
        return "has no float64 support" if call.dtype.char == "d" and not device.double_fp_config else None

    def torch_refusal(self, device: Any, call: CallT) -> str | None:
        """Why PyTorch cannot run the call there. A program's own back end may be of kind "torch" too."""
        if not is_torch_device(device):
            return missing_implementation("torch")
        from dselect.backends.torch.space import space_of  # Late, as it imports PyTorch.

        if call.dtype.char not in KERNEL_CHARS:
            return _no_kernel(call.dtype)
        return space_of(device).array_refusal(call.dtype, 0)

    def prepare_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], tuple[float, ...], Hashable]:
        """The arguments as checked, so that none is converted again and policies see where each one lies."""
        call = self.parse(*args, **kwargs)
        # A Python number stays one, since as an array it would have a say in the result's dtype.
        options = _CheckedOptions(
            {name: x if type(x) in NUMBER_TYPES else getattr(call, name) for name, x in kwargs.items()}
        )
        options.call = call
        return call[: len(args)], options, self.call_work(call), self.call_key(call)

    def refusal(self, kind: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if kind not in self.implementations:
            return missing_implementation(kind)
        call = self._call_of(args, kwargs)
        is_own_torch = kind == "torch" and self.implementations[kind] is self._own_torch
        return self.torch_refusal(target, call) if is_own_torch else self._resource_refusal(target, call)

    def operand_bytes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        operands = self._call_of(args, kwargs).operands
        return sum(each.nbytes for each in operands if isinstance(each, np.ndarray))

    def should_retry(self, error: Exception, is_fault: bool) -> bool:
        return is_fault  # Anything else, such as an epilogue that raises, would fail again.

    def _call_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallT:
        return kwargs.call if type(kwargs) is _CheckedOptions else self.parse(*args, **kwargs)

    def _work(self, *args: Any, **kwargs: Any) -> tuple[float, ...]:
        return self.call_work(self.parse(*args, **kwargs))

    def _key(self, *args: Any, **kwargs: Any) -> Hashable:
        return self.call_key(self.parse(*args, **kwargs))

    def _accepts(self, resource: Any, /, *args: Any, **kwargs: Any) -> str | None:
        return self._resource_refusal(resource, self.parse(*args, **kwargs))

    def _resource_refusal(self, resource: Any, call: CallT) -> str | None:
        device = getattr(resource, "device", None)
        if hasattr(device, "double_fp_config"):
            return self.device_refusal(device, call)
        for name, function in call.functions.items():
            if function is not None and (reason := pickling_refusal(resource, function, f"the {name}")):
                return reason
        return None


def _no_kernel(dtype: np.dtype[Any]) -> str:
    return f"has no kernel for {dtype} (only float16, bfloat16, float32 and float64)"


def is_queue(resource: Any) -> bool:
    opencl = sys.modules.get("pyopencl")  # If nobody has imported it, there are no queues.
    return opencl is not None and isinstance(resource, getattr(opencl, "CommandQueue", ()))


def is_torch_device(resource: Any) -> bool:
    return isinstance(resource, getattr(sys.modules.get("torch"), "device", ()))
