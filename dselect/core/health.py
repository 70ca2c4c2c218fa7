"""Rests a resource that keeps failing, and probes it later."""

from collections.abc import Sequence
from dataclasses import dataclass

from dselect.core.failures import log
from dselect.core.selection import Candidate

# Envoy's outlier ejection has this shape, at a network's pace: 5 errors, then 30 s growing to 300 s.
FAULTS_BEFORE_REST = 3
FIRST_REST_SECONDS = 1.0
LONGEST_REST_SECONDS = 60.0


@dataclass(slots=True)
class _Faults:
    in_a_row: int = 0
    rest_seconds: float = 0.0
    resting_until: float = float("-inf")


class Health:
    """One policy's view of its resources' faults. The caller holds the policy's lock."""

    def __init__(self) -> None:
        self.suspects: dict[Candidate, _Faults] = {}

    def record_fault(self, candidate: Candidate, now: float) -> None:
        faults = self.suspects.setdefault(candidate, _Faults())
        faults.in_a_row += 1
        # Tasks that were already queued when a rest began say nothing new.
        if faults.in_a_row >= FAULTS_BEFORE_REST and now >= faults.resting_until:
            faults.rest_seconds = min(2 * faults.rest_seconds or FIRST_REST_SECONDS, LONGEST_REST_SECONDS)
            faults.resting_until = now + faults.rest_seconds
            log.warning(
                "%r had %d device faults in a row: for %g s it gets only what no other resource can run",
                candidate.name, faults.in_a_row, faults.rest_seconds,
            )  # fmt: skip

    def record_success(self, candidate: Candidate) -> None:
        faults = self.suspects.pop(candidate, None)
        if faults is not None and faults.rest_seconds:
            log.info("%r works again", candidate.name)

    def awake(self, eligible: Sequence[Candidate], now: float) -> Sequence[Candidate]:
        return [candidate for candidate in eligible if self._is_awake(candidate, now)] or eligible

    def _is_awake(self, candidate: Candidate, now: float) -> bool:
        faults = self.suspects.get(candidate)
        if faults is None or not faults.rest_seconds:
            return True
        return now >= faults.resting_until and candidate.in_flight == 0  # One probe at a time.
