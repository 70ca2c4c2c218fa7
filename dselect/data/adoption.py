"""Finding the memory space that holds a device's own array."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from dselect.data.space import MemorySpace, live_spaces

finders: dict[str, Callable[[Any], MemorySpace | None]] = {
    "pyopencl": lambda value: import_module("dselect.opencl.space").space_holding(value),
    "torch": lambda value: import_module("dselect.backends.torch.space").space_holding(value),
}
"""For libraries whose arrays may exist before their space does, by the top-level module of their type."""

_HOST_ARRAY = np.empty(0)


def space_holding(value: Any) -> MemorySpace | None:
    """The space of a device's own array, or `None` for any other value."""
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return None
    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        return None
    for base in type(value).__mro__:
        if finder := finders.get(base.__module__.partition(".")[0]):
            return finder(value)
    spaces = [space for reference in live_spaces.valuerefs() if (space := reference()) is not None]
    return next((space for space in reversed(spaces) if _owns(space, value)), None)


def host_view(value: Any) -> Any:
    """A CPU tensor as the NumPy array that it is, since it lies on no device. Anything else as it is."""
    space = space_holding(value)
    return space.download(value) if space is not None and space.is_host else value


def is_device_array(value: Any) -> bool:
    return space_holding(value) is not None


def refuse_sparse(name: str, value: Any) -> None:
    """NumPy would wrap a sparse matrix whole, as an array of one object."""
    sparse = sys.modules.get("scipy.sparse")  # If nobody has imported it, this is not one of its arrays.
    if sparse is not None and sparse.issparse(value):
        raise TypeError(
            f"{name} is a SciPy {type(value).__name__}, and only dense arrays are multiplied; pass "
            f"{name}.toarray(), with a block mask (a_mask= or out_mask=) to skip its empty blocks"
        )


def _owns(space: MemorySpace, value: Any) -> bool:
    try:
        # A simulated memory's arrays are NumPy's, which as arguments are always the host's.
        return space.holds(value) and not (isinstance(value, np.ndarray) and space.holds(_HOST_ARRAY))
    except Exception:  # It may have nothing to do with this call, or still be under construction.
        return False
