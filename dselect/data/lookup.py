"""Finding a resource's memory space, outside the policy that knows it."""

from __future__ import annotations

import weakref
from typing import Any

from dselect.core.backend import backend_for
from dselect.core.context import local
from dselect.data.space import MemorySpace

_seen: dict[int, tuple[weakref.ref[Any], weakref.ref[MemorySpace]]] = {}
"""By the resource's `id`. A resident outlives its policy, and with that the adapter and the back end."""


class _AnyKind:
    def __contains__(self, kind: object) -> bool:
        return True


def remember(resource: Any, space: MemorySpace) -> None:
    key, forget = id(resource), _seen.pop
    try:
        lifetime = weakref.ref(resource, lambda _: forget(key, None))
    except TypeError:  # Such as a named tuple. The space keeps it alive, so that its `id` is not reused.
        vars(space).setdefault("_dselect_resources", {})[key] = resource
        lifetime = weakref.ref(space, lambda _: forget(key, None))
    _seen[key] = lifetime, weakref.ref(space)


def space_and_target(resource: Any) -> tuple[MemorySpace | None, Any]:
    """The resource's memory space, and the resource as its back end knows it, if that can still be told."""
    if isinstance(resource, MemorySpace):
        return resource, None
    scope = local.scope
    if scope is not None and scope.backend and (resource is scope.resource or resource is scope.target):
        return scope.backend.memory_space(scope.target), scope.target
    if (space := backend_for(resource, _AnyKind()).memory_space(resource)) is not None:
        return space, resource
    if seen := _seen.get(id(resource)):
        return seen[1](), None
    if isinstance(resource, str):
        raise TypeError(f"on() was given the name {resource!r}: pass the resource itself, or call get()")
    return None, None
