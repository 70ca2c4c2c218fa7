"""What the model expects of one call on one resource."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from dselect.core.selection import Candidate
from dselect.timing.profile import Basis, Profile

_UNTIMED = Basis.FAILURES, Basis.NOTHING, Basis.FIRST_RUN


@dataclass(slots=True, eq=False)
class Forecast:
    """Not frozen, because one is made per resource and decision, and frozen classes are slow to make."""

    candidate: Candidate
    profile: Profile
    basis: Basis
    seconds: float  # Transfer and run time; infinite if nothing is known, or the call fails there.
    least_seconds: float  # What a trial might reveal, at best.
    transfer_seconds: float = 0.0
    wait_seconds: float = 0.0

    @property
    def is_timed(self) -> bool:
        return self.basis not in _UNTIMED

    @property
    def keeps_failing(self) -> bool:
        return self.basis is Basis.FAILURES

    @property
    def is_guess(self) -> bool:
        return self.basis is not Basis.SAME_CALLS and self.basis is not Basis.SIMILAR_CALLS

    @property
    def name(self) -> str:
        variant = self.profile.variant
        return repr(self.candidate.name) + ("" if variant is None else f" with {variant!r}")

    @property
    def run_seconds(self) -> float:
        return self.seconds - self.transfer_seconds

    @property
    def finish_seconds(self) -> float:
        return self.wait_seconds + self.seconds


@runtime_checkable
class Forecasting(Protocol):
    """A policy that can say what a call would take. `matmul` splits large products by that."""

    def forecast(self, task: Any, /, *args: Any, **kwargs: Any) -> list[Forecast]: ...


def describe(forecasts: Sequence[Forecast], chosen: Forecast, reason: str) -> str:
    """The text of `explain()`: why the winner won, then one line per forecast."""
    lines = [f"{chosen.name} was chosen because {reason}."]
    for each in forecasts:
        run = each.basis.value
        if math.isfinite(each.seconds):
            run = f"predicted {duration(each.run_seconds)} ({run})"
        transfer = f", transfer {duration(each.transfer_seconds)}" if each.transfer_seconds else ""
        lines.append(f"  {each.name}: {run}{transfer}, backlog {duration(each.wait_seconds)}")
    return "\n".join(lines)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 1e-3 or not seconds:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} us"
