"""What `Task.options` sets, checked."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from itertools import repeat
from numbers import Real
from typing import Any, NamedTuple

from dselect.core.submission import Submission

Work = float | tuple[float, ...]
_NUMBER = int | float | Real  # The first two spare most calls the slow check of the third.


class _Unchanged:
    def __repr__(self) -> str:
        return "unchanged"


UNCHANGED: Any = _Unchanged()


class CallOptions(NamedTuple):
    priority: float = 0
    after: tuple[Submission[Any], ...] = ()
    on: tuple[Hashable, ...] | None = None
    work: Work | None = None

    def changed(self, priority: Any, after: Any, on: Any, work: Any) -> CallOptions:
        return CallOptions(
            self.priority if priority is UNCHANGED else _checked_priority(priority),
            self.after if after is UNCHANGED else _checked_after(after),
            self.on if on is UNCHANGED else _checked_names(on),
            self.work if work is UNCHANGED else _checked_estimate(work),
        )


def as_work(value: Any) -> Work | None:
    """`None` unless it is a number, or a tuple or list of them."""
    if isinstance(value, _NUMBER):
        return value  # type: ignore[return-value]
    if isinstance(value, tuple | list) and value and all(map(isinstance, value, repeat(_NUMBER))):
        return tuple(value)
    return None


def _checked_priority(priority: Any) -> float:
    if not isinstance(priority, _NUMBER):
        raise TypeError(f"priority must be a number, not {priority!r}: a higher one goes first")
    if isinstance(priority, int):
        return priority
    if math.isnan(priority):
        raise ValueError("priority must not be NaN, which has no place in an order")
    return float(priority)


def _checked_after(after: Any) -> tuple[Submission[Any], ...]:
    submissions = tuple(after) if isinstance(after, Iterable) and not isinstance(after, str) else (after,)
    for each in submissions:
        if not isinstance(each, Submission):
            raise TypeError(f"after= takes submissions, not {each!r}: pass what enqueue or submit returned")
    return submissions


def _checked_names(on: Any) -> tuple[Hashable, ...] | None:
    if on is None:
        return None
    names = tuple(on) if isinstance(on, Iterable) and not isinstance(on, str | bytes) else (on,)
    if not names:
        raise ValueError("on= names no resource: give a name, several, or None for any")
    for name in names:
        if not isinstance(name, Hashable):
            raise TypeError(
                f"on= takes names of resources, not {name!r}: they are the keys of policy.stats()"
            )
    return names


def _checked_estimate(work: Any) -> Work | None:
    if (estimate := as_work(work)) is None and work is not None:
        raise TypeError(f"work= in options is this call's estimate, not {work!r}: give a number or a tuple")
    return estimate
