"""Bursts through the earliest-finish policy, on a virtual clock."""

import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from simulated import PLAIN, SIZED, Rig, devices, simulated_task

import dselect as ds
from dselect.testing import SimulatedDevice, Simulator


class ClocklessSimulator(Simulator):
    """Like a back end that reports virtual times, but leaves `read_clock` alone."""

    def read_clock(self):
        return 0.0


def rig_of(devices, **options):
    return Rig(ds.EarliestFinishPolicy, devices, **options)


def per_unit(**seconds):
    return devices(**{name: (lambda size, each=each: size * each) for name, each in seconds.items()})


def mixed_sizes(count, seed=0):
    rng = random.Random(seed)
    return [round(10 ** rng.uniform(0, 3)) for _ in range(count)]


@pytest.mark.parametrize("simulator", [Simulator, ClocklessSimulator])
@pytest.mark.parametrize("task", [SIZED, PLAIN], ids=["work", "no work"])
def test_unequal_devices_finish_together_from_a_cold_start(simulator, task):
    sizes = random.Random(0).choices(mixed_sizes(30), k=600)
    with rig_of(per_unit(a=4e-4, b=1e-4, c=2e-4), simulator=simulator) as rig:
        rig.burst(task, sizes)
        assert rig.seconds < 1.04 * sum(sizes) * 1e-4 / 1.75


@pytest.mark.parametrize("capacity", [None, 1, 2])
@pytest.mark.parametrize("keys", [[0] * 400, range(400)], ids=["one key", "keys that never repeat"])
def test_work_is_shared_in_proportion_to_speed(capacity, keys):
    with rig_of(devices(fast=0.01, slow=0.04), capacity=capacity) as rig:
        assert rig.burst(PLAIN, keys)["slow"] == pytest.approx(80, abs=5)


def test_sizes_that_nothing_reveals_are_balanced_by_short_queues():
    rng = random.Random(1)
    sizes = [rng.lognormvariate(0, 1) for _ in range(1000)]
    with rig_of(per_unit(a=0.01, b=0.02, c=0.04)) as rig:
        rig.burst(PLAIN, sizes)
        assert rig.seconds < 1.05 * sum(sizes) * 0.01 / 1.75


def test_each_device_keeps_to_what_it_is_good_at():
    times = {"a": {"x": 0.010, "y": 0.013}, "b": {"x": 0.013, "y": 0.010}}
    with rig_of([SimulatedDevice(name, each.get) for name, each in times.items()]) as rig:
        rig.burst(PLAIN, random.Random(0).choices("xy", k=800))
        assert rig.seconds < 1.04 * 400 * 0.010


def test_a_device_is_kept_for_the_task_that_only_it_can_run():
    picky = simulated_task("picky", accepts=lambda device: None if device.name == "a" else "cannot")
    with rig_of(devices(a=0.01, b=0.01)) as rig:
        for _ in range(200):
            rig.simulator.place(rig.policy, PLAIN)
            rig.simulator.place(rig.policy, picky)
    assert rig.seconds < 1.03 * 2


@pytest.mark.parametrize("seed", range(4))
def test_a_very_slow_device_does_not_hold_up_a_short_burst(seed):
    sizes = mixed_sizes(200, seed)
    with rig_of(per_unit(a=1e-4, b=2e-4, slow=2e-3)) as rig:
        rig.burst(SIZED, sizes)
        assert rig.seconds < 1.12 * sum(sizes) * 1e-4 / 1.55


def test_a_device_that_only_suits_large_work_gets_it():
    both = devices(cpu=lambda size: 2e-6 + size * 1e-8, gpu=lambda size: 1e-3 + size * 1e-9)
    with rig_of(both) as rig:
        rig.burst(SIZED, [10, 10**7] * 200)
        assert rig.seconds < 1.2 * 200 / (1 / 0.1 + 1 / 0.011)


