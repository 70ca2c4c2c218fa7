"""How long it takes to get a call's data to one device."""

from dselect.timing.curve import Anchor, Curve, cell_of
from dselect.timing.fit import Work


class Link:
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

    def anchor_for(self, nbytes: int) -> Anchor | None:
        return self._curve.anchor_in(cell_of(_as_work(nbytes)))


def _as_work(nbytes: float) -> Work:
    """A curve needs amounts above zero."""
    return (min(max(nbytes, 0), 2.0**63) + 1.0,)
