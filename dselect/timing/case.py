"""All the calls of a task that cost the same."""

import math
from collections.abc import Hashable

from dselect.timing.curve import cell_of
from dselect.timing.fit import Amounts
from dselect.timing.rechecks import Rechecks
from dselect.timing.series import Series

_DEEPEST_KEY = 4


class Case:
    __slots__ = ("barren_trials", "cell", "key", "rechecks", "series", "size", "sized_by", "switches", "work")

    def __init__(self, key: Hashable, work: Amounts | None) -> None:
        self.key = key
        self.work = work
        self.cell = cell_of(work) if work else ()
        self.switches = _switches(key) if work else ()
        self.series: dict[Hashable, Series] = {}  # By profile.
        self.rechecks = Rechecks()
        self.barren_trials = 0  # Trials that brought no timing.
        # Orders the cases of one task. Without `work`, it is learned from the latest timing.
        self.size = None if work is None else math.prod([amount ** (1 / len(work)) for amount in work])
        self.sized_by: Hashable = None  # The profile of that timing.


def _switches(key: Hashable, depth: int = 0) -> tuple[Hashable, ...]:
    """The parts of a key that are not sizes: dtypes, layouts and flags, which tend to select other code."""
    if isinstance(key, tuple) and depth < _DEEPEST_KEY:
        return tuple([switch for part in key for switch in _switches(part, depth + 1)])
    is_size = key is None or (isinstance(key, (int, float)) and key not in (0, 1))
    return () if is_size else (key,)
