"""Lexicographic comparators that can say which of their criteria decided."""

from collections.abc import Callable, Mapping

from dselect.gemm.config import LayoutInfo

# In order of importance. Each is a figure, of which less is better, under the words that describe the loser.
Criteria = Mapping[str, Callable[[LayoutInfo], float]]


def comparator(criteria: Criteria) -> Callable[[LayoutInfo, LayoutInfo], bool]:
    def compare(a: LayoutInfo, b: LayoutInfo) -> bool:
        for figure in criteria.values():
            if difference := figure(a) - figure(b):
                return difference < 0
        return False

    return compare


def why_lost(criteria: Criteria, winner: LayoutInfo, loser: LayoutInfo) -> str:
    reasons = (words for words, figure in criteria.items() if figure(winner) != figure(loser))
    return next(reasons, "a tie, which the earlier candidate wins")
