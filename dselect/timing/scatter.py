"""How far one task's timings fall from their predictions."""

import math

_RECENT_TIMINGS = 32
# A miss by more than this factor counts as this factor, so that one build does not make a task erratic.
_WORST_MISS = math.log(8.0)


class Scatter:
    """Mean squares of the logarithm of timing over prediction. Each starts as if from one timing."""

    def __init__(self) -> None:
        self.of_repeats = 0.1**2
        self.of_new_keys = 0.3**2
        self._repeats = self._new_keys = 1

    def count(self, predicted_seconds: float, seconds: float, *, is_repeat: bool) -> None:
        square = min(abs(math.log(seconds / predicted_seconds)), _WORST_MISS) ** 2
        if is_repeat:
            self._repeats = min(self._repeats + 1, _RECENT_TIMINGS)
            self.of_repeats += (square - self.of_repeats) / self._repeats
        else:
            self._new_keys = min(self._new_keys + 1, _RECENT_TIMINGS)
            self.of_new_keys += (square - self.of_new_keys) / self._new_keys
