"""A policy's resources: named, adapted, matched with back ends and filtered."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from dselect.core import registry, staging
from dselect.core.backend import HOST_PROCESSOR, BackendBase, custom_backends, overrides
from dselect.core.errors import NoResourceError, warn
from dselect.core.selection import Candidate, Report

Resources = Iterable[Any] | Mapping[str, Any]
Capacity = int | Mapping[str, int] | None

# A decision is linear in the number of resources, and made under the policy's lock.
MAX_RESOURCES = 4096


@dataclass(frozen=True, slots=True)
class ResourceStats:
    """`submitted` is the sum of the next four. Each retry counts as a submission where it runs."""

    submitted: int
    completed: int
    failed: int
    cancelled: int
    in_flight: int
    busy_seconds: float


@dataclass(frozen=True, slots=True)
class ResourceOptions:
    adapter: Callable[[Any], Any] | None
    backends: tuple[BackendBase, ...]
    capacity: Capacity

    def __post_init__(self) -> None:
        if self.adapter is not None and not callable(self.adapter):
            raise TypeError(f"adapter must be a function of one resource, not {self.adapter!r}")
        for backend in self.backends:
            if not isinstance(backend, BackendBase):
                raise TypeError(f"backend must be an instance of a BackendBase subclass, not {backend!r}")
        for limit in self.capacity.values() if isinstance(self.capacity, Mapping) else [self.capacity]:
            if limit is not None and (
                isinstance(limit, bool) or not isinstance(limit, Integral) or limit < 1
            ):
                raise ValueError(
                    f"capacity must be a whole number from 1, or None for no limit, not {limit!r}"
                )

    def capacity_of(self, name: str) -> float:
        limit = self.capacity.get(name) if isinstance(self.capacity, Mapping) else self.capacity
        return math.inf if limit is None else limit


class ResourceSet:
    """The candidates of one policy, and what was created to serve them."""

    def __init__(
        self, resources: Resources | None, options: ResourceOptions, needs: Report, policy: str
    ) -> None:
        discovered = resources is None
        named = _named(registry.built_ins.discover() if resources is None else resources)
        self._own_executors = [r for _, r in named if discovered and isinstance(r, Executor)]
        self._own_backends = registry.built_ins.backends()
        custom_backends.update({id(backend): backend for backend in options.backends})

        everyone = [self._candidate(name, r, index, options) for index, (name, r) in enumerate(named)]
        _check_capacity_names(options.capacity, [candidate.name for candidate in everyone])
        self.candidates = _able_to_report(everyone, needs, policy)
        for index, candidate in enumerate(self.candidates):
            candidate.index = index
        _number_silicon(self.candidates)
        backends = {id(c.backend): c.backend for c in self.candidates}.values()
        self.backends_with_caller_state = [each for each in backends if overrides(each, "caller_state")]

    def caller_states(self) -> Mapping[int, Any]:
        """By the `id` of each back end that has one."""
        return {id(backend): backend.caller_state() for backend in self.backends_with_caller_state}

    def stats(self) -> dict[str, ResourceStats]:
        counts = [(c, (c.completed, c.failed, c.cancelled, c.in_flight)) for c in self.candidates]
        return {c.name: ResourceStats(sum(parts), *parts, c.busy_seconds) for c, parts in counts}

    def release(self) -> None:
        for backend in self._own_backends:
            backend.close()
        for executor in self._own_executors:
            executor.shutdown()

    def _candidate(self, name: str | None, resource: Any, index: int, options: ResourceOptions) -> Candidate:
        is_bare = any(b.accepts(resource) for b in self._own_backends[:-1] if not b.is_last_resort)
        target = resource if is_bare or options.adapter is None else options.adapter(resource)
        backend = next(b for b in (*options.backends, *self._own_backends) if b.accepts(target))
        kind = backend.resource_kind(target)
        if name is None:
            name = f"{kind if kind and not backend.is_last_resort else 'resource'}{index}"
        concurrency, limit = backend.concurrency(target), backend.handover_limit(target)
        for hook, count in (("concurrency", concurrency), ("handover_limit", 1 if limit is None else limit)):
            if not isinstance(count, Integral) or count < 1:
                raise ValueError(
                    f"{type(backend).__name__}.{hook} gave {count!r} for {name!r}: give 1 or more"
                )
        identity = str(backend.identity(target) or f"{type(target).__qualname__} {name}")
        return Candidate(
            resource, name, index, concurrency, identity, index,
            target=target, backend=backend, kind=kind, capacity=options.capacity_of(name),
            memory=staging.memory_of(backend.memory_space(target), resource, name),
            read_clock=backend.read_clock if overrides(backend, "read_clock") else time.perf_counter,
            handover_limit=limit, can_take_back=backend.claims_jobs or limit is not None,
        )  # fmt: skip


def _named(resources: Resources) -> list[tuple[str | None, Any]]:
    named: list[tuple[str | None, Any]]
    if isinstance(resources, Mapping):
        named = list(resources.items())
    elif isinstance(resources, Iterable) and not isinstance(resources, str | bytes):
        named = [(None, resource) for resource in resources]
    else:
        raise TypeError(f"resources must be a list or a mapping by name, not {resources!r}: put it in a list")
    if not named:
        raise ValueError("a policy needs at least one resource: pass some, or None to discover them")
    if len(named) > MAX_RESOURCES:
        raise ValueError(f"{len(named)} resources is over the limit of {MAX_RESOURCES}: use several policies")
    return named


def _check_capacity_names(capacity: Capacity, names: list[str]) -> None:
    if isinstance(capacity, Mapping) and (unknown := [name for name in capacity if name not in names]):
        raise ValueError(f"capacity names unknown resources {unknown}: the resources are {names}")


def _able_to_report(candidates: list[Candidate], needs: Report, policy: str) -> tuple[Candidate, ...]:
    reasons = {}
    for c in candidates:
        if missing := needs & ~c.backend.reports(c.target):
            reasons[c] = f"{c.name!r} gives no {missing.name} report ({c.backend.missing_report_remedy})"
    if len(reasons) == len(candidates):
        raise NoResourceError(f"no resource can serve {policy}: {'; '.join(reasons.values())}")
    for reason in reasons.values():
        warn(f"{policy} leaves out a resource: {reason}")
    return tuple(c for c in candidates if c not in reasons)


def _number_silicon(candidates: tuple[Candidate, ...]) -> None:
    tokens = {c: c.backend.silicon(c.target) for c in candidates}
    # Executors alone may well wait on unrelated things; a CPU OpenCL device takes every core from them.
    host_is_shared = any(token == HOST_PROCESSOR and c.kind != "cpu" for c, token in tokens.items())
    first: dict[Hashable, int] = {}
    for c, token in tokens.items():
        alone = token is None or (token == HOST_PROCESSOR and not host_is_shared)
        c.silicon = c.index if alone else first.setdefault(token, c.index)
