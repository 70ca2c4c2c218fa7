"""How large one task's recent calls have been."""

from collections import deque

# Enough calls to average out sizes that differ a thousandfold.
MEAN_CALLS = 200
_RECENT_CALLS = 16
# The largest size is half forgotten after some hundreds of calls.
_LARGEST_DECAY = 0.998
# Sizes are scattered if the largest is this many times the mean.
_SCATTER = 3.0


class Sizes:
    """In the units of `Case.size`. A size is None for a key without `work` that has not run yet."""

    def __init__(self) -> None:
        self.largest = 0.0  # Only followed for a task without `work`.
        self._mean = 0.0
        self._recent: deque[float] = deque(maxlen=_RECENT_CALLS)
        self._count = self._unknown_in_a_row = 0

    def count(self, size: float | None) -> None:
        if size is None:
            self._unknown_in_a_row += 1
            return
        self._unknown_in_a_row = 0
        self._recent.append(size)
        self._count = min(self._count + 1, MEAN_CALLS)
        self._mean += (size - self._mean) / self._count

    def count_learned(self, size: float) -> None:
        """Note a size that a timing has just revealed."""
        self.largest = max(size, self.largest * _LARGEST_DECAY)

    @property
    def usual(self) -> float | None:
        """None once keys stop repeating, since only repeats keep the devices' levels up to date."""
        return self._mean if self._count and self._unknown_in_a_row < _RECENT_CALLS else None

    @property
    def are_scattered(self) -> bool:
        return self.largest > _SCATTER * self._mean > 0

    def is_small(self, size: float | None) -> bool:
        """Whether it is near the least, or in the lower half of enough sizes to tell."""
        if size is None or size <= 2 * min(self._recent, default=size):
            return True
        return len(self._recent) >= 3 and size <= self._median()

    def is_ordinary(self, size: float | None) -> bool:
        """Whether it is at most twice the median."""
        return size is None or not self._recent or size <= 2 * self._median()

    def _median(self) -> float:
        return sorted(self._recent)[(len(self._recent) - 1) // 2]
