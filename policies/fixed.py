"""Always the same resource."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from dselect.core.backend import BackendBase
from dselect.core.policy import Deferred, PolicyBase
from dselect.core.resources import Capacity, Resources
from dselect.core.selection import Candidate, Request


class FixedResourcePolicy(PolicyBase):
    """Chooses the resource at `index`."""

    def __init__(
        self,
        resources: Resources | Deferred | None = None,
        *,
        index: int = 0,
        adapter: Callable[[Any], Any] | None = None,
        backend: BackendBase | Sequence[BackendBase] | None = None,
        capacity: Capacity = None,
        submit_timeout: float | None = None,
    ) -> None:
        if isinstance(index, bool) or not isinstance(index, int | Integral) or index < 0:
            raise ValueError(f"index must be a whole number from 0, not {index!r}")
        self._index = index
        super().__init__(
            resources, adapter=adapter, backend=backend, capacity=capacity, submit_timeout=submit_timeout
        )

    def initialize_impl(self) -> None:
        if self._index >= len(self.candidates):
            raise ValueError(f"index {self._index} is out of range: use 0 to {len(self.candidates) - 1}")

    def exclude_impl(self, candidate: Candidate) -> str | None:
        return None if candidate.index == self._index else f"is not at the fixed index {self._index}"

    def try_select_impl(self, request: Request) -> Candidate:
        return request.candidates[0]
