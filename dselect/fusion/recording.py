"""What the stand-ins of one trace share: the values that it captures, and why it cannot be fused."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from dselect.fusion import graph
from dselect.fusion.graph import Node, NotFusable
from dselect.fusion.views import Array

# A function may reuse a scratch array after it has been captured. Up to this size a copy guards against
# that. Beyond it, the copy would be the full-size intermediate that fusion is there to avoid, so some of
# the elements are watched for a change.
SNAPSHOT_BYTES = 1 << 18
WATCHED_ELEMENTS = 61  # a prime, so that they fall in different columns

_PLAIN_TYPES = (np.ndarray, np.memmap, list, tuple, bool)  # other subclasses may redefine arithmetic


class Recording:
    __slots__ = ("__weakref__", "captured", "has_columns", "refusal", "watched")

    def __init__(self, has_columns: bool) -> None:
        self.has_columns = has_columns  # not if the last axis is the rows of a product with a vector
        self.captured: list[Any] = []
        self.watched: list[tuple[Array, bytes]] = []
        self.refusal: str | None = None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise NotFusable(reason)

    def capture(self, value: Any) -> Node:
        """The node for a value from outside the function."""
        slot = len(self.captured)
        kind: type = type(value)
        if kind is float or kind is int:
            self.captured.append(value)
            return graph.captured_number(slot, kind)
        self.captured.append(array := self.snapshot(value))
        return graph.captured_array(slot, array.shape, array.dtype)

    def snapshot(self, value: Any) -> Array:
        """The value as an array that keeps what it holds now, or else that `check_watched` looks at."""
        kind: type = type(value)
        if kind not in _PLAIN_TYPES and not _only_converts(kind):
            self.refuse(f"it captures a {kind.__name__}, not a NumPy array or a number")
        array = np.asarray(value)
        if array.nbytes <= SNAPSHOT_BYTES:
            return array.copy()
        self.watched.append((array, _some_elements(array)))
        return array

    def check_watched(self) -> None:
        for array, elements in self.watched:
            if _some_elements(array) != elements:
                self.refuse("it changes a large array after using it")


@graph.memoised
def _only_converts(kind: type) -> bool:
    """Whether NumPy just takes an array from such an object, as it does from a scalar or a Resident."""
    overrides = ("__array_ufunc__", "__array_function__", "__array_priority__", "__array_wrap__")
    has_no_say = hasattr(kind, "__array__") and not any(hasattr(kind, name) for name in overrides)
    return has_no_say or issubclass(kind, np.generic)


def _some_elements(array: Array) -> bytes:
    return array.flat[:: array.size // WATCHED_ELEMENTS + 1].tobytes()
