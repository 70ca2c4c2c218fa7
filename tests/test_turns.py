"""How `matmul` and `attention` choose between NumPy and a kernel, on made-up times."""

import math
from collections import Counter

import pytest

from dselect.operations.default import FIRST_TURNS
from dselect.operations.task import Prospect
from dselect.operations.turns import Schedule, Turns, Way

SPIN_SECONDS = 0.12


class Machine:
    """One processor, on which a kernel takes half as long again just after NumPy, and a second to build."""

    def __init__(self):
        self.schedule, self.now, self.numpy_ended_at = Schedule(), 0.0, -math.inf
        self.classes, self.built = {}, set()

    def run(self, name, numpy_seconds, kernel_seconds, prospect=Prospect.LIKELY, program=None):
        if name not in self.classes:
            self.classes[name] = Turns(self.schedule, FIRST_TURNS[prospect])
        turns = self.classes[name]
        way = turns.way or turns.begin(lambda way: way is not Way.POLICY)
        has_built = way is Way.KERNEL and (name, program) not in self.built
        if way is Way.NUMPY:
            seconds, self.numpy_ended_at = numpy_seconds, self.now + numpy_seconds
        else:
            seconds = kernel_seconds * (1.5 if self.now < self.numpy_ended_at + SPIN_SECONDS else 1)
            seconds += has_built
            self.built.add((name, program))
        self.now += seconds
        turns.record(way, seconds, 1000, has_built)
        return way

    def repeat(self, seconds, **classes):
        """Run each class in turn for so long. Gives the seconds per round, and the ways that each took."""
        started, rounds, ways = self.now, 0, {name: Counter() for name in classes}
        while self.now < started + seconds:
            rounds += 1
            for name, times in classes.items():
                ways[name][self.run(name, *times)] += 1
        return (self.now - started) / rounds, ways


@pytest.mark.parametrize("prospect", [Prospect.LIKELY, Prospect.CERTAIN])
@pytest.mark.parametrize("ratio", [0.2, 0.8, 1.25, 5])
@pytest.mark.parametrize("seconds", [0.001, 0.1, 3])
def test_trials_cost_a_few_percent_in_the_long_run(prospect, ratio, seconds):
    machine, times = Machine(), (seconds, seconds * ratio, prospect)
    machine.repeat(max(10, 100 * seconds), product=times)
    per_call, _ = machine.repeat(max(30, 300 * seconds), product=times)
    assert per_call < 1.05 * min(times[:2])


def test_a_kernel_that_wins_narrowly_is_not_judged_while_numpy_still_spins():
    machine = Machine()
    machine.repeat(10, product=(0.001, 0.0008))
    _, ways = machine.repeat(10, product=(0.001, 0.0008))
    assert ways["product"][Way.KERNEL] > 10 * ways["product"][Way.NUMPY]


@pytest.mark.parametrize("after", [(0.01, 0.03), (0.002, 0.005)])
def test_a_change_of_speed_is_noticed(after):
    machine = Machine()
    machine.repeat(5, product=(0.01, 0.005))
    machine.repeat(30, product=after)
    assert machine.repeat(10, product=after)[0] < 1.1 * after[0]


def test_unlike_calls_in_one_class_are_judged_together_and_not_on_their_builds():
    machine = Machine()
    for _ in range(400):
        ways = [machine.run("product", 0.001, 0.0012), machine.run("product", 0.005, 0.001, program="gelu")]
    assert ways == [Way.KERNEL] * 2
    assert machine.now < 2 + 400 * 0.0022 + 0.6


def test_a_small_product_stays_in_the_kernel_where_numpy_would_slow_the_large_ones():
    machine, classes = Machine(), {"large": (0.004, 0.002), "small": (0.0002, 0.0003)}
    machine.repeat(3, **classes)
    per_round, _ = machine.repeat(10, **classes)
    assert per_round < 1.05 * 0.0023


def test_products_that_all_suit_numpy_all_go_there():
    machine, classes = Machine(), dict.fromkeys("abc", (0.001, 0.0013))
    machine.repeat(5, **classes)
    assert machine.repeat(10, **classes)[0] < 1.1 * 0.003
