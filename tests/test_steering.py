"""Both learning policies keep calls off a resource where they keep failing."""

import random
from collections import Counter

import pytest
from simulated import PLAIN, SIZED, Rig, devices

import dselect as ds


@pytest.fixture(params=[ds.AutoTunePolicy, ds.EarliestFinishPolicy])
def policy_class(request):
    return request.param


def failing_from(limit, seconds, error=MemoryError):
    def run(size):
        if size >= limit:
            raise error("too large")
        return seconds

    return run


def failures(rig):
    return sum(each.failed for each in rig.policy.stats().values())


def test_a_key_that_fails_goes_elsewhere_and_the_others_stay(policy_class):
    with Rig(policy_class, devices(fast=failing_from(100, 0.001), slow=0.01)) as rig:
        places = Counter((size, rig.run(PLAIN, size)) for size in ([1] * 10 + [100] * 10) * 10)
        assert failures(rig) <= 8
    assert places[1, "fast"] > 90


def test_sizes_that_never_repeat_are_steered_by_their_like(policy_class):
    rng = random.Random(0)
    sizes = [rng.choice([10, 1100]) * rng.uniform(1, 1.5) for _ in range(300)]
    with Rig(policy_class, devices(fast=failing_from(1000, 0.001), slow=0.01)) as rig:
        places = Counter((size < 1000, rig.run(SIZED, size)) for size in sizes)
        assert failures(rig) <= 12
    assert places[True, "fast"] > 10 * places[True, "slow"]


@pytest.mark.parametrize("way", ["burst", "enqueue"])
def test_a_resource_that_fails_at_once_does_not_attract_a_burst(policy_class, way):
    with Rig(policy_class, devices(bad=failing_from(0, 0), good=0.01)) as rig:
        rig.repeat(4, PLAIN, 0)
        getattr(rig, way)(PLAIN, [0] * 300)
        assert failures(rig) <= 15


def test_a_resource_that_starts_to_fail_is_left_whatever_the_key(policy_class):
    with Rig(policy_class, devices(fast=0.001, slow=0.01)) as rig:
        for key in list(range(40)) * 6:
            rig.run(PLAIN, key)
        rig.devices["fast"].seconds = failing_from(0, 0)
        for key in list(range(40)) * 2:
            rig.run(PLAIN, key)
        assert failures(rig) <= 8


def test_it_is_used_again_once_the_call_succeeds_there(policy_class):
    with Rig(policy_class, devices(fast=failing_from(0, 0), slow=0.01)) as rig:
        rig.repeat(20, PLAIN, 1)
        rig.devices["fast"].seconds = 0.001
        assert rig.repeat(100, PLAIN, 1)[-20:].count("fast") >= 19


def test_bad_input_that_fails_anywhere_turns_nothing_away(policy_class):
    rng = random.Random(0)

    def checked(device):
        if rng.random() < 0.4:
            raise ValueError("bad input")

    with Rig(policy_class, devices(fast=0.001, slow=0.01)) as rig:
        assert rig.repeat(400, ds.Task("check").extend(simulated=checked))[100:].count("fast") > 260


def test_a_full_resource_is_waited_for_beside_one_that_fails(policy_class):
    with Rig(policy_class, devices(bad=failing_from(0, 0), good=0.01), capacity=1) as rig:
        rig.repeat(8, PLAIN, 0)
        assert rig.burst(PLAIN, [0] * 20) == {"good": 20}
        assert "'bad': calls like this keep failing" in rig.simulator.place(rig.policy, PLAIN, 0).explain()


def test_a_key_that_has_succeeded_is_not_turned_away_for_new_ones_that_fail(policy_class):
    with Rig(policy_class, devices(fast=failing_from(100, 0.001), slow=0.01)) as rig:
        rig.repeat(8, PLAIN, 1)
        for key in range(100, 106):
            rig.run(PLAIN, key)
        assert failures(rig) == 3
        assert rig.run(PLAIN, 1) == "fast"


def test_a_run_of_bad_luck_is_forgiven_where_the_task_fails_elsewhere_too(policy_class):
    def checked(device, is_bad):
        if is_bad:
            raise ValueError("bad input")

    task = ds.Task("check", key=lambda is_bad: 0).extend(simulated=checked)
    with Rig(policy_class, devices(fast=0.001, slow=0.01)) as rig:
        for is_bad in [False, False, True] * 4:
            for name in rig.devices:
                rig.run(task.options(on=name), is_bad)
        assert rig.repeat(4, task, True) == ["fast"] * 4


@pytest.mark.parametrize("other", [SIZED, PLAIN], ids=["key", "task"])
def test_a_call_that_faults_among_others_that_succeed_goes_elsewhere_until_that_passes(policy_class, other):
    with Rig(policy_class, devices(fast=failing_from(8, 0.001, ds.DeviceError), slow=0.01)) as rig:

        def turns(count):
            return [(rig.run(SIZED, 8), rig.run(other, 4)) for _ in range(count)]

        rig.repeat(4, other, 4)
        assert turns(20)[-1] == ("slow", "fast")
        assert failures(rig) <= 6
        rig.devices["fast"].seconds = 0.001
        assert turns(40)[-10:].count(("fast", "fast")) >= 8


def test_a_resource_that_was_down_gets_its_calls_back_after_its_rest(policy_class):
    with Rig(policy_class, devices(fast=0.001, slow=0.01)) as rig:
        rig.repeat(8, PLAIN, 0)
        rig.devices["fast"].seconds = failing_from(0, 0, ds.DeviceError)
        rig.repeat(5, PLAIN, 0)
        rig.devices["fast"].seconds = 0.001
        rig.simulator.advance(1.1)
        assert rig.repeat(3, PLAIN, 0) == ["fast"] * 3