@pytest.mark.parametrize("simulator", [Simulator, ClocklessSimulator])
def test_a_slowdown_in_the_middle_of_a_burst_is_followed(simulator):
    def slowing(size):
        return size * (1e-4 if rig.seconds < 3 else 5e-4)

    sizes = mixed_sizes(1000)
    with rig_of(devices(a=slowing, b=lambda size: size * 1e-4), simulator=simulator) as rig:
        rig.burst(SIZED, sizes)
        assert rig.seconds < 1.03 * (3 + (sum(sizes) * 1e-4 - 6) / 1.2)


def test_a_device_that_recovers_in_a_burst_is_used_again():
    def recovering(key):
        return 0.3 if rig.seconds < 1 else 0.01

    with rig_of(devices(a=recovering, b=0.01)) as rig:
        rig.burst(PLAIN, [0] * 1000)
        assert rig.seconds < 1.1 * 5.5


@pytest.mark.parametrize("from_seconds", [0, 0.2])
def test_the_others_go_on_while_a_device_stalls(from_seconds):
    def stalling(size):
        return size * 1e-4 if rig.seconds < from_seconds else math.inf

    with rig_of(devices(stalled=stalling, slow=lambda size: size * 1e-3)) as rig:
        rig.burst(SIZED, mixed_sizes(400))
        assert rig.policy.stats()["stalled"].failed < 40


def test_knows_how_many_tasks_a_resource_runs_at_once():
    with rig_of([SimulatedDevice("one", 0.01), SimulatedDevice("eight", 0.04, concurrency=8)]) as rig:
        assert rig.burst(PLAIN, [0] * 600)["eight"] == pytest.approx(400, abs=10)
        assert rig.seconds < 1.04 * 2


def test_resources_on_one_processor_never_run_together():
    numpy = SimulatedDevice("numpy", {"x": 0.01, "y": 0.02}.get, silicon="cpu")
    opencl = SimulatedDevice("opencl", {"x": 0.02, "y": 0.01}.get, silicon="cpu")
    with rig_of([numpy, opencl, SimulatedDevice("gpu", 0.01)]) as rig:
        for key in random.Random(0).choices("xy", k=400):
            rig.simulator.place(rig.policy, PLAIN, key)
            stats = rig.policy.stats()
            assert not (stats["numpy"].in_flight and stats["opencl"].in_flight)
    assert rig.seconds < 1.1 * 2


def test_a_stalled_resource_does_not_block_its_processor_for_good():
    with rig_of([SimulatedDevice("a", math.inf, silicon=0), SimulatedDevice("b", 0.01, silicon=0)]) as rig:
        assert rig.burst(PLAIN, [0] * 50)["b"] >= 48


def test_refuses_when_the_backlogs_are_long_but_never_when_idle():
    with rig_of(devices(a=0.01, b=0.01)) as rig:
        for _ in range(5):
            accepted = 0
            while rig.policy.try_submit(PLAIN) is not None:
                accepted += 1
            assert 2 <= accepted < 40
            rig.simulator.drain()


def test_two_equal_tasks_go_to_two_equal_devices():
    with rig_of(per_unit(a=1e-3, b=1e-3)) as rig:
        for size in (100, 100, 100, 50, 200):
            assert rig.burst(SIZED, [size] * 2) == {"a": 1, "b": 1}


def test_a_task_that_cannot_wait_is_counted_where_it_lands():
    def spawn(device):
        for _ in range(30):
            rig.policy.submit(PLAIN)

    with rig_of(devices(a=0.01, b=0.01)) as rig:
        rig.run(ds.Task("spawn").extend(simulated=spawn))
        assert sum(each.completed for each in rig.policy.stats().values()) == 31
        assert [each.wait_seconds for each in rig.policy.forecast(PLAIN)] == [0, 0]


def test_runs_a_burst_with_cancellations_on_real_threads():
    square = ds.Task("square", cpu=lambda number: number * number, work=lambda number: number)
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(2) as b, ds.EarliestFinishPolicy([a, b]) as policy:
        kept = {}
        for number in range(500):
            submission = policy.submit(square, number)
            if number % 3 or not submission.cancel():
                kept[number] = submission
        assert all(submission.result() == number * number for number, submission in kept.items())
        assert [each.wait_seconds for each in policy.forecast(square, 1)] == [0, 0]


