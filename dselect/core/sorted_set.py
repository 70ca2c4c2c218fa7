"""A sorted set that may change while it is being read."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, Generic, TypeVar

T = TypeVar("T")

Entry = tuple[tuple[Any, ...], T]
"""A sort key that no other entry has, and the item."""

# Entries are kept in blocks of at most this many, so that an insertion moves little however many there are.
BLOCK_ENTRIES = 512

_last = itemgetter(-1)


class SortedSet(Generic[T]):
    __slots__ = ("_blocks",)

    def __init__(self) -> None:
        self._blocks: list[list[Entry[T]]] = []

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def __len__(self) -> int:
        return sum(map(len, self._blocks))

    def add(self, entry: Entry[T]) -> None:
        blocks = self._blocks
        if not blocks:
            blocks.append([entry])
            return
        index = bisect_left(blocks, entry, hi=len(blocks) - 1, key=_last)
        insort(block := blocks[index], entry)
        if len(block) > BLOCK_ENTRIES:
            blocks[index : index + 1] = block[: BLOCK_ENTRIES // 2], block[BLOCK_ENTRIES // 2 :]

    def remove(self, entry: Entry[T]) -> None:
        blocks = self._blocks
        if blocks[0][0] is entry:
            index = position = 0
        else:
            index = bisect_left(blocks, entry, key=_last)
            position = bisect_left(blocks[index], entry)
        del blocks[index][position]
        if not blocks[index]:
            del blocks[index]

    def first(self) -> Entry[T]:
        return self._blocks[0][0]

    def after(self, entry: Entry[T]) -> Entry[T] | None:
        """The next greater one. `entry` itself need not be here any more."""
        blocks = self._blocks
        if not blocks or blocks[-1][-1] <= entry:
            return None
        block = blocks[bisect_right(blocks, entry, key=_last)]
        return block[bisect_right(block, entry)]

    def before(self, entry: Entry[T]) -> Entry[T] | None:
        blocks = self._blocks
        index = bisect_left(blocks, entry, key=_last)
        if index < len(blocks) and (position := bisect_left(blocks[index], entry)):
            return blocks[index][position - 1]
        return blocks[index - 1][-1] if index else None

    def __iter__(self) -> Iterator[T]:
        entry = self.first() if self._blocks else None
        while entry is not None:
            yield entry[1]
            entry = self.after(entry)

    def __reversed__(self) -> Iterator[T]:
        entry = self._blocks[-1][-1] if self._blocks else None
        while entry is not None:
            yield entry[1]
            entry = self.before(entry)
