"""Lets NumPy run a kind of product for a while without asking the policy.

A large product leaves the caches cold, and asking then takes up to 0.3 ms. Nothing here is locked: threads
that race at worst ask early or late.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

# Long enough that asking costs nothing, and short enough for the policy to see that things have changed.
LEASE_SECONDS = 0.2
# The policy must choose NumPy this many times in a row, which gives it room to try the other devices.
CHOICES_BEFORE_LEASE = 4
MAX_LEASES = 4096


@dataclass(slots=True)
class Lease:
    """Its seconds are those that NumPy spends on the products, so pauses between them do not count."""

    left_seconds: float = 0.0
    used_seconds: float = 0.0
    numpy_choices: int = 0

    def renew(self) -> None:
        self.left_seconds = LEASE_SECONDS

    def count_choice(self, is_numpy: bool) -> None:
        self.numpy_choices = self.numpy_choices + 1 if is_numpy else 0
        if self.numpy_choices >= CHOICES_BEFORE_LEASE:
            self.renew()


class Leases(dict[Hashable, Lease]):
    """By kind of product. A new kind's lease has no time on it."""

    used_seconds = 0.0

    def __missing__(self, kind: Hashable) -> Lease:
        if len(self) >= MAX_LEASES:
            self.clear()
        return self.setdefault(kind, Lease())

    def run(self, lease: Lease, multiply: Callable[..., Any], *args: Any) -> Any:
        started = perf_counter()
        result = multiply(*args)
        seconds = perf_counter() - started
        lease.left_seconds -= seconds
        lease.used_seconds += seconds
        self.used_seconds += seconds
        return result
