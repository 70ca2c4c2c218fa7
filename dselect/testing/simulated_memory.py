"""A simulated device's own memory, behind a link whose moves take virtual time."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Protocol

import numpy as np

from dselect.data.space import Array, MemorySpace


class Clock(Protocol):
    def now(self) -> float: ...

    def call_after(self, seconds: float, action: Callable[[], None]) -> None: ...


class SimulatedMemory(MemorySpace):
    """Memory for one or several `SimulatedDevice`s. Its arrays are NumPy's, and nothing is really copied.

    Args:
        bytes_per_second: The speed of each direction of its link to the host.
        latency_seconds: What each move takes besides.
        capacity_bytes: How much it holds. `None` is no limit.
    """

    def __init__(
        self, bytes_per_second: float, latency_seconds: float = 0, capacity_bytes: int | None = None
    ) -> None:
        if not (_is_number(bytes_per_second) and bytes_per_second > 0):
            raise ValueError(f"bytes_per_second must be a number above 0, not {bytes_per_second!r}")
        if not (_is_number(latency_seconds) and 0 <= latency_seconds < math.inf):
            raise ValueError(f"latency_seconds must be a finite number from 0, not {latency_seconds!r}")
        if capacity_bytes is not None and not (_is_number(capacity_bytes) and capacity_bytes >= 0):
            raise ValueError(f"capacity_bytes must be a number from 0, or None, not {capacity_bytes!r}")
        self.bytes_per_second = bytes_per_second
        self.latency_seconds = latency_seconds
        self.capacity_bytes = capacity_bytes
        self.moved_bytes = 0
        """In both directions, and for `Resident.get`, which takes no virtual time."""
        self.clock: Clock | None = None
        """The simulator that it was last given to."""

    def holds(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def upload(self, array: Array) -> Array:
        self.moved_bytes += array.nbytes
        return array

    def download(self, value: Array) -> Array:
        self.moved_bytes += value.nbytes
        return value

    def schedule(self, run: Callable[[], None], nbytes: int) -> None:
        assert self.clock is not None
        self.clock.call_after(self.latency_seconds + nbytes / self.bytes_per_second if nbytes else 0.0, run)

    def read_clock(self) -> float:
        return 0.0 if self.clock is None else self.clock.now()


def _is_number(value: object) -> bool:
    return isinstance(value, Real)
