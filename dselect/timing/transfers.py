"""How long it takes to get a call's data to a resource."""

import copy
from collections import Counter
from collections.abc import Sequence

from dselect.core.selection import Candidate
from dselect.core.staging import Memory, MoveReport
from dselect.timing.curve import Anchor, Curve, cell_of
from dselect.timing.fit import Amounts
from dselect.timing.series import Series, is_plausible

HOST = "the host"

# A move that takes under this share of the usual time is more than noise, even if it is half the size.
_RECOVERY = 0.125

# A source and a target, each by the identity of a resource that has that memory.
Route = tuple[str, str]


class TransferCurve:
    """Latency plus bytes over bandwidth, learned as a curve over the bytes."""

    __slots__ = ("_curve", "_has_latency", "_is_provisional")

    def __init__(self) -> None:
        self._curve = Curve()
        self._is_provisional = False
        self._has_latency = False  # Whether moving no bytes takes time too.

    def predict(self, nbytes: int) -> float:
        if not nbytes and not self._has_latency:
            return 0.0
        work = _as_work(nbytes)
        seconds, least, is_near = self._curve.predict(work, cell_of(work))
        # Optimism lets one transfer of an unfamiliar size happen, and so be timed.
        return seconds if is_near else least

    def record(self, nbytes: float, seconds: float, *, runs: int = 1) -> None:
        work = _as_work(nbytes)
        # The first transfer may include opening a connection, so it only stands in until the second.
        is_first = runs == 1 and not self._curve
        if self._is_provisional:
            self._curve = Curve()
        self._is_provisional = is_first
        self._has_latency |= nbytes <= 0
        self._curve.add(work, cell_of(work), seconds, runs=runs)

    def believe_recovery(self, nbytes: int, seconds: float) -> None:
        """Spikes only add time, and looks at a slow link are rare, so one far quicker move is enough."""
        anchor = self.anchor_for(nbytes)
        if anchor and seconds < _RECOVERY * anchor.series.seconds:
            self._curve.set_anchor(_as_work(nbytes), Series(seconds, runs=anchor.series.runs))

    def anchor_for(self, nbytes: int) -> Anchor | None:
        return self._curve.anchor_in(cell_of(_as_work(nbytes)))


class Links:
    """The speed of each direction of each link between memories, which all tasks share.

    One that has not been timed is taken to be like its twins, or else like its other direction, or else free.
    """

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self.by_route: dict[Route, TransferCurve] = {}
        self._by_ends: dict[tuple[Memory | None, Memory | None], TransferCurve] = {}
        self._timed_links: Counter[Route] = Counter()
        self._identities = {each.memory: each.identity for each in reversed(candidates)} | {None: HOST}

    def seconds(self, source: Memory | None, target: Memory | None, nbytes: int) -> float:
        curve = self._by_ends.get((source, target))
        if curve is None:
            route = self._route(source, target)
            curve = self.by_route.get(route) or self.by_route.get((route[1], route[0]))
        return curve.predict(nbytes) if curve else 0.0

    def is_in_doubt(self, source: Memory | None, target: Memory | None) -> bool:
        """Whether just one twin speaks for it, which may be the one in a bad slot."""
        return (source, target) not in self._by_ends and self._timed_links[self._route(source, target)] == 1

    def record(self, move: MoveReport) -> Route | None:
        """Learn from a move. Returns the route whose timings changed, if any did."""
        seconds = move.ended_at - move.started_at
        if move.error is not None or not is_plausible(seconds):
            return None
        route = self._route(move.source, move.target)
        shared = self.by_route.setdefault(route, TransferCurve())
        ends = move.source, move.target
        if ends not in self._by_ends:
            self._by_ends[ends] = copy.deepcopy(shared)
            self._timed_links[route] += 1
        for curve in shared, self._by_ends[ends]:
            curve.believe_recovery(move.nbytes, seconds)
            curve.record(move.nbytes, seconds)
        return route

    def _route(self, source: Memory | None, target: Memory | None) -> Route:
        # An input may lie with another policy's resource.
        return self._identities.get(source, "elsewhere"), self._identities.get(target, "elsewhere")


def _as_work(nbytes: float) -> Amounts:
    """A curve needs amounts above zero."""
    return (min(max(nbytes, 0), 2.0**63) + 1.0,)
