"""PyTorch's devices as resources of kind "torch"."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        'the PyTorch back end needs the "torch" extra: run pip install ".[torch]" in the dselect checkout, '
        "or pip install torch",
        name=missing.name,
    ) from missing

from dselect.backends.torch.backend import TorchBackend as TorchBackend
from dselect.backends.torch.devices import resources

__all__ = ["resources"]
