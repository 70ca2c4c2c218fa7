"""The chains that wait to go on at steps which only some resources can run."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from dselect.core.selection import Candidate, Request
from dselect.policies.planning.schedule import workers

# No new chain is opened while this many per worker wait to go on.
OPEN_CHAINS_PER_WORKER = 8

Places = tuple[Candidate, ...]


@dataclass(slots=True)
class _Pile:
    most_chains: int
    inputs: Counter[Hashable] = field(default_factory=Counter)  # Tasks with the same ones are one chain.
    steps: Counter[Hashable] = field(default_factory=Counter)


class Piles:
    """Counted as tasks come and go, since searching the queue for them would take longer than a plan."""

    def __init__(self) -> None:
        self._piles: dict[Places, _Pile] = {}
        self._full: dict[Places, _Pile] = {}
        self._counted: dict[Request, Places] = {}

    def add(self, request: Request) -> None:
        if request not in self._counted:
            self._counted[request] = places = request.eligible
            if places not in self._piles:
                self._piles[places] = _Pile(OPEN_CHAINS_PER_WORKER * sum(map(workers, places)))
            self._count(request, places, 1)

    def discard(self, request: Request) -> None:
        if (places := self._counted.pop(request, None)) is not None:
            self._count(request, places, -1)

    def full_steps(
        self, elsewhere_than: set[Candidate], is_working: Callable[[Candidate], bool]
    ) -> set[Hashable]:
        """Those at which enough chains wait for other resources. One that has stalled holds nothing up."""
        return {
            step
            for places, pile in self._full.items()
            if elsewhere_than.isdisjoint(places) and any(map(is_working, places))
            for step in pile.steps
        }

    def _count(self, request: Request, places: Places, change: int) -> None:
        pile = self._piles[places]
        for counter, key in (pile.inputs, request.waited_for), (pile.steps, step_of(request, places)):
            counter[key] += change
            if not counter[key]:
                del counter[key]
        if len(pile.inputs) >= pile.most_chains:
            self._full[places] = pile
        else:
            self._full.pop(places, None)
        if not pile.inputs:
            del self._piles[places]


def step_of(request: Request, places: Places | None = None) -> Hashable:
    """Equal for the same step of like chains."""
    return request.family, places or request.eligible, request.priority
