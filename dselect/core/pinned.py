"""Arguments that stay on a device once they have been sent there."""

from collections.abc import Mapping
from typing import Any


class Pinned:
    """An immutable argument that is moved to each resource once, however many tasks use it."""

    token: str
    """Names the value, uniquely across processes."""
    nbytes: int

    def missing_bytes(self, resource: Any) -> int:
        """How much must still be uploaded before `resource` can use the value."""
        raise NotImplementedError


def pinned_arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Pinned]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Pinned)]