def test_a_long_task_elsewhere_does_not_keep_work_from_the_fastest():
    background = simulated_task("long", accepts=lambda device, size: None if device.name == "c" else "cannot")
    with rig_of(per_unit(a=1e-3, b=2e-3, c=4e-3)) as rig:
        rig.burst(SIZED, [10] * 100)
        rig.simulator.place(rig.policy, background, 10**6)
        chosen = []
        for _ in range(300):
            chosen.append(rig.simulator.place(rig.policy, SIZED, 10).resource.name)
            rig.simulator.step()
    assert chosen.count("a") > 0.95 * 300


def test_a_task_that_joins_a_burst_is_timed_on_busy_devices():
    other = simulated_task("other")
    times = {"a": {"x": 0.01, "y": 0.04}, "b": {"x": 0.01, "y": 0.01}}
    with rig_of([SimulatedDevice(name, each.get) for name, each in times.items()]) as rig:
        for count in range(1000):
            rig.simulator.place(
                rig.policy, *((other, "y") if count > 100 and count % 4 == 0 else (PLAIN, "x"))
            )
    assert rig.seconds < 1.04 * 5


def test_large_tasks_do_not_pile_up_on_the_only_device_that_has_run():
    with rig_of(per_unit(slow=2e-3, fast=1e-4)) as rig:
        assert rig.burst(SIZED, [10, 1000, 2000, 3000])["fast"] == 3


def test_a_call_of_unknown_size_stays_off_a_far_slower_device():
    with rig_of(per_unit(fast=1e-4, slow=2e-3)) as rig:
        for size in [1, 2, 3, 4, 5, 6, 7, 100] * 6:
            rig.run(PLAIN, size)
        assert rig.burst(PLAIN, [1, 2] * 10 + [300, 301, 302] + [1, 2] * 10 + [303, 304])["fast"] > 40
        assert rig.policy.stats()["slow"].busy_seconds < 0.6


def test_an_idle_far_slower_device_gets_known_small_calls_and_no_new_key():
    with rig_of(per_unit(fast=1e-4, slow=2e-3)) as rig:
        for size in [1] * 30 + [100] * 6 + [1] * 60:
            rig.run(PLAIN, size)
        sizes = [100] * 4 + [300, 1]
        places = [rig.simulator.place(rig.policy, PLAIN, size) for size in sizes]
    assert [each.resource_name for each in places[-2:]] == ["fast", "slow"]


def siblings(**seconds):
    return [SimulatedDevice(name, each, silicon="cpu") for name, each in seconds.items()]


@pytest.mark.parametrize("task", [SIZED, PLAIN], ids=["work", "no work"])
def test_a_burst_finds_the_faster_of_two_on_one_processor(task):
    with rig_of(siblings(slow=lambda size: size * 3e-3, fast=lambda size: size * 1e-3)) as rig:
        assert rig.burst(task, random.Random(0).choices([10, 30, 100, 300], k=200))["fast"] > 180


def test_a_burst_returns_to_a_sibling_that_recovers():
    def recovering(key):
        return 0.1 if rig.seconds < 1 else 0.005

    with rig_of(siblings(steady=0.02, recovering=recovering)) as rig:
        assert rig.burst(PLAIN, [0] * 500)["recovering"] > 350


def test_a_processor_does_not_change_hands_for_every_small_gain():
    with rig_of(siblings(a={"x": 4e-4, "y": 6e-4}.get, b={"x": 6e-4, "y": 4e-4}.get)) as rig:
        places = [rig.simulator.place(rig.policy, PLAIN, key).resource for key in "xy" * 200]
    assert sum(first is not second for first, second in itertools.pairwise(places)) < 60


def test_a_processor_changes_hands_once_small_gains_add_up():
    with rig_of(siblings(a={"x": 4e-4, "y": 6e-4}.get, b={"x": 6e-4, "y": 4e-4}.get)) as rig:
        for key in "xy" * 10:
            rig.run(PLAIN, key)
        assert rig.burst(PLAIN, "x" * 5 + "y" * 200)["b"] > 160
