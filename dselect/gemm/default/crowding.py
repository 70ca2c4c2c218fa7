"""Fair timings for NumPy and an OpenCL kernel that take turns on the same cores.

OpenBLAS's threads spin after a call, which slows a kernel, and are slow to spread out again once they have
slept. So a run that follows its rival's looks worse than it is, and a single trial could unseat the faster
of the two for good. Only the favourite gets the benefit of the doubt, and only until its true times are in.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

SETTLING_SECONDS = 0.12  # how long OpenBLAS spins
LOSS = 0.45  # of a run's time meanwhile: a third with three busy threads on two cores, and a margin


class Crowding:
    def __init__(self) -> None:
        self._settled_at: dict[Hashable, float] = {}  # by key

    def note_rival(self, key: Hashable, ended_at: float) -> None:
        self._settled_at = {each: at for each, at in self._settled_at.items() if at > ended_at}
        self._settled_at[key] = ended_at + SETTLING_SECONDS

    def lost_seconds(self, key: Hashable, seconds: float, ended_at: float) -> float:
        """How much of a run by the favourite is due to its rival's last one."""
        crowded_seconds = self._settled_at.get(key, -math.inf) - (ended_at - seconds)
        return LOSS * min(seconds, max(crowded_seconds, 0.0))
