"""Turning the arrays that a staged task returns into residents, where they lie."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dselect.data.adoption import space_holding
from dselect.data.host_arrays import aligned, is_masked, sealed, snapshot
from dselect.data.memory import Copies
from dselect.data.residents import Resident
from dselect.data.space import Array, MemorySpace


@dataclass(slots=True)
class Keeper:
    """Keeps one call's result."""

    space: MemorySpace | None
    origin: str
    lent: list[Array]
    """The caller's own arrays, which may change once the call has ended."""
    lent_ids: set[int]
    """Likewise its devices' arrays, as the task got them."""
    known: dict[int, Any]
    """By `id`, so that an argument that is handed back, or an array returned twice, takes its room once."""

    def keep(self, result: Any) -> Any:
        if not isinstance(result, tuple):
            return self._keep_once(result)
        items = [self._keep_once(item) for item in result]
        if all(new is old for new, old in zip(items, result, strict=True)):
            return result
        kind = type(result)  # Named tuples keep their names, those of C extensions such as PyTorch too.
        return getattr(kind, "_make", kind if hasattr(kind, "n_fields") else tuple)(items)

    def _keep_once(self, item: Any) -> Any:
        if id(item) not in self.known:
            is_array = hasattr(item, "shape") and not isinstance(item, Resident | np.generic)
            self.known[id(item)] = self._keep_array(item) if is_array and not is_masked(item) else item
        return self.known[id(item)]

    def _keep_array(self, item: Any) -> Any:
        if isinstance(item, np.ndarray) and self._is_lent(item):
            item = snapshot(item, item.dtype)
        space = self.space if self.space is not None and self.space.holds(item) else space_holding(item)
        if space is not None:
            space.wait_for(item)
            kept = Resident.adopt(space, item, self.origin)
            if id(item) not in self.lent_ids and (kept.host is None or not self._is_lent(kept.host)):
                return kept
            item = snapshot(kept.get(), kept.dtype)
        elif not isinstance(item, np.ndarray):
            return item
        return Resident(Copies(item.shape, item.dtype, sealed(aligned(item)), self.origin))

    def _is_lent(self, array: Array) -> bool:
        return any(np.may_share_memory(array, lent) for lent in self.lent)


def kept_bytes(result: Any) -> int:
    items = result if isinstance(result, tuple) else (result,)
    return sum(item.nbytes for item in items if isinstance(item, Resident))
