"""The order in which one memory's copies are evicted, without sorting them all each time."""

from __future__ import annotations

import heapq
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Generic, Protocol, TypeVar

Rank = tuple[bool, bool, int]


class Evictable(Protocol):
    nbytes: int

    def rank(self) -> Rank | None:
        """The lowest goes first. `None` once it has gone."""


C = TypeVar("C", bound=Evictable)


class EvictionOrder(Generic[C]):
    """A heap that notices a higher rank when it gets to it, so that using a copy costs nothing here."""

    def __init__(self) -> None:
        self._heap: list[tuple[Rank, int, weakref.ref[C]]] = []
        self._serial = itertools.count()

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, copy: C) -> None:
        """List a new copy, or one whose rank has fallen."""
        if (rank := copy.rank()) is not None:
            heapq.heappush(self._heap, (rank, next(self._serial), weakref.ref(copy)))

    def restart(self, copies: Iterable[C]) -> None:
        self._heap.clear()
        for copy in copies:
            self.add(copy)

    def first(self, nbytes: float, is_idle: Callable[[C], bool]) -> list[C]:
        """The first idle copies, enough to make up `nbytes` if there are so many. They stay listed."""
        seen: dict[C, None] = {}
        chosen = []
        while nbytes > 0 and self._heap:
            rank, _, reference = heapq.heappop(self._heap)
            if (copy := reference()) is None or copy in seen:
                continue
            if copy.rank() != rank:
                self.add(copy)
                continue
            seen[copy] = None
            if is_idle(copy):
                chosen.append(copy)
                nbytes -= copy.nbytes
        for copy in seen:
            self.add(copy)
        return chosen
