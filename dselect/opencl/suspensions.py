"""Which configurations of a kernel have failed on a device, and when each gets another try."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass

MOST_SUSPENSIONS = 1024  # Per device. The oldest is forgotten.
GROWTH = 4


@dataclass
class _Suspension:
    reason: str
    term: int  # In calls.
    served: int = 0


class Suspensions:
    """A failure may pass, as when memory or the disk was full for a moment, so none is final.

    A configuration sits out one call after its first failure, and four times as many after each further one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._suspended: dict[Hashable, _Suspension] = {}

    def sit_out(self, key: Hashable) -> str | None:
        """Why this call should pass `key` over, if it should. The call counts towards its term."""
        with self._lock:
            suspension = self._suspended.get(key)
            if suspension is None or suspension.served >= suspension.term:
                return None
            suspension.served += 1
            return suspension.reason

    def suspend(self, key: Hashable, reason: str) -> bool:
        """Note a failure. True if it is the first in a row."""
        with self._lock:
            last = self._suspended.pop(key, None)
            self._suspended[key] = _Suspension(reason, last.term * GROWTH if last else 1)
            if len(self._suspended) > MOST_SUSPENSIONS:
                del self._suspended[next(iter(self._suspended))]
        return last is None

    def lift(self, key: Hashable) -> None:
        with self._lock:
            self._suspended.pop(key, None)
