"""The record of one choice, kept so that `explain()` can put it into words later."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dselect.core.selection import Candidate


class Placement(NamedTuple):
    policy: str
    chosen: Candidate
    offered: Sequence[Candidate]
    awake: Sequence[Candidate]
    eligible: Sequence[Candidate]
    refusals: Mapping[Candidate, str]
    forced: bool
    explanation: Callable[[], str] | None
    variant: str | None

    def lines(self) -> list[str]:
        names = ", ".join(repr(candidate.name) for candidate in self.offered)
        if self.forced:
            lines = [f"{self.policy} refused, but this call cannot wait: {self.chosen.name!r} was least busy"]
        else:
            lines = [f"{self.policy} chose {self.chosen.name!r} from {names}"]
            lines += self.explanation().splitlines() if self.explanation is not None else []
        if self.variant is not None:
            lines.append(f"it ran as variant {self.variant!r}")
        left_out = {c: self._why_not_offered(c) for c in self.eligible if c not in self.offered}
        for candidate, reason in sorted(
            {**left_out, **self.refusals}.items(), key=lambda item: item[0].index
        ):
            lines.append(f"left out: {candidate.name!r} {reason}")
        return lines

    def _why_not_offered(self, candidate: Candidate) -> str:
        if candidate not in self.awake:
            return "is resting after device faults"
        return "was at capacity, or had failed this task"
