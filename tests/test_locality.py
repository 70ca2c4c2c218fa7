"""The learning policies count the moves that a placement needs, and share timings among twins."""

import itertools
import re

import numpy as np
import pytest
from simulated import PLAIN, Rig

import dselect as ds
from dselect.cli import main
from dselect.testing import SimulatedDevice, SimulatedMemory

MEGABYTE = 10**6
STEP = ds.Task("step", staged=True).extend(simulated=lambda device, array: array[:])


@pytest.fixture(params=[ds.AutoTunePolicy, ds.EarliestFinishPolicy])
def policy_class(request):
    return request.param


def array_of(megabytes):
    return np.broadcast_to(np.uint8(0), (megabytes * MEGABYTE,))


def gpu(name, seconds, **options):
    """A megabyte takes 10 ms to get there."""
    return SimulatedDevice(name, seconds, memory=SimulatedMemory(100 * MEGABYTE), **options)


def cpu_and_gpu():
    return [SimulatedDevice("cpu", 0.02), gpu("gpu", 0.002)]


def test_a_task_runs_where_its_array_lies_unless_a_move_pays(policy_class):
    with Rig(policy_class, cpu_and_gpu()) as rig:
        for megabytes in 1, 10:
            rig.repeat(8, STEP, array_of(megabytes))
        assert [rig.run(STEP, array_of(megabytes)) for megabytes in (1, 10)] == ["gpu", "cpu"]
        there = rig.policy.enqueue(STEP.options(on="gpu"), array_of(10))
        rig.simulator.drain()
        assert rig.run(STEP, there.result()) == "gpu"


def test_link_speeds_are_stored_and_serve_every_task(policy_class, tmp_path, capsys):
    other = ds.Task("other", staged=True).extend(simulated=lambda device, array: None)
    with Rig(policy_class, cpu_and_gpu(), store=tmp_path / "store") as rig:
        rig.repeat(8, STEP, array_of(10))
    with Rig(policy_class, cpu_and_gpu(), store=tmp_path / "store") as rig:
        transfers = [each.transfer_seconds for each in rig.policy.forecast(other, array_of(20))]
    assert transfers == pytest.approx([0, 0.2], rel=0.01)
    main(["store", "show", str(tmp_path / "store")])
    assert re.search(r"the host\W+gpu\W+10,000,000\W+100", capsys.readouterr().out)


def test_short_chains_stay_where_they_begin():
    with Rig(ds.EarliestFinishPolicy, [gpu("fast", 0.004), gpu("slow", 0.008)]) as rig:
        chains = [[rig.policy.enqueue(STEP, array_of(1))] for _ in range(60)]
        for chain in chains * 7:
            chain.append(rig.policy.enqueue(STEP, chain[-1]))
    assert sum(a.resource is not b.resource for chain in chains for a, b in itertools.pairwise(chain)) < 20
    assert rig.seconds < 1.15 * 480 / (250 + 125)


def test_a_long_chain_pays_for_a_move_that_no_single_step_would():
    with Rig(ds.EarliestFinishPolicy, cpu_and_gpu()) as rig:
        rig.repeat(8, STEP, array_of(10))
        start, value = rig.seconds, array_of(10)
        for _ in range(100):
            value = rig.policy.enqueue(STEP, value)
    assert rig.seconds - start < 0.4


def test_arguments_travel_while_the_device_computes():
    with Rig(ds.EarliestFinishPolicy, [gpu("gpu", 0.01)]) as rig:
        rig.enqueue(STEP, [array_of(1) for _ in range(100)])
        assert rig.seconds < 1.1


def test_slow_twins_are_not_each_tried(policy_class):
    slow = [SimulatedDevice(f"cpu{index}", 0.1, identity="cpu") for index in range(12)]
    with Rig(policy_class, [*slow, SimulatedDevice("gpu", 0.001)]) as rig:
        assert rig.repeat(30).count("gpu") >= 26
        assert all(each.is_timed for each in rig.policy.forecast(PLAIN))


def test_twins_that_differ_are_found_out(policy_class):
    twins = [
        SimulatedDevice(f"t{index}", each, identity="t") for index, each in enumerate([0.02, 0.1, 0.015])
    ]
    with Rig(policy_class, twins) as rig:
        assert rig.repeat(20)[8:] == ["t2"] * 12


@pytest.mark.parametrize("transfer_seconds", [0, 0.001])
def test_a_second_look_across_a_slow_link_ends(policy_class, transfer_seconds):
    far = gpu("gpu", 0.002, transfer_seconds=transfer_seconds)
    with Rig(policy_class, [SimulatedDevice("cpu", 0.02), far]) as rig:
        assert rig.repeat(60, STEP, array_of(10)).count("gpu") <= 4


def chains(rig, count, megabytes):
    """Where the last steps ran, of chains that come one at a time."""
    places = []
    for _ in range(count):
        value = array_of(megabytes)
        for _ in range(5):
            value = rig.policy.enqueue(STEP, value)
        rig.simulator.drain()
        places.append(value.resource_name)
    return places


@pytest.mark.parametrize(("resample_seconds", "megabytes", "count"), [(0.5, 100, 10), (None, 12, 130)])
def test_chains_return_to_a_link_that_has_recovered(resample_seconds, megabytes, count):
    with Rig(ds.EarliestFinishPolicy, cpu_and_gpu(), resample_seconds=resample_seconds) as rig:
        rig.repeat(6, STEP, array_of(megabytes))
        rig.devices["gpu"].memory.bytes_per_second *= 1000
        assert chains(rig, count, megabytes)[-4:].count("gpu") >= 3


def test_one_quick_move_shows_that_a_link_has_recovered(policy_class):
    with Rig(policy_class, cpu_and_gpu()) as rig:
        rig.repeat(6, STEP.options(on="gpu"), array_of(100))
        rig.repeat(2, STEP.options(on="cpu"), array_of(100))
        rig.devices["gpu"].memory.bytes_per_second *= 1000
        rig.run(STEP.options(on="gpu"), array_of(100))
        assert rig.run(STEP, array_of(100)) == "gpu"


def test_one_twins_slow_link_does_not_condemn_the_others(policy_class):
    bad, good = (gpu(name, 0.002, identity="gpu") for name in ("bad", "good"))
    good.memory.bytes_per_second *= 1000
    with Rig(policy_class, [SimulatedDevice("cpu", 0.02), bad, good]) as rig:
        assert chains(rig, 5, 100)[-1] == "good"


def test_one_bad_day_on_a_link_does_not_keep_later_runs_off_its_device(policy_class, tmp_path):
    for day in range(5):
        memory = SimulatedMemory(MEGABYTE * (0.1 if day == 1 else 100))
        devices = [SimulatedDevice("cpu", 1.0), SimulatedDevice("gpu", 0.05, memory=memory)]
        with Rig(policy_class, devices, store=tmp_path / "store") as rig:
            places = rig.repeat(60, STEP, array_of(1))
    assert places.count("gpu") >= 55
