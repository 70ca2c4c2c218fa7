"""The built-in parts that the core uses but may not import. `dselect/__init__.py` supplies them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from dselect.backend import BackendBase
    from dselect.selection import Candidate


class Health(Protocol):
    """Decides which resources rest after device faults."""

    @property
    def suspects(self) -> Mapping[Candidate, object]:
        """The resources whose latest task was a fault. While there are none, nothing else is asked."""

    def record_fault(self, candidate: Candidate, now: float) -> None: ...

    def record_success(self, candidate: Candidate) -> None: ...

    def awake(self, eligible: Sequence[Candidate], now: float) -> Sequence[Candidate]:
        """Those that may be given work: never none."""


backends: Callable[[], list[BackendBase]]
"""Makes the built-in back ends. The last accepts anything."""
shared_backends: Callable[[], list[BackendBase]]
"""The same, made once, for calls outside any policy."""
discover: Callable[[], Mapping[str, Any]]
health: Callable[[], Health]
