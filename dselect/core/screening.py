"""Which of a policy's resources can run a call, and why the others cannot."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from dselect.core.backend import overrides
from dselect.core.errors import NoResourceError
from dselect.core.selection import Candidate, Request
from dselect.core.task import missing_implementation


class Screen:
    """It narrows a request's `eligible`, and raises `NoResourceError` rather than leave that empty."""

    def __init__(
        self, candidates: Sequence[Candidate], reason_to_exclude: Callable[[Candidate], str | None]
    ) -> None:
        self._by_name: dict[Hashable, Candidate] = {c.name: c for c in candidates}
        self._candidates = candidates
        self._excluded = {c: reason for c in candidates if (reason := reason_to_exclude(c)) is not None}
        self._usable = tuple(c for c in candidates if c not in self._excluded)
        self._kinds = {candidate.kind for candidate in self._usable}
        self._backends_refuse = any(overrides(c.backend, "call_refusal") for c in self._usable)

    def by_task(self, request: Request) -> None:
        """What can be said before the call's inputs exist."""
        request.eligible, request.refusals = self._usable, self._excluded
        if not self._usable:
            self.rule_out(request, {})
        if request.is_launcher:
            return
        if (on := request.task.call_options.on) is not None:
            named = self._named_by(on, request)
            self.rule_out(request, {c: "is not named in on=" for c in self._usable if c not in named})
        if lacking := self._kinds.difference(request.task.implementations):
            self.rule_out(
                request, {c: missing_implementation(c.kind) for c in request.eligible if c.kind in lacking}
            )

    def by_arguments(self, request: Request) -> None:
        if request.task.accepts is None and request.arrays is None and not self._backends_refuse:
            return
        if reasons := {c: reason for c in request.eligible if (reason := _refusal(request, c))}:
            self.rule_out(request, reasons)

    def rule_out(self, request: Request, reasons: Mapping[Candidate, str]) -> None:
        refusals = {**request.refusals, **reasons}
        if not (eligible := tuple([c for c in request.eligible if c not in reasons])):
            each = "; ".join(f"{c.name!r} {refusals[c]}" for c in self._candidates)
            raise NoResourceError(f"no resource can run task {request.name!r}: {each}")
        request.eligible, request.refusals = eligible, refusals

    def _named_by(self, on: tuple[Any, ...], request: Request) -> set[Candidate]:
        names = (on,) if on in self._by_name else on  # A name may itself be a tuple.
        if unknown := [name for name in names if name not in self._by_name]:
            raise ValueError(
                f"on= of task {request.name!r} names unknown resources {unknown}: "
                f"choose from {list(self._by_name)}"
            )
        return {self._by_name[name] for name in names}


def _refusal(request: Request, candidate: Candidate) -> str | None:
    task, target, args, kwargs = request.task, candidate.target, request.args, request.kwargs
    reason: str | None = (
        task.refusal(candidate.kind, target, args, kwargs)
        or candidate.backend.call_refusal(target, task, args, kwargs)
        or (None if request.arrays is None else request.arrays.refusal(candidate.memory))
    )
    return reason
