"""The least busy resource."""

from operator import attrgetter

from dselect.core.policy import PolicyBase
from dselect.core.selection import Candidate, Request

_in_flight = attrgetter("in_flight")


class DynamicLoadPolicy(PolicyBase):
    """Chooses the resource with the fewest tasks in flight; ties go to the lowest index."""

    def try_select_impl(self, request: Request) -> Candidate:
        return min(request.candidates, key=_in_flight)
