"""A PyTorch device's memory, as a space whose arrays are tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dselect.backends.torch import devices
from dselect.data import MemorySpace

Array = NDArray[Any]

# Residents may fill this share of a device's memory. The rest is for the program's own tensors.
MEMORY_SHARE = 0.5


class TorchSpace(MemorySpace):
    def __init__(self, device: torch.device) -> None:
        self.resource = device
        self.is_host = self.shares_host_memory = device.type == "cpu"
        self.compute, self._inward, self._outward = (devices.Stream(device) for _ in range(3))
        if total_bytes := getattr(devices.properties(device), "total_memory", None):
            self.capacity_bytes = int(total_bytes * MEMORY_SHARE)

    def holds(self, value: Any) -> bool:
        return _is_dense_tensor(value) and value.device == self.resource

    def array_refusal(self, dtype: np.dtype[Any], nbytes: int) -> str | None:
        if self.resource.type == "meta":
            return "holds no data"
        if self.resource.type == "mps" and dtype.name in ("float64", "complex128"):
            return f"has no {dtype} support"
        is_known = isinstance(getattr(torch, dtype.name, None), torch.dtype)
        return None if is_known else f"cannot hold an array of {dtype} (PyTorch has no such type)"

    def upload(self, array: Array) -> torch.Tensor:
        with self._arriving():
            return _as_tensor(array).to(self.resource)

    def download(self, value: torch.Tensor) -> Array:
        with self._outward.run_to_end():
            host = value.detach().cpu()
        dtype = self.numpy_dtype(host)
        bits = host.view(torch_dtype(_as_bits(dtype))) if _is_extension(dtype) else host
        array: Array = bits.numpy(force=True)
        return array.view(dtype)

    def can_fetch(self, source: MemorySpace) -> bool:
        return isinstance(source, TorchSpace) and source.resource.type == self.resource.type

    def fetch(self, source: MemorySpace, value: torch.Tensor) -> torch.Tensor:
        with self._arriving():
            return value.detach().to(self.resource)

    def wait_for(self, value: torch.Tensor) -> None:
        devices.wait_for_current_stream(self.resource)

    def bind(self, value: torch.Tensor, resource: Any) -> torch.Tensor:
        """Without the graph of the task that made it, or the `.grad` that another has left on it."""
        return value.detach() if value.requires_grad else value

    def numpy_dtype(self, value: torch.Tensor) -> np.dtype[Any]:
        name = str(value.dtype).removeprefix("torch.")
        try:
            kind: type[np.generic] = getattr(np, name, None) or getattr(import_module("ml_dtypes"), name)
        except (ModuleNotFoundError, AttributeError) as error:
            remedy = " or run pip install ml_dtypes" if isinstance(error, ModuleNotFoundError) else ""
            raise TypeError(f"NumPy has no {name}: convert the tensor to another dtype{remedy}") from None
        return np.dtype(kind)

    def __str__(self) -> str:
        return "torch-cpu" if self.is_host else str(self.resource)

    @contextmanager
    def _arriving(self) -> Iterator[None]:
        """The copy will serve other callers too, whose autograd would refuse one made in inference mode."""
        try:
            with torch.inference_mode(False), self._inward.run_to_end():
                yield
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error


def space_of(device: torch.device) -> TorchSpace:
    return _space(devices.resolved(device))


_space = cache(TorchSpace)


def space_holding(value: Any) -> TorchSpace | None:
    if not _is_dense_tensor(value):
        return None
    if value.requires_grad:
        raise TypeError("this tensor requires gradients, which a resident would lack; pass its .detach()")
    return space_of(value.device)


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def _is_dense_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _is_extension(dtype: np.dtype[Any]) -> bool:
    """One of `ml_dtypes`, which crosses between NumPy and PyTorch as integers of its size."""
    return dtype.isbuiltin == 2


def _as_bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"i{dtype.itemsize}")


def _as_tensor(array: Array) -> torch.Tensor:
    """A view of it, if PyTorch can follow its layout."""
    if not (array.dtype.isnative and array.flags.aligned) or any(
        stride < 0 or stride % array.itemsize for stride in array.strides
    ):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    bits = array.view(_as_bits(array.dtype)) if _is_extension(array.dtype) else array
    # PyTorch has no read-only tensors, and warns of each read-only array.
    interface = bits.__array_interface__ | {"data": (bits.ctypes.data, False)}
    writable = np.asarray(SimpleNamespace(__array_interface__=interface, owner=bits))
    return torch.from_numpy(writable).view(torch_dtype(array.dtype))
