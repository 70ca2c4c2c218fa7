"""Rests a resource that keeps failing, and probes it later."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from dselect.core.selection import Candidate

log = logging.getLogger("dselect")

# Envoy's outlier ejection has this shape, at a network's pace: 5 errors, then 30 s growing to 300 s.
FAULTS_BEFORE_REST = 3
FIRST_REST_SECONDS = 1.0
LONGEST_REST_SECONDS = 60.0


@dataclass(slots=True)
class _Record:
    faults: int = 0
    rest_seconds: float = 0.0
    resting_until: float = float("-inf")


class Health:
    """One policy's view of its resources' faults. The caller holds the policy's lock."""

    def __init__(self) -> None:
        self.suspects: dict[Candidate, _Record] = {}

    def record_fault(self, candidate: Candidate, now: float) -> None:
        record = self.suspects.setdefault(candidate, _Record())
        record.faults += 1
        # Tasks that were already queued when a rest began say nothing new.
        if record.faults >= FAULTS_BEFORE_REST and now >= record.resting_until:
            record.rest_seconds = min(2 * record.rest_seconds or FIRST_REST_SECONDS, LONGEST_REST_SECONDS)
            record.resting_until = now + record.rest_seconds
            log.warning(
                "%r had %d device faults in a row: for %g s it gets only what no other resource can run",
                candidate.name, record.faults, record.rest_seconds,
            )  # fmt: skip

    def record_success(self, candidate: Candidate) -> None:
        record = self.suspects.pop(candidate, None)
        if record is not None and record.rest_seconds:
            log.info("%r works again", candidate.name)

    def awake(self, eligible: Sequence[Candidate], now: float) -> Sequence[Candidate]:
        return [candidate for candidate in eligible if self._is_awake(candidate, now)] or eligible

    def _is_awake(self, candidate: Candidate, now: float) -> bool:
        record = self.suspects.get(candidate)
        if record is None or not record.rest_seconds:
            return True
        return now >= record.resting_until and candidate.in_flight == 0  # One probe at a time.
