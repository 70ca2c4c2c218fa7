"""What PyTorch says of its devices, through the interfaces that are the same for every vendor."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from dselect.backends.silicon import card, processor_name
from dselect.core.backend import HOST_PROCESSOR

# The device-neutral interfaces are whole from PyTorch 2.8. Before that, its devices run launchers only.
IS_SUPPORTED = hasattr(torch, "AcceleratorError")


def resources() -> dict[str, torch.device]:
    """Each accelerator that PyTorch sees, by its own name, such as "cuda:0"; or with none, its CPU device."""
    if not IS_SUPPORTED:
        raise ImportError(f"PyTorch {torch.__version__} is too old: run pip install 'torch>=2.8'")
    return {str(device): device for device in _accelerators()} or {"torch-cpu": torch.device("cpu")}


def resolved(device: torch.device) -> torch.device:
    """The device as its tensors name it. Raises `ValueError` if PyTorch cannot see it."""
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    seen = _accelerators()
    if device.index is None and is_accelerator(device):
        device = torch.device(device.type, torch.accelerator.current_device_index())
    if device not in seen:
        raise ValueError(
            f"PyTorch {torch.__version__} cannot see the device {str(device)!r}: "
            f"choose from {[*map(str, seen), 'cpu']}, or install the build and the driver for it"
        )
    return device


def is_accelerator(device: torch.device) -> bool:
    accelerator = _accelerator()
    return accelerator is not None and device.type == accelerator.type


def identity(device: torch.device) -> str:
    model = processor_name() if device.type == "cpu" else getattr(properties(device), "name", device.type)
    return f"{model}, PyTorch {torch.__version__}"


def silicon(device: torch.device) -> Hashable:
    if device.type == "cpu":
        return HOST_PROCESSOR
    known = properties(device)
    return card(known.pci_domain_id, known.pci_bus_id) if hasattr(known, "pci_bus_id") else device


def properties(device: torch.device) -> Any:
    """None where the device's module has no such record, as Apple's does not."""
    describe = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    return describe(device.index) if describe else None


class Stream:
    """One of our own, on which work overlaps the program's. The CPU has none, and needs none."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def _stream(self) -> torch.Stream | None:
        """Made late, as it takes a context on the card."""
        return torch.Stream(self._device) if is_accelerator(self._device) else None

    @contextmanager
    def run_to_end(self) -> Iterator[None]:
        """Make it the current one, behind all that the current one holds, and wait for it at the end.

        That order also keeps PyTorch from reusing, on this stream, memory that the other is still reading.
        """
        if self._stream is not None:
            self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with made_current(self._stream):
            try:
                yield
            finally:
                wait_for_current_stream(self._device)


@contextmanager
def made_current(stream: torch.Stream | None) -> Iterator[None]:
    """As `with stream`, which keeps its state in the stream, and so cannot be shared between threads."""
    if stream is None:
        yield
        return
    with torch.accelerator.device_index(stream.device_index):
        previous = torch.accelerator.current_stream(stream.device)
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous)


def wait_for_current_stream(device: torch.device) -> None:
    if device.type == "mps":  # Its one stream cannot be waited for by itself.
        torch.accelerator.synchronize(device)
    elif is_accelerator(device):
        torch.accelerator.current_stream(device).synchronize()


def _accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True) if IS_SUPPORTED else None


def _accelerators() -> list[torch.device]:
    accelerator = _accelerator()
    if accelerator is None:
        return []
    return [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]
