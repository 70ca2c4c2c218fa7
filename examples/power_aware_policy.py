"""A policy of your own: the most frugal idle resource, while the busy ones stay within a power budget."""

import dselect as ds
from dselect.testing import check_policy


class PowerAwarePolicy(ds.PolicyBase):
    def __init__(self, resources=None, *, watts, budget_watts, **options):
        self.watts, self.budget_watts = watts, budget_watts  # What each resource draws when busy, in order.
        super().__init__(resources, **options)

    def try_select_impl(self, request):
        drawn = sum(self.watts[c.index] for c in self.candidates if c.in_flight)
        idle = [c for c in request.candidates if not c.in_flight]
        # With nothing running, anything may start, or a task that only a hungry device can run never would.
        affordable = [c for c in idle if not drawn or drawn + self.watts[c.index] <= self.budget_watts]
        return min(affordable, key=lambda c: self.watts[c.index], default=None)


def make_policy(resources, **options):
    return PowerAwarePolicy(resources, watts=[300, 70, 15], budget_watts=100, **options)


if __name__ == "__main__":
    check_policy(make_policy)  # The conformance suite: it raises if the policy breaks its contract.
    with make_policy(["gpu", "cpu", "npu"]) as policy:
        print("an idle machine uses its", policy.submit_and_wait(lambda resource: resource))
