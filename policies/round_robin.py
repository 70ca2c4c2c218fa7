"""Each resource in turn."""

from dselect.core.policy import PolicyBase
from dselect.core.selection import Candidate, Request


class RoundRobinPolicy(PolicyBase):
    """Chooses 0, 1, ..., n-1, 0, ..., passing over resources that are full or cannot run the task."""

    def initialize_impl(self) -> None:
        self._last_index = -1

    def try_select_impl(self, request: Request) -> Candidate:
        for chosen in request.candidates:
            if chosen.index > self._last_index:
                break
        else:
            chosen = request.candidates[0]
        self._last_index = chosen.index
        return chosen
