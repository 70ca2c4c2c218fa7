"""Where the built-in back ends and discovery announce themselves, since the core imports neither."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class BuiltIns(NamedTuple):
    backends: Callable[[], list[Any]]
    """Makes a fresh set of back ends for one policy. The last accepts anything."""
    shared_backends: Callable[[], list[Any]]
    """The same, made once, for calls outside any policy."""
    discover: Callable[[], Mapping[str, Any]]


built_ins: BuiltIns
