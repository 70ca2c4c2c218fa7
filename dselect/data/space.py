"""What a back end implements to give its resources memory of their own."""

from __future__ import annotations

import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dselect.core import staging

Array = NDArray[Any]

live_spaces: weakref.WeakValueDictionary[int, MemorySpace] = weakref.WeakValueDictionary()
"""By `id`, since a dataclass may not be hashable. They are asked who holds a device's array."""


class MemorySpace(ABC):
    """A device's memory. Only `holds`, `upload` and `download` are required.

    dselect makes one move at a time in each direction, on any thread, and frees an array by dropping its
    reference. Whatever a move raises counts as a fault of the device.
    """

    capacity_bytes: int | None = None
    """How much dselect may keep here. `None` is no limit."""

    shares_host_memory = False
    """Whether `upload` and `download` give views, and so cost neither time nor room."""

    is_host = False
    """Whether its arrays are the host's in another library's type, of which `resident` takes a snapshot."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not in `__init__`, which a subclass need not call.
        space = super().__new__(cls)
        live_spaces[id(space)] = space
        return space

    @abstractmethod
    def holds(self, value: Any) -> bool:
        """Whether `value` is an array in this space. Those have `shape`, `dtype` and `nbytes`.

        False for an array that was once here means that the device has lost it.
        """

    @abstractmethod
    def upload(self, array: Array) -> Any:
        """Copy a NumPy array here, and return when that is done. A `MemoryError` is tried again with room."""

    @abstractmethod
    def download(self, value: Any) -> Array:
        """Copy one of this space's arrays to the host, and return when that is done."""

    def can_fetch(self, source: MemorySpace) -> bool:
        """Whether `fetch` can copy from `source` without going through the host."""
        return False

    def fetch(self, source: MemorySpace, value: Any) -> Any:
        """Copy one of `source`'s arrays here. If this raises, the array goes by way of the host."""
        return self.upload(source.download(value))

    def array_refusal(self, dtype: np.dtype[Any], nbytes: int) -> str | None:
        """Why such an array cannot be here, however empty the space is."""
        return None

    def wait_for(self, value: Any) -> None:  # noqa: B027
        """Wait until the device has finished writing an array that dselect is taking over."""

    def bind(self, value: Any, resource: Any) -> Any:
        """`value` as a task on `resource`, one of those that share this space, should get it."""
        return value

    def numpy_dtype(self, value: Any) -> np.dtype[Any]:
        """The dtype that `download` would give."""
        dtype: np.dtype[Any] = np.dtype(value.dtype)
        return dtype

    def make_room(self, nbytes: int) -> None:
        """For a task to call before it allocates: evict until that much is free, as far as can be done."""
        staging.make_room(self, nbytes)

    def evict_unused(self) -> bool:
        """For a back end to call when an allocation has failed. True if any resident left this space."""
        return staging.evict_unused(self)

    def schedule(self, run: Callable[[], None], nbytes: int) -> None:
        """Have `run`, which moves `nbytes`, called once, on another thread. A simulation overrides it."""
        threading.Thread(target=run, name="dselect-move", daemon=False).start()

    def read_clock(self) -> float:
        """The time in seconds, on the back end's clock."""
        return time.perf_counter()
